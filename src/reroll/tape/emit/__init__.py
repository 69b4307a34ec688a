"""The tape pass: each tape becomes batches and loops, or its unrolled equations where those are better.

`one.py` has the stages for a tape, and `program.py` passes rows between tapes.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from reroll import _jax
from reroll.errors import RewriteWarning
from reroll.ir.bodies import bodies_of, distinct_bodies, distinct_equations, map_bodies, map_equations
from reroll.ir.failure import kept_as_traced
from reroll.ir.flat import shape_of, without_dead
from reroll.ir.primitives import P, trips_of
from reroll.ir.splice import ROLLED, SETTLED
from reroll.ir.survey import calls_in
from reroll.loops.cost import Candidate, judged
from reroll.loops.cost.estimate import CostModel
from reroll.loops.read.interning import Interner
from reroll.loops.read.sharding import Shardings
from reroll.loops.remarks import LoopOutcome, Trade
from reroll.options import Job
from reroll.tape.emit.expand import expanded
from reroll.tape.emit.masks import TapeMasks
from reroll.tape.emit.one import TapeTracer, unrolled_size
from reroll.tape.emit.program import ProgramTracer, TapeRecord
from reroll.tape.model import Tape
from reroll.tape.primitive import grouped, tape_p
from reroll.targets import costs_on

_MOST_EXPANDED = 500_000  # equations; more would never be compiled


def emit_tapes(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, list[LoopOutcome]]:
    """`jaxpr` without tapes, and what became of each that is not left to the other passes."""
    if not _holds_tape(jaxpr):
        return jaxpr, []
    # Unrolled, the calls of one function may share work that their loops would each repeat.
    emitter = _TapeEmitter(job, expands=job.options.optimize == "run" and _calls_a_tape_twice(jaxpr))
    source = TapeMasks(jaxpr, job.target.platform).as_selects(jaxpr)
    emitted = emitter.rewrite(source, runs=1, nested=False)
    if _jax.has_forbidden_constants(emitted):
        return expand_tapes(jaxpr, job)
    return emitted, _by_loop(emitter.outcomes)


def expand_tapes(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, list[LoopOutcome]]:
    """As `emit_tapes`, but it unrolls all that can be."""
    emitter = _TapeEmitter(job, expands=True)
    return emitter.rewrite(jaxpr, runs=1, nested=False), _by_loop(emitter.outcomes)


def map_tape_bodies(eqn: JaxprEqn, rewrite: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """`map_bodies` for a tape."""
    tape = eqn.params["tape"]
    bodies = tuple(dataclasses.replace(body, jaxpr=rewrite(body.jaxpr)) for body in tape.bodies)
    if all(new.jaxpr is old.jaxpr for new, old in zip(bodies, tape.bodies)):
        return eqn
    return eqn.replace(params=eqn.params | {"tape": dataclasses.replace(tape, bodies=bodies)})


def _tapes(jaxpr: ClosedJaxpr) -> list[JaxprEqn]:
    return [eqn for eqn in jaxpr.eqns if eqn.primitive is tape_p]


def _holds_tape(jaxpr: ClosedJaxpr) -> bool:
    return any(eqn.primitive is tape_p for body in distinct_bodies(jaxpr) for eqn in calls_in(body))


def _calls_a_tape_twice(jaxpr: ClosedJaxpr) -> bool:
    bodies = [body for eqn in distinct_equations(jaxpr) for body in bodies_of(eqn)]
    calls = collections.Counter(id(body.eqns) for body in bodies)
    return any(
        map(_holds_tape, {id(body.eqns): body for body in bodies if calls[id(body.eqns)] > 1}.values())
    )


@dataclass
class _TapeEmitter:
    job: Job
    expands: bool = False
    interner: Interner = field(default_factory=Interner)
    outcomes: list[LoopOutcome] = field(default_factory=list)
    done: dict[int, tuple[ClosedJaxpr, ClosedJaxpr]] = field(default_factory=dict)  # by the id of the second

    def rewrite(self, jaxpr: ClosedJaxpr, runs: int, nested: bool) -> ClosedJaxpr:
        if not _holds_tape(jaxpr):
            return jaxpr
        if not nested:
            self.whole = jaxpr
        if id(jaxpr) not in self.done:
            new = self._guarded(map_equations(jaxpr, lambda eqn: self._inside(eqn, runs)), runs)
            encloses = nested and new is not jaxpr and new.consts
            self.done[id(jaxpr)] = _jax.with_constants_enclosed(new) if encloses else new, jaxpr
        return self.done[id(jaxpr)][0]

    def _inside(self, eqn: JaxprEqn, runs: int) -> JaxprEqn:
        if eqn.primitive is tape_p:
            runs *= eqn.params["tape"].trips
            return map_tape_bodies(eqn, lambda body: self.rewrite(body, runs, nested=True))

        def rewrite(body: ClosedJaxpr) -> ClosedJaxpr:
            with _jax.context_of_bodies(eqn):
                return self.rewrite(body, runs * trips_of(eqn), nested=True)

        return map_bodies(eqn, rewrite)

    def _guarded(self, jaxpr: ClosedJaxpr, runs: int) -> ClosedJaxpr:
        if not (tapes := _tapes(jaxpr)):
            return jaxpr
        try:
            return self._emit(jaxpr, runs)
        except RewriteWarning:  # a filter made it an error
            raise
        except Exception as error:
            kept_as_traced(tapes[0].params["tape"].place, error)
            return expanded(jaxpr, set(map(id, tapes)))

    def _emit(self, jaxpr: ClosedJaxpr, runs: int) -> ClosedJaxpr:
        small = {id(eqn) for eqn in _tapes(jaxpr) if unrolled_size(eqn.params["tape"]) <= _MOST_EXPANDED}
        options = self.job.options
        model = CostModel(
            costs_on(self.job.target.platform), options.optimize, runs, sharded=self.job.target.devices > 1
        )
        emitted, records = (
            (jaxpr, []) if self.expands and len(small) == len(_tapes(jaxpr)) else self._trace(jaxpr, model)
        )
        declined, outcomes = set(small) if self.expands else set(), []
        for component in _components(records):
            verdict = judged(list(map(_candidate, component)), model)
            trade = verdict if isinstance(verdict, Trade) else None
            objects = verdict is not trade or any(self._crosses_devices(record.eqn) for record in component)
            if objects and small.issuperset(id(record.eqn) for record in component):
                declined.update(id(record.eqn) for record in component)
            for record in component:
                if id(record.eqn) not in declined:
                    remark = dataclasses.replace(record.traced.remark, trade=trade)
                    outcomes.append(dataclasses.replace(record.traced.outcome, remark=remark))
        if declined:
            emitted = expanded(jaxpr, declined)
            emitted = self._trace(emitted, model)[0] if _tapes(emitted) else emitted
        self.outcomes += outcomes
        return emitted

    def _trace(self, jaxpr: ClosedJaxpr, model: CostModel) -> tuple[ClosedJaxpr, list[TapeRecord]]:
        options = self.job.options
        program = ProgramTracer(
            jaxpr, TapeTracer(model, options.reorder_sums, options.memory_limit, self.interner)
        )

        def run(*args: object) -> list[object]:
            return list(map(_jax.as_weak_as, program(*args), jaxpr.out_avals))

        with _jax.wide_enough_for({var.aval for eqn in distinct_equations(jaxpr) for var in eqn.outvars}):
            traced = _jax.retrace(run, jaxpr, enclose_constants=False)
        eqns = list(map(_settled, without_dead(traced.eqns, traced.jaxpr.outvars)))
        return _jax.with_equations(traced, eqns), program.records

    @functools.cached_property
    def _shardings(self) -> Shardings:
        return Shardings(self.job.target.program or self.whole, self.job.target)

    def _crosses_devices(self, eqn: JaxprEqn) -> bool:
        """Whether a loop would stack arrays that may be sharded, or index one along a sharded axis."""
        if self.job.target.devices == 1:
            return False
        tape: Tape = eqn.params["tape"]
        split = self._shardings.split_axes
        given, sources = grouped(eqn.invars, len(tape.given), tape.sources)
        for queue, own in zip(tape.sources, sources):
            if any(map(split, own)) if queue.apart else 0 in split(own):
                return True
        axes = {(shape_of(atom), axis) for atom in given for axis in split(atom)}
        inner = (own for body in tape.bodies for own in distinct_equations(body.jaxpr))
        return not axes.isdisjoint(axis for own in inner for axis in _indexed_axes(own))


def _settled(eqn: JaxprEqn) -> JaxprEqn:
    """Without the mark that the loop pass's helpers leave. Its verifier expects that only on its work."""
    scopes = eqn.source_info.name_stack.stack
    if not scopes or scopes[-1].name != ROLLED:
        return eqn
    names = source_info_util.NameStack(scopes[:-1]).extend(SETTLED)
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def _indexed_axes(eqn: JaxprEqn) -> Iterator[tuple[tuple[int, ...], int]]:
    if eqn.primitive in (P.dynamic_slice, P.dynamic_update_slice):
        shape = shape_of(eqn.invars[0])
        starts = eqn.invars[len(eqn.invars) - len(shape) :]
        yield from ((shape, axis) for axis, start in enumerate(starts) if not isinstance(start, Literal))


