"""Which terms run in the loop. The others are batched, before it or after it, or else are invariant."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from reroll.loops.find.fusion import strong_components
from reroll.loops.graph import SUMS
from reroll.tape.emit.chains import Chain
from reroll.tape.emit.schedule import Schedule
from reroll.tape.emit.union import Applied, BodyUnion, Held, Output, Popped, Term, operands
from reroll.targets.costs import PASSES_TO_STORE, Costs, OpCost

_BUSY = 0.5  # kernel launches


@dataclass(frozen=True)
class Stages:
    """Each list has a term after those that it needs."""

    before: list[Term]
    looped: list[Term]
    after: list[Term]
    carried: list[int]  # the registers that the loop holds
    collected: list[Output]  # what it makes for the rest


class Stager:
    def __init__(
        self,
        union: BodyUnion,
        chains: dict[int, Chain],
        kept: Sequence[int],
        schedule: Schedule,
        costs: Costs,
        room: int,
    ) -> None:
        """`room` is the bytes that a batch may take, since the program holds as much anyway."""
        self.union, self.schedule, self.costs, self.room = union, schedule, costs, room
        replaced = {term for chain in chains.values() for term in chain.terms}
        self.terms = [term for term in union.terms if not term.invariant and term not in replaced]
        self.results = [*union.pushes.values(), *(chain.taken for chain in chains.values())]
        self.writes = {register: own for register, own in union.writes.items() if register not in chains}
        self.kept = [register for register in kept if register in self.writes]
        self.sources = {
            term: [own.value.term for own in self._inputs(term) if not own.value.term.invariant]
            for term in self.terms
        }
        self.users: dict[Term, list[Term]] = collections.defaultdict(list)
        for term, sources in self.sources.items():
            for source in sources:
                self.users[source].append(term)
        numbers = {term: number for number, term in enumerate(self.terms)}
        edges = [[numbers[source] for source in self.sources[term]] for term in self.terms]
        components = [[self.terms[number] for number in each] for each in strong_components(edges)]
        self.order = [term for component in components for term in component]
        self.recurrent = {term for component in components if component[1:] for term in component}

    def _inputs(self, term: Term) -> list[Output]:
        return [self.writes[term.register]] if isinstance(term, Held) else list(operands(term))

    def stages(self) -> Stages:
        # A batch is spread over the cores. Only a lack of room is a reason to give that up for a sum.
        ops = (term.op for term in self.recurrent if isinstance(term, Applied))
        only_sums = all(op.primitive in SUMS for op in ops)
        looped = self.recurrent | {term for term in self.terms if self._needs_loop(term, only_sums)}
        below = _reached(looped, self.users)
        looped |= below.intersection(self.writes[register].value.term for register in self.kept)
        self._absorb_consumers(looped, below)
        looped = below & _reached(looped, self.sources)
        self._absorb_producers(looped)
        batched = [term for term in self.order if term not in looped]
        wanted = [*self.results, *(own for term in batched for own in self._inputs(term))]
        collected: dict[object, int] = collections.defaultdict(int)
        for value, bodies in wanted:
            if value.term in looped:
                collected[value] |= bodies
        return Stages(
            [term for term in batched if term not in below],
            [term for term in self.terms if term in looped],
            [term for term in batched if term in below],
            [
                register
                for register, (value, _) in self.writes.items()
                if self.union.held.get(register) in looped or (register in self.kept and value.term in looped)
            ],
            list(map(Output._make, collected.items())),
        )

    def _cost(self, term: Term) -> OpCost:
        return term.op.cost if isinstance(term, Applied) else OpCost(largest=term.kinds[0].nbytes)

    def _is_large(self, nbytes: int, term: Term) -> bool:
        return self.costs.too_big_to_batch(nbytes, self.schedule.steps(term.needed))

    def _needs_loop(self, term: Term, only_sums: bool) -> bool:
        if isinstance(term, Popped):
            return False
        costs, cost = self.costs, self._cost(term)
        if not all(kind.stackable for kind in term.kinds) or (isinstance(term, Applied) and not term.op.pure):
            return True
        if self._is_large(cost.largest, term):
            # Fused work on arrays that exist anyway needs no room of its own.
            is_heavy = self.schedule.steps(term.needed) * cost.largest > self.room
            return is_heavy or not only_sums or (cost.kernels > 0 and cost.largest >= costs.row_bytes)
        is_busy = cost.kernels > 0 and not cost.products and cost.work * costs.work > self._launch(cost)
        return is_busy and not only_sums

    def _launch(self, cost: OpCost) -> float:
        return _BUSY * self.costs.kernel if cost.calls else self.costs.looped_kernel

    def _absorb_consumers(self, looped: set[Term], below: set[Term]) -> None:
        """Take in the work after the loop for which it would have to collect big arrays."""
        stored = {value for value, _ in self.results}
        for term in self.order:
            if term in below and term not in looped:
                taken = [value for value, _ in self._inputs(term) if value.term in below]
                nbytes = max((value.kind.nbytes for value in taken if value not in stored), default=0)
                shrinks = self._cost(term).largest < nbytes
                total = nbytes * self.schedule.steps(term.needed)
                if self._is_large(nbytes, term) or (shrinks and total > self.costs.block_bytes):
                    looped.add(term)

    def _absorb_producers(self, looped: set[Term]) -> None:
        """Take in the work before the loop that only it uses, and that costs less there than to store."""
        streamed = _reached((term for term in self.terms if isinstance(term, Popped)), self.users)
        stored = {value.term for value, _ in self.results}
        for term in reversed(self.order):
            users = self.users[term]
            is_own = users and looped.issuperset(users) and term not in stored
            if (
                is_own
                and not isinstance(term, Popped)
                and (term not in streamed or self._is_cheap_in_loop(term))
            ):
                looped.add(term)

    def _is_cheap_in_loop(self, term: Term) -> bool:
        costs, cost = self.costs, self._cost(term)
        if cost.products:
            # One big product is far faster than many small ones, unless storing them takes the time.
            read = max(arg.kind.nbytes for arg in term.args if not arg.term.invariant)
            storing = PASSES_TO_STORE * cost.largest * costs.copied_byte
            return cost.largest > PASSES_TO_STORE * read and storing > self._launch(cost)
        return not cost.kernels and (not cost.functions or cost.largest >= costs.vector_bytes)


def _reached(terms: Iterable[Term], neighbours: dict[Term, list[Term]]) -> set[Term]:
    found = set(terms)
    pending = list(found)
    while pending:
        fresh = set(neighbours[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found
