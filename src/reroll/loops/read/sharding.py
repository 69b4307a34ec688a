"""Which axes of a program's arrays are sharded, or may be once XLA has propagated the shardings.

XLA passes a sharding both ways through every operation. So axes that an operation ties together form one
class, and all of a class may be sharded if any one is known to be.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from reroll import _jax
from reroll.ir.bodies import bodies_of
from reroll.ir.flat import shape_of
from reroll.ir.primitives import SCATTERS, P, call_of, facts_of
from reroll.ir.survey import calls_in, examples_in
from reroll.options import Target

_WHOLE, _SPLIT = -1, 0  # the classes of axes that are known not to be sharded, and to be
_PLACING = P("sharding_constraint shard_map device_put")
_WINDOWS = P("slice dynamic_slice pad split dynamic_update_slice")
_SCATTERS = SCATTERS | {P.scatter_sub}

AxisClasses = list[int]  # the class of each axis of an array


class Shardings:
    def __init__(self, program: ClosedJaxpr, target: Target) -> None:
        self._parents = [_SPLIT]
        self._axes: dict[Var, AxisClasses] = {}
        self._bodies: set[int] = set()
        self._crossing: dict[int, tuple[bool, Any]] = {}
        self.exist = target.devices > 1 or _has_devices(program, set())
        if not self.exist:
            return
        split_axes = target.split_axes
        if not split_axes and target.devices > 1:  # nothing is known, so any axis may be
            split_axes = tuple(frozenset(range(len(shape_of(var)))) for var in program.jaxpr.invars)
        for var, split in zip(program.jaxpr.invars, split_axes):
            if split is not None:
                self._axes[var] = [_SPLIT if axis in split else _WHOLE for axis in range(len(shape_of(var)))]
        self._read(program)
        for atom, split in zip(program.jaxpr.outvars, target.split_results):
            self._mark(atom, split or ())

    def split_axes(self, atom: Any) -> set[int]:
        if not self.exist or not isinstance(atom, Var):
            return set()
        if atom not in self._axes:  # made by an earlier rewrite
            return set(range(len(shape_of(atom))))
        return {axis for axis, own in enumerate(self._axes[atom]) if self._root(own) == _SPLIT}

    def crosses_devices(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn`, or a body of it, cuts, indexes or joins along an axis that may be sharded."""
        if not self.exist:
            return False
        if any(not self.split_axes(atom).isdisjoint(axes) for atom, axes in _indexed(eqn)):
            return True
        for body in bodies_of(eqn):
            if id(body) not in self._crossing:
                self._crossing[id(body)] = any(map(self.crosses_devices, body.eqns)), body
        return any(self._crossing[id(body)][0] for body in bodies_of(eqn))

    def _root(self, own: int) -> int:
        parents = self._parents
        while own != _WHOLE and parents[own] != own:
            parents[own] = parents[parents[own]]
            own = parents[own]
        return own

    def _tie(self, ones: Iterable[int], others: Iterable[int]) -> None:
        for pair in zip(ones, others):
            low, high = sorted(map(self._root, pair))
            if low != _WHOLE:
                self._parents[high] = low

    def _of(self, atom: Any) -> AxisClasses:
        if not isinstance(atom, Var):
            return [_WHOLE] * len(shape_of(atom))
        if atom not in self._axes:
            typed, axes = _sharded(getattr(atom.aval, "sharding", None), atom), []
            for axis, size in enumerate(shape_of(atom)):
                self._parents.append(len(self._parents))
                axes.append(_WHOLE if size == 1 else _SPLIT if axis in typed else self._parents[-1])
            self._axes[atom] = axes
        return self._axes[atom]

    def _mark(self, atom: Any, split: Iterable[int]) -> None:
        self._tie([self._of(atom)[axis] for axis in split], itertools.repeat(_SPLIT))

    def _read(self, body: Any) -> None:
        if id(body) in self._bodies:
            return
        self._bodies.add(id(body))
        closed = _jax.as_closed(body)
        for var in (*closed.jaxpr.constvars, *closed.jaxpr.invars):
            self._of(var)
        for var, const in zip(closed.jaxpr.constvars, closed.consts):
            if _is_concrete(const):
                self._mark(var, _sharded(const.sharding, var))
        for eqn in closed.eqns:
            for atom, split in _placed(eqn):
                self._mark(atom, split)
            for inner in bodies_of(eqn):
                self._read(inner)
            operands, results = list(map(self._of, eqn.invars)), list(map(self._of, eqn.outvars))
            for ones, others in self._ties(eqn, operands, results):
                self._tie(ones, others)

    def _ties(
        self, eqn: JaxprEqn, operands: list[AxisClasses], results: list[AxisClasses]
    ) -> Iterator[tuple[AxisClasses, AxisClasses]]:
        primitive, params = eqn.primitive, eqn.params
        match primitive:
            case P.broadcast_in_dim:
                yield operands[0], _at(results[0], params["broadcast_dimensions"])
            case P.transpose:
                yield _at(operands[0], params["permutation"]), results[0]
            case P.squeeze:
                yield _without(operands[0], params["dimensions"]), results[0]
            case P.stack:
                yield from ((row, _without(results[0], [params["axis"]])) for row in operands)
            case P.unstack:
                yield from ((row, _without(operands[0], [params["axis"]])) for row in results)
            case P.reshape:
                for one, other in _overlapping(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])):
                    yield [operands[0][one]], [results[0][other]]
            case P.dot_general:
                pairs, (left, right) = params["dimension_numbers"], operands[:2]
                lefts, rights = ([*summed, *batch] for summed, batch in zip(*pairs))
                yield _at(left, lefts), _at(right, rights)
                yield [*_at(left, pairs[1][0]), *_without(left, lefts), *_without(right, rights)], results[0]
            case _ if facts_of(eqn).pure and "axes" in params:
                yield _without(operands[0], params["axes"]), results[0]
            case P.shard_map if len(params["newly_manual_axes"]) == len(params["mesh"].axis_names):
                pass
            case _ if call_of(eqn).inlines:
                yield from self._across(next(bodies_of(eqn)), operands, results)
            case P.cond | P.shard_map:
                for body in bodies_of(eqn):
                    yield from self._across(body, operands[1:] if primitive is P.cond else operands, results)
            case P.scan:
                consts, carries = _jax.scan_arity(eqn)
                yield from self._across(params["jaxpr"], operands, results)
                yield from zip(operands[consts : consts + carries], results)
                leading = [axes[:1] for axes in (*operands[consts + carries :], *results[carries:])]
                yield from itertools.pairwise(axes for axes in leading if axes != [_WHOLE])
            case P.while_:
                tested, consts = params["cond_nconsts"], params["body_nconsts"]
                yield from self._across(params["cond_jaxpr"], operands[:tested] + results, [])
                yield from self._across(params["body_jaxpr"], operands[tested:], results)
                yield from zip(operands[tested + consts :], results)
            case _:
                yield from _likely_ties(eqn, operands, results)

    def _across(
        self, body: Any, operands: list[AxisClasses], results: list[AxisClasses]
    ) -> Iterator[tuple[AxisClasses, AxisClasses]]:
        """Aligned at the last axis, since a scan's body lacks the first."""
        jaxpr = _jax.as_closed(body).jaxpr
        for outer, atom in itertools.chain(zip(operands, jaxpr.invars), zip(results, jaxpr.outvars)):
            yield outer[::-1], self._of(atom)[::-1]