def _components(records: list[TapeRecord]) -> list[list[TapeRecord]]:
    """Tapes that pass arrays to each other are judged together: alone, each would pay for the stacking."""
    components: list[list[TapeRecord]] = []
    for record in records:
        linked = [own for own in components if not record.givers.isdisjoint(own)]
        components = [own for own in components if own not in linked]
        components.append([*(other for own in linked for other in own), record])
    return components


def _candidate(record: TapeRecord) -> Candidate:
    before, after = record.traced.unrolled, record.traced.rolled
    saved, extra = before.compiling - after.compiling, after.running - before.running
    candidate = Candidate(None, before.compiling, saved, before.running, extra, 0, 0, record.traced.fuses)  # type: ignore[arg-type]
    candidate.takes[None], candidate.gives[None] = record.stacked, record.picked
    return candidate


def _by_loop(outcomes: list[LoopOutcome]) -> list[LoopOutcome]:
    """One row for a loop and its derivatives."""
    merged: dict[object, LoopOutcome] = {}
    for one in outcomes:
        if other := merged.get(key := (one.place, one.trips)):
            lead = other if other.form == "scan" or one.form == "batch" else one
            one = dataclasses.replace(
                lead,
                equations_before=one.equations_before + other.equations_before,
                equations_after=one.equations_after + other.equations_after,
            )
        merged[key] = one
    return list(merged.values())
