"""Checking that sums which the padding pass puts side by side keep their terms, and the order of those."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr

from reroll._jax.primitives import P
from reroll.verify.pending import postponable
from reroll.verify.pictures import has_same_elements, require, require_same_ends


class _RowLayout(NamedTuple):
    axis: int | None  # None if there is one row, which any shape can hold
    terms: tuple[Hashable, ...]


@postponable
def verify_row_sums(traced: ClosedJaxpr, summed: ClosedJaxpr, axes: Mapping[int, int]) -> None:
    """Raise `CheckError` unless each variable that both programs have is the same array in both.

    `axes` has, by the id of its result, the axis along which each new `slice` is said to cut.
    """
    require_same_ends(traced, summed)
    numbers: dict[Hashable, int] = {}
    before = _evaluate(traced, summed, axes, numbers)
    after = _evaluate(summed, traced, axes, numbers)
    kept, old = set(map(id, traced.eqns)), {id(var) for eqn in traced.eqns for var in eqn.outvars}
    for eqn in summed.eqns:
        for var in map(id, eqn.outvars):
            if var in old and id(eqn) not in kept:
                require(var in before and before[var] == after.get(var), "a sum has other terms")


def _evaluate(
    program: ClosedJaxpr, other: ClosedJaxpr, axes: Mapping[int, int], numbers: dict[Hashable, int]
) -> dict[int, _RowLayout]:
    """The rows of what the equations make that `other` lacks. `numbers` has one for each distinct sum."""
    known: dict[int, _RowLayout] = {}
    shared = set(map(id, other.eqns))

    def rows(atom: Any, axis: int) -> tuple[Hashable, ...]:
        length = atom.aval.shape[axis]
        if own := known.get(id(atom)):
            require(own.axis in (axis, None) and len(own.terms) == length, "rows are cut along another axis")
            return own.terms
        return tuple([(id(atom), axis, at) for at in range(length)])

    def note(var: Any, axis: int | None, terms: tuple[Hashable, ...]) -> None:
        known[id(var)] = _RowLayout(axis if len(terms) > 1 else None, terms)

    for eqn in program.eqns:
        if id(eqn) in shared:
            continue
        first, params = known.get(id(eqn.invars[0])) if eqn.invars else None, eqn.params
        if eqn.primitive in (P.split, P.unstack):
            terms = iter(rows(eqn.invars[0], params["axis"]))
            for var, size in zip(eqn.outvars, params.get("sizes") or itertools.repeat(1)):
                note(var, params["axis"], tuple(itertools.islice(terms, size)))
        elif eqn.primitive is P.slice and not params["strides"] and id(eqn.outvars[0]) in axes:
            (array,), (var,) = eqn.invars, eqn.outvars
            axis = axes[id(var)]
            lengths = enumerate(zip(array.aval.shape, var.aval.shape))  # type: ignore[attr-defined]
            require(all(old == new or at == axis for at, (old, new) in lengths), "a row is cut")
            note(var, axis, rows(array, axis)[params["start_indices"][axis] : params["limit_indices"][axis]])
        elif first and first.axis is None and has_same_elements(eqn):
            known[id(eqn.outvars[0])] = first
        elif first and eqn.primitive is P.add_any and (second := known.get(id(eqn.invars[1]))):
            require(first.axis == second.axis, "rows along two axes are added")
            pairs = zip(first.terms, second.terms, strict=True)
            note(
                eqn.outvars[0], first.axis, tuple([numbers.setdefault(pair, len(numbers)) for pair in pairs])
            )
    return known