def _likely_ties(
    eqn: JaxprEqn, operands: list[AxisClasses], results: list[AxisClasses]
) -> Iterator[tuple[AxisClasses, AxisClasses]]:
    """Axes in the same position; and unless all arrays have one rank, also any two of the same length."""
    primitive = eqn.primitive
    arrays = [
        (axes, shape_of(atom)) for axes, atom in zip(results + operands, (*eqn.outvars, *eqn.invars)) if axes
    ]
    aligned = facts_of(eqn).pure and primitive is not P.gather and primitive not in _SCATTERS
    aligned = (aligned or primitive in _PLACING) and len({len(axes) for axes, _ in arrays}) == 1
    first: dict[Any, int] = {}
    for axes, shape in arrays:
        for axis, (own, size) in enumerate(zip(axes, shape)):
            if own != _WHOLE:
                places = [(len(shape), axis)] if primitive is not P.gather else []
                for key in places if aligned else (*places, size):
                    yield [first.setdefault(key, own)], [own]


def _overlapping(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The pairs of axes that a reshape merges or cuts into each other."""
    known = all(isinstance(size, int) for size in (*old, *new))
    spans = [
        list(itertools.pairwise([1, *itertools.accumulate(shape, operator.mul)])) for shape in (old, new)
    ]
    for (one, (low, high)), (other, (start, stop)) in itertools.product(*map(enumerate, spans)):
        if not known or max(low, start) < min(high, stop):
            yield one, other


def _indexed(eqn: JaxprEqn) -> list[tuple[Any, Iterable[int]]]:
    """The arrays that `eqn` takes or fills a part of, and the axes along which it does."""
    primitive, params = eqn.primitive, eqn.params
    if primitive in _WINDOWS and eqn.outvars:
        part = eqn.invars[1] if primitive is P.dynamic_update_slice else eqn.outvars[0]
        sizes = enumerate(zip(shape_of(eqn.invars[0]), shape_of(part)))
        axes = [axis for axis, (one, other) in sizes if one != other]
        return [(eqn.invars[0], axes), (part, axes)]
    if primitive in (P.stack, P.concatenate):
        return [(eqn.outvars[0], [params["axis" if primitive is P.stack else "dimension"]])]
    if primitive is P.unstack:
        return [(eqn.invars[0], [params["axis"]])]
    if primitive is P.gather:
        return [(eqn.invars[0], params["dimension_numbers"].start_index_map)]
    if primitive in _SCATTERS:
        return [(eqn.invars[0], params["dimension_numbers"].scatter_dims_to_operand_dims)]
    return []


def _placed(eqn: JaxprEqn) -> Iterator[tuple[Any, Iterable[int]]]:
    """The operands and results that `eqn` itself shards, and along which axes."""
    params, ends = eqn.params, (*eqn.invars, *eqn.outvars)
    match eqn.primitive:
        case P.sharding_constraint:
            shardings = [params["sharding"]] * 2
        case P.device_put:
            shardings = [*params["devices"]] * 2
        case P.jit:
            shardings = [*params["in_shardings"], *params["out_shardings"]]
        case P.shard_map:
            specs = *params["in_specs"], *params["out_specs"]
            shardings = [NamedSharding(params["mesh"], spec) for spec in specs]
        case _:
            return
    yield from ((atom, axes) for atom, own in zip(ends, shardings) if (axes := _sharded(own, atom)))


def _sharded(sharding: Any, atom: Any) -> Sequence[int]:
    if isinstance(sharding, NamedSharding):
        return _named_axes(sharding)
    is_split = isinstance(sharding, Sharding) and not sharding.is_fully_replicated
    return range(len(shape_of(atom))) if is_split else ()


@functools.lru_cache(maxsize=256)
def _named_axes(sharding: NamedSharding) -> tuple[int, ...]:
    def spreads(names: Any) -> bool:
        if names is None or names is PartitionSpec.UNCONSTRAINED:
            return False
        return any(sharding.mesh.shape[one] > 1 for one in (names if type(names) is tuple else (names,)))

    return tuple(axis for axis, names in enumerate(sharding.spec.partitions) if spreads(names))


def _has_devices(body: Any, seen: set[int]) -> bool:
    """Whether anything in `body` names several devices."""
    seen.add(id(body))
    closed = _jax.as_closed(body)
    made = (var for eqn in examples_in(closed) for var in eqn.outvars[:1])
    avals = {id(var.aval): var.aval for var in (*closed.jaxpr.constvars, *closed.jaxpr.invars, *made)}
    if any(type(aval) is jax.core.ShapedArray and aval.sharding.mesh.size > 1 for aval in avals.values()):
        return True
    if any(_is_concrete(const) and const.sharding.num_devices > 1 for const in closed.consts):
        return True
    others = [eqn for eqn in calls_in(closed) if not facts_of(eqn).pure]
    nested = (inner for eqn in others for inner in bodies_of(eqn) if id(inner) not in seen)
    return any(any(_placed(eqn)) for eqn in others) or any(_has_devices(inner, seen) for inner in nested)


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _at(axes: AxisClasses, chosen: Iterable[int]) -> AxisClasses:
    return [axes[axis] for axis in chosen]


def _without(axes: AxisClasses, dropped: Sequence[int]) -> AxisClasses:
    return [own for axis, own in enumerate(axes) if axis not in dropped]
