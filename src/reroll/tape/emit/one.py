"""Tracing one tape: its invariants, the batches before its loop, the loop, and the batches after it."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from reroll.ir.bodies import count_equations
from reroll.ir.flat import bytes_of, flatten
from reroll.ir.splice import SETTLED, TAPED, in_place_of
from reroll.loops.cost.estimate import CostModel, Seconds, as_rolled, batch_seconds, unrolled_seconds
from reroll.loops.emit import accumulate
from reroll.loops.graph import Op
from reroll.loops.read.interning import Interner
from reroll.loops.remarks import LoopForm, LoopOutcome, Rerolled
from reroll.tape.emit.batches import Batches, Sources
from reroll.tape.emit.chains import Chain, filled, find_chains
from reroll.tape.emit.groups import Grouper, op_in_loop
from reroll.tape.emit.prepare import has_inner_loop, prepared
from reroll.tape.emit.rows import StepRows
from reroll.tape.emit.scans import Scans
from reroll.tape.emit.schedule import Schedule
from reroll.tape.emit.stages import Stager
from reroll.tape.emit.union import Applied, Term, union_of
from reroll.tape.model import Tape

_SHARE_OF_LIMIT = 16  # a batch is this many times smaller than a memory limit, since several may be alive


@dataclass(frozen=True)
class TracedTape:
    kept: list[Any]
    sinks: list[StepRows]
    outcome: LoopOutcome
    remark: Rerolled
    unrolled: Seconds
    rolled: Seconds
    fuses: bool  # whether XLA can fuse all of its operations


def unrolled_size(tape: Tape) -> int:
    return sum(count_equations(body) * visits for body, visits in tape.repeats())


@dataclass(frozen=True)
class TapeTracer:
    model: CostModel
    reorder_sums: bool
    memory_limit: int | None
    interner: Interner

    def trace(self, tape: Tape, given: Sequence[Any], sources: Sequence[StepRows]) -> TracedTape:
        """The series of queues are in the order of their rows, whichever way the tape goes through them."""
        scope = TAPED if any(has_inner_loop(body.jaxpr) for body in tape.bodies) else SETTLED
        way = StepRows.reversed if tape.backwards else lambda series: series
        with jax.named_scope(scope):
            done = self._trace(*_without_prologue(tape, given), list(map(way, sources)), scope)
        return replace(done, sinks=list(map(way, done.sinks)))

    def _trace(self, tape: Tape, given: Sequence[Any], sources: Sequence[StepRows], scope: str) -> TracedTape:
        schedule = Schedule(tape.order, tape.counts, len(tape.bodies))
        bodies = [prepared(body.jaxpr, self.model.costs) for body in tape.bodies]
        popped = Sources(tape, schedule, sources)
        union = union_of(tape, bodies, schedule, popped.array_of, self.interner)
        batches = Batches(tape, union, schedule, given, popped)
        chains = find_chains(union, self.reorder_sums, batches.numbers)
        costs = self.model.costs
        room = max((queue.rows * bytes_of(queue.aval) for queue in (*tape.sources, *tape.sinks)), default=0)
        if self.memory_limit is not None:
            room, most = 0, self.memory_limit // _SHARE_OF_LIMIT
            costs = replace(
                costs, batch_bytes=min(costs.batch_bytes, most), block_bytes=min(costs.block_bytes, most)
            )
        stages = Stager(union, chains, tape.kept, schedule, costs, _ROOMS * room).stages()
        outputs = [
            *union.pushes.values(),
            *union.writes.values(),
            *(chain.taken for chain in chains.values()),
        ]
        wanted = {value for value, _ in outputs}

        batches.run(stages.before, wanted)
        groups = Grouper(tape, union, stages, schedule, self.model).groups() if stages.looped else []
        scans = Scans(groups, stages, batches, self.model, scope)
        carried = scans.run() if groups else {}
        batches.run(stages.after, wanted)

        def last(register: int) -> Any:
            if register in carried:
                return carried[register]
            if register in chains:
                return _end_of(chains[register], batches.initial(register), batches)
            return (
                batches.last(union.writes[register])
                if register in union.writes
                else batches.initial(register)
            )

        batched = _op_counts([*stages.before, *stages.after], schedule)
        every = _op_counts(union.terms, schedule)
        after = sum(
            term.op.cost.equations
            for term in union.terms
            if isinstance(term, Applied) and term not in stages.looped
        )
        after += sum(group.loop.cost.equations + 1 for group in groups)
        form: LoopForm = (
            "scan" if groups else "reduce" if any(c.starts is None for c in chains.values()) else "batch"
        )
        remark = Rerolled(max(scans.unrolls.values(), default=1), bool(groups and batched), None)
        compiling = after * costs.compile_equation + len(groups) * costs.compile_loop
        loops = (replace(group.loop, unroll=scans.unrolls.get(group.bodies, 1)) for group in groups)
        running = sum(as_rolled(loop.body, loop, self.model).running for loop in loops)
        return TracedTape(
            list(map(last, tape.kept)),
            list(map(batches.sink, range(len(tape.sinks)))),
            LoopOutcome(tape.place, tape.trips, form, remark, unrolled_size(tape), after),
            remark,
            unrolled_seconds(every, self.model, is_cut=bool(tape.sinks)),
            Seconds(compiling, running + batch_seconds(batched, self.model)),
            fuses=not any(op.cost.kernels for op in every),
        )


_ROOMS = 4  # a batch may be this many times as big as the largest queue


def _without_prologue(tape: Tape, given: Sequence[Any]) -> tuple[Tape, list[Any]]:
    """Run the first steps at once if they only fill registers for good, which then count as invariant."""
    registers, visits, done = dict(zip(tape.given, given)), tape.visits, 0
    writers = collections.Counter(register for body in tape.bodies for register in set(body.writes))
    for number in tape.order[: min(len(tape.bodies), len(tape.order) - 1)].tolist():
        body = tape.bodies[number]
        if visits[number] != 1 or body.pops or body.pushes or any(writers[at] > 1 for at in body.writes):
            break
        registers.update(zip(body.writes, flatten(body.jaxpr)(*map(registers.__getitem__, body.reads))))
        done += 1
    rest = replace(tape, order=tape.order[done:], counts=tape.counts[done:], given=tuple(registers))
    return rest, list(registers.values())


def _op_counts(terms: Sequence[Term], schedule: Schedule) -> dict[Op, int]:
    counts = collections.Counter[Op]()
    for term in terms:
        if isinstance(term, Applied) and not term.invariant:
            counts[op_in_loop(term)] += schedule.steps(term.needed)
    return counts


def _end_of(chain: Chain, initial: Any, batches: Batches) -> Any:
    with in_place_of(chain.last.eqn):
        taken = batches.taken(chain.taken)
        if chain.starts is None:
            return accumulate(chain.last.op.primitive, initial, taken)
        return filled(initial, taken, chain.starts[:: -1 if batches.tape.backwards else 1], chain.adds)
