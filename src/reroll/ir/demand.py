"""How much of each array is used. XLA moves a slice up through what it fuses, but never into a loop."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from reroll.ir.bodies import bodies_of, distinct_examples
from reroll.ir.flat import shape_of, size_of
from reroll.ir.lift import block_starts
from reroll.ir.primitives import SCATTERS, P, call_of, facts_of

SMALLEST = 256  # elements; a smaller array takes about as long as a part of it
_MOST_MOVES = 12  # where elements keep moving, as in a stencil, XLA soon stores whole arrays
_MOST_READINGS = 8  # of one body, which keeps this linear
_MOST_SHIFTED = 4  # pieces; a longer concatenation only collects the results of a loop
_CUTS = P("slice dynamic_slice gather")
_CUTS_AND_SPLITS = _CUTS | P("split unstack")
_INDEXING = _CUTS_AND_SPLITS | SCATTERS | P("dynamic_update_slice stack squeeze reshape broadcast_in_dim")

Box = tuple[tuple[int, int], ...]  # the start and stop along each axis


class UsedPart(NamedTuple):
    """The elements of an array that are used. None stands for all."""

    elements: int
    box: Box | None = None  # they lie inside it
    moves: int = 0  # operations that move elements, from here to their use


UsedParts = tuple[UsedPart | None, ...]
_NOTHING = UsedPart(0)


def computes_on_arrays(program: ClosedJaxpr) -> bool:
    """If not, XLA has little work to skip, and looking for it would only slow the pass."""
    eqns = (eqn for eqn in distinct_examples(program) if eqn.primitive not in _INDEXING)
    working = (eqn for eqn in eqns if eqn.primitive is not P.concatenate or len(eqn.invars) <= _MOST_SHIFTED)
    return any(size_of(atom) >= SMALLEST for eqn in working for atom in (*eqn.invars, *eqn.outvars))


class Demand:
    def __init__(self, program: ClosedJaxpr) -> None:
        self.shares: dict[Var, float] = {}  # of an equation's work, by its first result, if less than 1
        self._readings: dict[int, dict[UsedParts, UsedParts]] = collections.defaultdict(dict)
        self._cuts: dict[int, bool] = {}
        if computes_on_arrays(program):
            self._operands(program.jaxpr, (None,) * len(program.out_avals))

    def _has_cuts(self, body: Any) -> bool:
        if id(body) not in self._cuts:
            self._cuts[id(body)] = any(
                size_of(eqn.invars[0]) >= SMALLEST
                if eqn.primitive in _CUTS_AND_SPLITS
                else not facts_of(eqn).pure and any(map(self._has_cuts, bodies_of(eqn)))
                for eqn in body.eqns
            )
        return self._cuts[id(body)]

    def _operands(self, body: Any, results: UsedParts) -> UsedParts:
        """What `body` uses of its inputs, given what is used of its `results`."""
        jaxpr, known = getattr(body, "jaxpr", body), self._readings[id(body)]
        if results not in known:
            if len(known) >= _MOST_READINGS or not (any(results) or self._has_cuts(body)):
                return (None,) * len(jaxpr.invars)
            known[results] = self._read(jaxpr, results)
        return known[results]

    def _read(self, jaxpr: Any, results: UsedParts) -> UsedParts:
        used: dict[Var, UsedPart | None] = {}

        def use(atoms: Sequence[Any], parts: Sequence[UsedPart | None], is_cut: bool = False) -> None:
            for atom, part in zip(atoms, parts):
                if type(atom) is not Literal:
                    part = part and _merged(used.get(atom, _NOTHING), part, is_cut)
                    matters = part and part.elements < size_of(atom) >= SMALLEST and part.moves <= _MOST_MOVES
                    used[atom] = part if matters else None

        use(jaxpr.outvars, results)
        for eqn in reversed(jaxpr.eqns):
            made = tuple([used.get(var, _NOTHING) for var in eqn.outvars])
            taken = self._through(eqn, made)
            is_cut = eqn.primitive in _CUTS or not all(made)
            use(eqn.invars, taken or (None,) * len(eqn.invars), is_cut)
            if taken is not None and made and all(made):
                share = sum(part.elements for part in made if part) / max(sum(map(size_of, eqn.outvars)), 1)
                self.shares[eqn.outvars[0]] = min(share, self.shares.get(eqn.outvars[0], 1))
        return tuple([used.get(var, _NOTHING) for var in jaxpr.invars])

    def _through(self, eqn: JaxprEqn, made: UsedParts) -> Sequence[UsedPart | None] | None:
        """What `eqn` uses of each operand, or None if it does all its work."""
        primitive, facts = eqn.primitive, facts_of(eqn)
        if not facts.pure:
            for body in bodies_of(eqn):
                if call_of(eqn).inlines:
                    return self._operands(body, made)
                self._operands(body, (None,) * len(getattr(body, "jaxpr", body).outvars))
            return None
        if primitive in _CUTS_AND_SPLITS:
            parts = [part or UsedPart(size_of(var)) for part, var in zip(made, eqn.outvars)]
            total = functools.reduce(_summed, parts, _NOTHING)
            return [_moved(total, _box_of(eqn)), *[None] * (len(eqn.invars) - 1)]
        if not facts.fusible or len(made) != 1 or (part := made[0]) is None:
            return None
        if primitive in (P.stack, P.concatenate) and part.box:
            return _pieces(eqn, part, part.box)
        if facts.shuffles:
            return [_moved(part, None)] * len(eqn.invars)
        shape = shape_of(eqn.outvars[0])
        return [part if shape_of(atom) == shape else part._replace(box=None) for atom in eqn.invars]


def _box_of(cut: JaxprEqn) -> Box | None:
    if cut.primitive is P.dynamic_slice and all(type(atom) is Literal for atom in cut.invars[1:]):
        starts: Any = [max(int(atom.val), 0) for atom in cut.invars[1:]]  # type: ignore[union-attr]
    else:
        starts = block_starts(cut)
    if not starts or not size_of(cut.outvars[0]):
        return None
    return tuple((start, start + size) for start, size in zip(starts, shape_of(cut.outvars[0])))


def _pieces(join: JaxprEqn, part: UsedPart, box: Box) -> list[UsedPart | None]:
    stacks = join.primitive is P.stack
    axis, start, pieces = join.params["axis" if stacks else "dimension"], 0, list[UsedPart | None]()
    low, high = box[axis]
    for atom in join.invars:
        length = 1 if stacks else shape_of(atom)[axis]
        own = max(low - start, 0), min(high - start, length)
        inner = (*box[:axis], *([] if stacks else [own]), *box[axis + 1 :])
        count = math.ceil(part.elements * (own[1] - own[0]) / (high - low))
        pieces.append(_moved(part._replace(elements=count), inner) if count > 0 else _NOTHING)
        start += length
    return pieces


def _moved(part: UsedPart, box: Box | None) -> UsedPart:
    return UsedPart(part.elements, box, part.moves + 1)


def _summed(one: UsedPart, other: UsedPart) -> UsedPart:
    return UsedPart(one.elements + other.elements, None, max(one.moves, other.moves))


def _merged(one: UsedPart | None, other: UsedPart, is_cut: bool) -> UsedPart | None:
    """Two uses that no element moved between, as in `x + sin(x)`, take the same elements."""
    if one is None or not other.elements:
        return one
    if not one.elements:
        return other
    same = one.box == other.box if one.box and other.box else one.moves == other.moves and not is_cut
    return max(one, other, key=lambda part: part.elements) if same else _summed(one, other)
