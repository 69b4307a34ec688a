"""Keeping `x == x.max()` true somewhere, though `x` is computed twice and may round differently.

The gradient of `max` and `min` finds its element by that comparison, and divides by the number of matches.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from reroll import _jax
from reroll.graph.bind import bind, in_place_of
from reroll.graph.bodies import REWRITABLE, map_bodies
from reroll.memory.buffers import bytes_of, largest_array
from reroll.memory.flat import Flat, aval_of, flatten, read

_FINDERS: dict[str, Any] = {"reduce_max": jnp.argmax, "reduce_min": jnp.argmin}


def anchor_extremes(jaxpr: ClosedJaxpr, big: int, caller: JaxprEqn | None = None) -> ClosedJaxpr:
    """`jaxpr` in which a big array also matches its own extreme by position; the same object if none does."""
    if largest_array(jaxpr) <= big:
        return jaxpr

    def with_bodies(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name not in REWRITABLE:
            return eqn
        with _jax.context_of_bodies(eqn):
            return map_bodies(eqn, lambda body: anchor_extremes(body, big, eqn))

    flat = flatten(jaxpr, caller)
    eqns, reductions = list(map(with_bodies, flat.eqns)), dict(_comparisons(flat, big))
    if not reductions and all(new is old for new, old in zip(eqns, flat.eqns)):
        return jaxpr

    def run(*args: Any) -> list[Any]:
        values = flat.given(args)
        for index, eqn in enumerate(eqns):
            results = bind(eqn, read(values, eqn.invars))
            if reduction := reductions.get(index):
                with in_place_of(eqn):
                    results = [results[0] | _at_extreme(reduction, values)]
            values.update(zip(eqn.outvars, results))
        return read(values, flat.outvars)

    return _jax.retrace(run, jaxpr, enclose_constants=caller is not None)


def _comparisons(flat: Flat, big: int) -> Iterator[tuple[int, JaxprEqn]]:
    """The position of each `x == x.max(axes, keepdims=True)` on big floats, with its reduction."""
    reductions: dict[Var, JaxprEqn] = {}  # for extremes and their reshapes
    for index, eqn in enumerate(flat.eqns):
        name = eqn.primitive.name
        if name in _FINDERS:
            aval = aval_of(eqn.invars[0])
            count = math.prod(aval.shape[axis] for axis in eqn.params["axes"])
            is_big_float = bytes_of(aval) > big and jnp.issubdtype(aval.dtype, jnp.floating)
            if is_big_float and 1 < count < 2**31 and not any(aval.sharding.spec):
                reductions[eqn.outvars[0]] = eqn
        for position, atom in enumerate(eqn.invars):
            if not isinstance(atom, Var) or atom not in reductions:
                continue
            reduction = reductions[atom]
            if name in ("reshape", "broadcast_in_dim") and eqn.params.get("dimensions") is None:
                if aval_of(eqn.outvars[0]).size == aval_of(atom).size:
                    reductions[eqn.outvars[0]] = reduction
            elif name == "eq" and eqn.invars[1 - position] is reduction.invars[0]:
                shape, axes = aval_of(reduction.invars[0]).shape, reduction.params["axes"]
                if aval_of(atom).shape in ((), tuple(1 if d in axes else n for d, n in enumerate(shape))):
                    yield index, reduction


def _at_extreme(reduction: JaxprEqn, values: dict[Var, Any]) -> Any:
    """A mask of the first extreme element along the reduced axes, unless that is NaN."""
    array, extreme = read(values, [*reduction.invars, *reduction.outvars])
    axes = sorted(reduction.params["axes"])
    first = axes[0]
    rows = jnp.moveaxis(array, axes, range(first, first + len(axes)))
    index = _FINDERS[reduction.primitive.name](lax.collapse(rows, first, first + len(axes)), first)
    mask = jnp.expand_dims(extreme == extreme, axes)
    for axis, at in zip(axes, jnp.unravel_index(index, [array.shape[axis] for axis in axes])):
        mask &= lax.broadcasted_iota(at.dtype, array.shape, axis) == jnp.expand_dims(at, axes)
    return mask
