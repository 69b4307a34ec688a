"""Checking a program whose groups lie end to end in one array, against the traced one.

Each step claims that one equation does the work of a traced equation for each group. Its operands must be
theirs, joined in their order, and the operation must keep the rows apart, or combine those of one group only.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive

from reroll._jax.primitives import P
from reroll.verify.padding import lined_up
from reroll.verify.pending import postponable
from reroll.verify.pictures import require, source_of
from reroll.verify.rules import HARMLESS

EACH = -1  # in place of the axis of the rows, for an array that has one entry for each group

# The pass replaces these with the functions of their names once they are verified.
over_rows_p, over_groups_p = Primitive("over_rows"), Primitive("over_groups")
_COMBINERS = {
    P.reduce_sum: jax.ops.segment_sum,
    P.dot_general: jax.ops.segment_sum,
    P.reduce_max: jax.ops.segment_max,
    P.reduce_or: jax.ops.segment_max,
    P.reduce_min: jax.ops.segment_min,
    P.reduce_and: jax.ops.segment_min,
}


def over_rows(
    owners: Any, *operands: Any, row: tuple[Primitive, Any], axes: tuple[int | None, ...], groups: int
) -> Any:
    """Apply the primitive `row` to each row as to a group of one. `owners` has the group of each row.

    `axes` has the axis of the rows in each operand and in the result. An operand with None is shared.
    """
    (primitive, params), mode = row, "promise_in_bounds"
    arrays = [
        x
        if at is None
        else x.at[owners].get(mode=mode, wrap_negative_indices=False)
        if at == EACH
        else lax.expand_dims(x, (at + 1,))
        for x, at in zip(operands, axes)
    ]
    *mapped, result_axis = [None if at is None else max(at, 0) for at in axes]
    rows = jax.vmap(lambda *own: primitive.bind(*own, **params), mapped, result_axis)(*arrays)
    if axes[-1] == EACH:
        return _COMBINERS[primitive](rows, owners, groups, indices_are_sorted=True, mode=mode)
    return lax.squeeze(rows, (result_axis + 1,))  # type: ignore[operator]


def over_groups(*operands: Any, row: tuple[Primitive, Any], axes: tuple[int | None, ...]) -> Any:
    primitive, params = row
    mapped = [None if at is None else 0 for at in axes[:-1]]
    return jax.vmap(lambda *own: primitive.bind(*own, **params), mapped)(*operands)


class JoinedStep(NamedTuple):
    members: Sequence[JaxprEqn]  # none if it only joins traced values or takes them apart
    eqn: JaxprEqn


@postponable
def verify_joining(
    traced: ClosedJaxpr, steps: Sequence[JoinedStep | JaxprEqn], tables: dict[Any, Any]
) -> None:
    """Raise `CheckError` unless `steps` give the results of `traced`. `tables` are their new constants."""
    require(not traced.effects, "effects change their order")
    theirs = set(map(id, traced.eqns))
    variables = {id(var) for eqn in traced.eqns for var in eqn.outvars}
    exact = {id(var) for var in (*traced.jaxpr.constvars, *traced.jaxpr.invars)}
    joined: dict[int, Hashable] = {}  # the axis and the pieces of each array

    def are_there(atoms: Sequence[Any]) -> bool:
        return all(id(atom) in exact or type(atom) is Literal for atom in atoms)

    for step in steps:
        members, eqn = step if isinstance(step, JoinedStep) else ((), step)
        require(theirs.issuperset(map(id, members)), "an equation was not traced")
        if not isinstance(step, JoinedStep):
            require(id(eqn) in theirs and are_there(eqn.invars), "an operand is not what was traced")
            exact.update(map(id, eqn.outvars))
        elif not members and eqn.primitive is P.unstack:
            is_right = eqn.params["axis"] == 0 and joined.get(id(eqn.invars[0])) == _join(EACH, eqn.outvars)
            require(is_right, "a group gets the result of another")
            exact.update(map(id, eqn.outvars))
        elif not members:
            is_stack = eqn.primitive is P.stack and eqn.params["axis"] == 0
            is_join = (is_stack or eqn.primitive is P.concatenate) and id(eqn.outvars[0]) not in variables
            require(is_join and are_there(eqn.invars), "a piece is not what was traced")
            joined[id(eqn.outvars[0])] = _join(EACH if is_stack else eqn.params["dimension"], eqn.invars)
        elif eqn.primitive is P.dynamic_update_slice:
            require(are_there(eqn.invars[:1]), "an operand is not what was traced")
            _check_writes(members, eqn, joined.get(id(eqn.invars[1])))
            exact.add(id(eqn.outvars[0]))
        else:
            operands = eqn.invars[eqn.primitive is over_rows_p :]
            axes: list[Any] = [joined[id(atom)][0] if id(atom) in joined else None for atom in operands]  # type: ignore[index]
            for atom, axis, column in zip(operands, axes, zip(*[one.invars for one in members]), strict=True):
                is_shared = (
                    axis is None and are_there([atom]) and {*map(source_of, column)} == {source_of(atom)}
                )
                require(is_shared or joined.get(id(atom)) == _join(axis, column), "an operand is another's")
            require(id(eqn.outvars[0]) not in variables, "a variable is assigned twice")
            axis = _result_axis(members, eqn, axes, tables)
            joined[id(eqn.outvars[0])] = _join(axis, [one.outvars[0] for one in members])
    require(are_there(traced.jaxpr.outvars), "a result is not what was traced")


def _join(axis: int, pieces: Sequence[Any]) -> Hashable:
    return axis, tuple(map(source_of, pieces))


def _shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in eqn.invars + eqn.outvars]  # type: ignore[attr-defined]


def _with(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    return *values[:axis], value, *values[axis + 1 :]


def _check_abutting(blocks: Sequence[tuple[Any, Any]], whole: tuple[Any, Any], axis: int) -> None:
    """Each is a corner and a shape."""
    corner, shape = whole
    start = corner[axis]
    for own_corner, own_shape in blocks:
        is_next = (
            tuple(own_corner) == _with(corner, axis, start) and _with(own_shape, axis, shape[axis]) == shape
        )
        require(is_next, "blocks do not lie end to end")
        start += own_shape[axis]
    require(start == corner[axis] + shape[axis], "blocks do not lie end to end")


def _check_writes(members: Sequence[JaxprEqn], eqn: JaxprEqn, update: Any) -> None:
    arrays = [eqn.invars[0], *[one.outvars[0] for one in members]]
    is_chain = all(
        one.primitive is eqn.primitive and one.invars[0] is old for one, old in zip(members, arrays)
    )
    require(is_chain and arrays[-1] is eqn.outvars[0], "writes are not to one array")
    require(update and update[0] != EACH, "an update is not joined")
    require(update == _join(update[0], [one.invars[1] for one in members]), "an operand is another's")

    def block(write: Any) -> tuple[list[int], tuple[int, ...]]:
        corner, (whole, own, *_) = [int(start.val) for start in write.invars[2:]], _shapes(write)
        require(all(0 <= at <= n - size for at, n, size in zip(corner, whole, own)), "a write is clamped")
        return corner, own

    _check_abutting(list(map(block, members)), block(eqn), update[0])


def _result_axis(members: Sequence[JaxprEqn], eqn: JaxprEqn, axes: list[Any], tables: dict[Any, Any]) -> int:
    """Check that `eqn` does the work of `members`, given operands that are joined along `axes`."""
    by_rows, shape = eqn.primitive is over_rows_p, _shapes(eqn)[-1]
    is_mapped = by_rows or eqn.primitive is over_groups_p
    primitive, params = eqn.params["row"] if is_mapped else (eqn.primitive, eqn.params)
    require(
        all(one.primitive is primitive and len(one.outvars) == 1 for one in members), "an operation differs"
    )
    require({one.outvars[0].aval.dtype for one in members} == {eqn.outvars[0].aval.dtype}, "a type differs")  # type: ignore[attr-defined]
    results = [_shapes(one)[-1] for one in members]
    changing = [axis for axis, lengths in enumerate(zip(*results)) if len(set(lengths)) > 1]
    require(len(changing) <= 1, "results differ along two axes")
    axes = [*axes, axis := changing[0] if changing else EACH]
    ends = [(at, own) for at, own in enumerate(axes) if own not in (None, EACH)]
    require(not is_mapped or eqn.params["axes"] == tuple(axes), "rows lie elsewhere")
    if eqn.primitive is over_groups_p:
        require(not ends and shape == (len(members), *results[0]), "a result has another shape")
        is_same = {_by_value(one.params) for one in members} == {_by_value(params)}
        require(is_same and primitive in HARMLESS, "an operation differs")
        return EACH
    require(ends, "an operation has no rows")
    if primitive is P.slice and axes[0] is None and not by_rows:
        require(
            not any(set(one.params["strides"] or ()) - {1} for one in (*members, eqn)), "a slice has strides"
        )
        *blocks, whole = [(one.params["start_indices"], _shapes(one)[-1]) for one in (*members, eqn)]
        _check_abutting(blocks, whole, axis)
        return axis

    sizes = [_shapes(one)[ends[0][0]][ends[0][1]] for one in members]
    for one, size in zip(members, sizes):
        require({_shapes(one)[at][own] for at, own in ends} == {size}, "two axes are not lined up")
    wanted = (len(sizes), *results[0]) if axis == EACH else _with(results[0], axis, sum(sizes))
    require(shape == wanted, "a result has another shape")
    if by_rows:
        owners = np.repeat(np.arange(len(sizes)), sizes)
        require(np.array_equal(tables.get(eqn.invars[0], ()), owners), "a row is in another group")
        require(eqn.params["groups"] == len(sizes), "a result has another shape")
    else:
        require(EACH not in axes, "groups are not told apart")
    own_shape = results[0] if axis == EACH else _with(shape, axis, 1 if by_rows else shape[axis])
    distinct = {_without_length(one.params, result, axis) for one, result in zip(members, results)}
    require(distinct == {_without_length(params, own_shape, axis)}, "a parameter differs")
    require(not params.get("unique_indices") and not params.get("indices_are_sorted"), "indices are trusted")
    _check_rows_apart(members[sizes.index(max(sizes))], ends, axis)
    return axis


def _without_length(params: Any, shape: tuple[int, ...], axis: int) -> Hashable:
    """The parameters of an equation whose result has this `shape`, less the number of its rows."""
    kept = {name: params[name] for name in params if name not in ("unique_indices", "indices_are_sorted")}
    for name in kept.keys() & {"shape", "new_sizes", "limit_indices"}:
        require(axis != EACH and kept[name][axis] == shape[axis], "a parameter differs")
        kept[name] = _with(kept[name], axis, 0)
    return _by_value(kept)


def _by_value(params: Any) -> Hashable:
    return frozenset([(name, repr(value) if np.isscalar(value) else value) for name, value in params.items()])


def _check_rows_apart(eqn: JaxprEqn, ends: list[tuple[int, int]], axis: int) -> None:
    """`ends` has the position of each operand or result with rows, and their axis. `axis` is the result's."""
    primitive, params, shapes = eqn.primitive, eqn.params, _shapes(eqn)
    if primitive in (P.slice, P.concatenate):
        is_whole = primitive is P.concatenate or params["start_indices"][axis] == 0
        is_across = ends == [(at, axis) for at in range(len(shapes))] and params.get("dimension") != axis
        return require(is_whole and is_across, "rows move")
    require(primitive not in _BY_POSITION, f"a `{primitive.name}` depends on the position of a row")
    # The table of the padding check finds the axes by their padding, so each with rows is given some.
    frames = [
        [(0, size, size + ((at, own) in ends)) for own, size in enumerate(shape)]
        for at, shape in enumerate(shapes)
    ]
    carried, combined = lined_up(eqn, frames)
    if axis == EACH:
        dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
        is_bitwise = primitive in (P.reduce_or, P.reduce_and) and dtype != jnp.bool_
        require(
            primitive in _COMBINERS and not is_bitwise, f"a `{primitive.name}` cannot be done by segments"
        )
    groups = combined if axis == EACH or primitive is P.gather else carried
    is_one = any({(at % len(shapes), own) for at, own in group} == set(ends) for group in groups)
    require(is_one, f"a `{primitive.name}` mixes rows")


_BY_POSITION = P("iota rev cumsum cumprod cummax cummin")
