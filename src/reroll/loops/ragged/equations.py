"""Making equations without tracing them, which would take as long as tracing the user's loop did."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from reroll import _jax
from reroll.ir.flat import shape_of
from reroll.ir.primitives import P
from reroll.ir.splice import avals_of
from reroll.loops.read import FEWEST_SIZES
from reroll.loops.read.builder import Statements

_INDEX = np.dtype(np.int32)


def is_plain(eqn: JaxprEqn, may_be_empty: bool = False) -> bool:
    """Whether it has no effects, and only arrays of ordinary numbers, of known shapes and on no mesh."""
    avals: list[Any] = [atom.aval for atom in eqn.invars + eqn.outvars]
    return not eqn.effects and all(
        _is_array(aval) and (may_be_empty or 0 not in aval.shape) for aval in avals
    )


@functools.lru_cache(1 << 12)
def _is_array(aval: Any) -> bool:
    return (
        type(aval) is ShapedArray
        and (getattr(aval.dtype, "kind", "V") in "biufc" or aval.dtype == jnp.bfloat16)
        and all(type(size) is int for size in aval.shape)
        and aval.sharding.mesh.empty
        and aval.memory_space == jax.memory.Space.Device
    )


def converts_flags(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not P.convert_element_type and eqn.primitive is not P.dot_general:
        return False
    *operands, result = avals_of(eqn)
    return any(aval.dtype == bool for aval in operands) and jnp.issubdtype(result.dtype, jnp.inexact)


def at_ragged_sites(eqns: Sequence[JaxprEqn], wanted: Callable[[JaxprEqn], object]) -> list[JaxprEqn]:
    statements = Statements()
    by_site: dict[Hashable, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in filter(wanted, eqns):
        by_site[statements.of(eqn, eqn.primitive).site, eqn.primitive].append(eqn)
    shapes = ({tuple(map(shape_of, eqn.invars + eqn.outvars)) for eqn in site} for site in by_site.values())
    return [eqn for site, seen in zip(by_site.values(), shapes) if len(seen) >= FEWEST_SIZES for eqn in site]


class Equations:
    """A list of them. Each new one has the source location and context of the one that it is `beside`."""

    def __init__(self, beside: JaxprEqn | None = None) -> None:
        self.eqns: list[Any] = []
        self.beside = beside
        self._type = functools.cache(ShapedArray)
        self._indices: dict[int, Literal] = {}

    def like(self, atom: Any, shape: Sequence[int]) -> Var:
        return Var(self._type(tuple(shape), atom.aval.dtype, atom.aval.weak_type))

    def number(self, value: Any, dtype: Any) -> Literal:
        aval = self._type((), dtype)
        return Literal(_jax.typed_copy(value, aval), aval)

    def indices(self, numbers: Sequence[int]) -> list[Literal]:
        known = self._indices
        return [
            known.get(number) or known.setdefault(number, self.number(number, _INDEX)) for number in numbers
        ]

    def add(self, primitive: Primitive, operands: Sequence[Any], result: Var, **params: Any) -> Var:
        self.eqns.append(_jax.equation(primitive, list(operands), [result], params, self.beside))
        return result

    def slice(
        self, array: Any, starts: Sequence[int], sizes: Sequence[int], result: Var | None = None
    ) -> Var:
        limits = tuple([start + size for start, size in zip(starts, sizes)])
        result = result or self.like(array, sizes)
        return self.add(
            P.slice, [array], result, start_indices=tuple(starts), limit_indices=limits, strides=None
        )

    def pad(
        self, array: Any, fill: Any, starts: Sequence[int], shape: Sequence[int], result: Var | None = None
    ) -> Var:
        sides = zip(starts, shape, array.aval.shape)
        config = tuple([(start, length - size - start, 0) for start, length, size in sides])
        return self.add(P.pad, [array, fill], result or self.like(array, shape), padding_config=config)

    def write(self, array: Any, update: Any, starts: Sequence[int], result: Var | None = None) -> Var:
        result = result or self.like(array, array.aval.shape)
        return self.add(P.dynamic_update_slice, [array, update, *self.indices(starts)], result)

    def broadcast(self, array: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Var:
        result = self.like(array, shape)
        return self.add(
            P.broadcast_in_dim, [array], result, shape=shape, broadcast_dimensions=axes, sharding=None
        )
