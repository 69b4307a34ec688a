"""Giving a rolled program the derivative of another, where its own would be inexact or too big."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from reroll import _jax
from reroll.graph.bodies import bodies_of
from reroll.loops.ops import Type

_MOST_STORED = 1 << 20  # bytes of equal residuals
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})


def with_safe_derivative(
    rolled: ClosedJaxpr, traced: ClosedJaxpr, cast_bytes: int, with_casts_kept: Callable[[], ClosedJaxpr]
) -> ClosedJaxpr:
    """A program that runs as `rolled`. `cast_bytes` is the size of the casts that it shares, as traced."""
    if _jax.SCAN_HOISTS_INVARIANTS:
        as_traced = cast_bytes > 0  # one derivative would share the casts again, and spoil the next
    else:  # a gradient stores the work of every iteration, even if it is all the same
        stored = _repeated_bytes(rolled, {})
        as_traced = cast_bytes + (stored and stored - _repeated_bytes(traced, {})) > _MOST_STORED
    if not as_traced and not cast_bytes:
        return rolled
    if traced.effects or _jax.uses_refs(traced) or any(isinstance(c, jax.core.Tracer) for c in traced.consts):
        return with_casts_kept() if cast_bytes else rolled  # a custom rule cannot stand for these
    return _differentiated_as(rolled, (lambda: traced) if as_traced else functools.cache(with_casts_kept))


def _repeated_bytes(jaxpr: Any, known: dict[int, int]) -> int:
    """What the scans in `jaxpr` compute again and again, where that is most of what they compute."""
    if id(jaxpr) not in known:
        total = 0
        for eqn in jaxpr.eqns:
            nested = sum(_repeated_bytes(body, known) for body in bodies_of(eqn))
            if eqn.primitive.name == "scan" and isinstance(length := eqn.params["length"], int):
                same, varying = _bytes_made(eqn.params["jaxpr"], [True] * _jax.scan_arity(eqn)[0])
                nested = length * (nested + same * (same > varying))
            total += nested
        known[id(jaxpr)] = total
    return known[id(jaxpr)]


def _bytes_made(body: Any, leading: Sequence[bool]) -> tuple[int, int]:
    """Those that follow from fixed inputs alone, and the others. `leading` tells which inputs are fixed."""
    jaxpr = _jax.as_closed(body).jaxpr
    fixed, same, varying = {*jaxpr.constvars, *itertools.compress(jaxpr.invars, leading)}, 0, 0
    for eqn in jaxpr.eqns:
        given = [not isinstance(atom, Var) or atom in fixed for atom in eqn.invars]
        nbytes = sum(Type.of(var.aval).nbytes for var in eqn.outvars)
        if all(given):
            fixed.update(eqn.outvars)
            same += nbytes * (eqn.primitive.name != "broadcast_in_dim")
        elif eqn.primitive.name in _CALLS and any(given):
            inner_same, inner_varying = _bytes_made(next(bodies_of(eqn)), given)
            same, varying = same + inner_same, varying + inner_varying
        else:
            varying += nbytes
    return same, varying


def _differentiated_as(rolled: ClosedJaxpr, exact: Callable[[], ClosedJaxpr]) -> ClosedJaxpr:
    @jax.custom_jvp
    def with_another_derivative(*args: Any) -> list[Any]:
        return jaxpr_as_fun(rolled)(*args)

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        both, moved = _jax.jvp_jaxpr(exact(), moving, False)
        values = iter(jaxpr_as_fun(both)(*primals, *itertools.compress(tangents, moving)))
        results = list(itertools.islice(values, len(moved)))
        zeros = (SymbolicZero(aval.to_tangent_aval()) for aval in rolled.out_avals)
        return results, [next(values) if moves else zero for moves, zero in zip(moved, zeros)]

    with_another_derivative.defjvp(rule, symbolic_zeros=True)
    return _jax.retrace(with_another_derivative, rolled, enclose_constants=False)
