"""A list of a loop's results that is only joined afterwards. Its rows stay one array, and are never made.

`hooks` sends each later use of such a list here.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reroll import _jax
from reroll._jax.sandbox import type_of_result
from reroll.capture.source import treating_warnings
from reroll.ir.source import Place
from reroll.tape.model import Body, Queue, Tape
from reroll.tape.primitive import run

# What each does with scalars, with vectors, and with larger arrays.
_BY_RANK: dict[Any, tuple[Any, Any, Any]] = {
    jnp.vstack: (None, (jnp.stack, 0), (jnp.concatenate, 0)),
    jnp.hstack: ((jnp.stack, 0), (jnp.concatenate, 0), (jnp.concatenate, 1)),
    jnp.column_stack: (None, (jnp.stack, 1), (jnp.concatenate, 1)),
}


@dataclass(eq=False)
class Stacked:
    """Stands in a list for many items."""

    arrays: list[Any]  # each with an axis for the items, and one for each of `sizes` after the first
    sizes: tuple[int, ...]  # more than one where the items are lists that grew too
    avals: tuple[Any, ...]  # of one item's arrays
    build: Callable[..., Any]  # an item from its arrays. None of them has anything else that varies
    is_flat: bool  # whether an item is just an array
    last: list[Any]
    separately: Callable[[], list[Any]]  # runs the loop again for the items themselves
    place: Place


def _waits(items: Any) -> bool:
    return type(items) is list and Stacked in map(type, items)


def tail(items: Any) -> Any:
    """A list whose last items are those of `items`."""
    if not _waits(items):
        return items
    return [each for item in items for each in (item.last if type(item) is Stacked else [item])]


def join(function: Any, items: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """What gives `function(items, *args, **kwargs)`. The program calls it, so a warning names its line."""
    if _waits(items):
        if (result := _without_rows(function, items, args, kwargs)) is not None:
            return lambda: result
        items[:] = [
            each for item in items for each in (item.separately() if type(item) is Stacked else [item])
        ]
    return functools.partial(function, items, *args, **kwargs) if callable(function) else function


def _without_rows(function: Any, items: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """None if `function` needs the items themselves."""
    stacks = [item for item in items if type(item) is Stacked]
    is_flat = all(each.is_flat for each in stacks)
    if function is len and not args and not kwargs:
        return len(items) + sum(each.sizes[0] - 1 for each in stacks)
    are_numbers = all(isinstance(each, Stacked | jax.Array | int | float) for each in (*args, *items))
    if function is sum and is_flat and are_numbers and len(args) < 2 and not kwargs:
        return _sum(items, *args)
    if is_flat and not args and not kwargs and (spelt_out := _spelt_out(function, items)):
        function, kwargs = spelt_out[0], {"axis": spelt_out[1]}
    converts = any(function is each for each in (jnp.array, jnp.asarray))
    joins = is_flat and any(function is each for each in (jnp.stack, jnp.concatenate))
    return _joined(function, items, args, kwargs) if converts or joins else None


def _spelt_out(function: Any, items: list[Any]) -> tuple[Any, int] | None:
    """The join and the axis that `vstack` or the like comes to, if the items are arrays of one rank."""
    forms = next((forms for known, forms in _BY_RANK.items() if known is function), None)
    if not forms or not all(isinstance(item, Stacked | jax.Array) for item in items):
        return None
    avals = [item.avals[0] if type(item) is Stacked else jax.typeof(item) for item in items]
    is_usual = all(aval.ndim == avals[0].ndim and not aval.weak_type for aval in avals)
    return forms[min(avals[0].ndim, 2)] if is_usual else None


def _runs(items: list[Any]) -> list[Any]:
    """Each `Stacked`, and lists of the items between them."""
    groups = itertools.groupby(items, lambda item: id(item) if type(item) is Stacked else None)
    return [next(group) if key else list(group) for key, group in groups]


def _sample(stacked: Stacked, arrays: list[Any]) -> Any:
    item = stacked.build(*arrays)
    for _ in stacked.sizes[1:]:
        item = [item]
    return item


def _joined(function: Any, items: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """None unless the call is a usual one, which JAX accepts."""
    converts, runs = function in (jnp.array, jnp.asarray), _runs(items)
    options = dict(zip(["dtype" if converts else "axis"], args)) | kwargs
    axis = options.get("axis", 0)
    if (
        len(options) < len(args) + len(kwargs)
        or not options.keys() <= {"dtype", "axis"}
        or type(axis) is not int
    ):
        return None
    stacks = [run for run in runs if type(run) is Stacked]
    if len(runs) > 1 and any(each.sizes[1:] for each in stacks):
        return None
    # With one item in place of each stack, JAX checks the call and settles the type.
    given = {id(each): [_zeros(aval) for aval in each.avals] for each in stacks}
    try:
        short = [_sample(item, given[id(item)]) if type(item) is Stacked else item for item in items]
        with treating_warnings("error"):
            aval = type_of_result(lambda: function(short, *args, **kwargs))
    except (TypeError, ValueError, Warning):
        return None
    dtype = aval.dtype if isinstance(aval.dtype, np.dtype) else None
    parts = []
    for each in runs:
        if type(each) is not Stacked:
            parts.append(function(each, **options | {"dtype": dtype}))
            continue
        convert = _converter(each, dtype)
        rows = convert(*each.arrays)
        if not converts:
            at = axis % (rows.ndim - (function is jnp.concatenate))
            rows = jnp.moveaxis(rows, 0, at)
            if function is jnp.concatenate:
                rows = rows.reshape(
                    *rows.shape[:at], math.prod(rows.shape[at : at + 2]), *rows.shape[at + 2 :]
                )
        parts.append(rows)
    return _jax.as_weak_as(jnp.concatenate(parts, axis) if parts[1:] else parts[0], aval)


def _zeros(aval: Any) -> Any:
    return _jax.as_weak_as(jnp.zeros(aval.shape, aval.dtype), aval)


def _converter(stacked: Stacked, dtype: Any) -> Callable[..., Any]:
    def convert(*arrays: Any) -> Any:
        return jnp.asarray(stacked.build(*arrays), dtype)

    for _ in stacked.sizes if len(stacked.arrays) > 1 or not isinstance(stacked.build(0), int) else ():
        convert = jax.vmap(convert)
    return convert


def _sum(items: list[Any], total: Any = 0) -> Any:
    for each in _runs(items):
        total = _add_rows(total, each) if type(each) is Stacked else sum(each, total)
    return total


def _add_rows(total: Any, stacked: Stacked) -> Any:
    """In order. Adding the first row would give the total the type that it gets here."""
    (row,), (rows,) = stacked.avals, stacked.sizes
    aval = type_of_result(lambda: total + _zeros(row))
    total = _jax.as_weak_as(jnp.broadcast_to(jnp.asarray(total).astype(aval.dtype), aval.shape), aval)
    body = Body(_jax.trace_flat(lambda a, b: [a + b], [aval, row], "sum"), (0,), (0,), (0,), ())
    once = np.zeros(1, np.int64), np.array([rows])
    tape = Tape((body,), *once, (aval,), (0,), (0,), (Queue(row, rows),), (), stacked.place, rows)
    return run(tape, [total], stacked.arrays)[0][0]
