"""Operations that stand for several of JAX's, with the same derivatives as those."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import scan  # taken before `install()` can put ours in its place

_REDUCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lax.add, lax.reduce_sum),
    "add_any": (lax.add, lax.reduce_sum),
    "sub": (lax.sub, lax.reduce_sum),
    "mul": (lax.mul, lax.reduce_prod),
    "max": (lax.max, lax.reduce_max),
    "min": (lax.min, lax.reduce_min),
    "and": (lax.bitwise_and, lax.reduce_and),
    "or": (lax.bitwise_or, lax.reduce_or),
    "xor": (lax.bitwise_xor, lax.reduce_xor),
}


def accumulate(name: str, initial: Any, terms: Any) -> Any:
    if name in ("max", "min") and jnp.issubdtype(terms.dtype, jnp.floating):
        return _extremum(name, initial, terms)
    return _reduced(name, initial, terms)


def _reduced(name: str, initial: Any, terms: Any) -> Any:
    combine, reduce = _REDUCTIONS[name]
    return combine(initial, reduce(terms, (0,)))


_extremum = jax.custom_jvp(_reduced, nondiff_argnums=(0,))


@_extremum.defjvp
def _extremum_jvp(name: str, primals: Any, tangents: Any) -> Any:
    """At a tie a reduction shares the derivative equally, but a chain halves it at every link."""
    combine, _ = _REDUCTIONS[name]

    def chain(initial: Any, terms: Any) -> Any:
        start = combine(initial, terms[0])
        return scan(lambda best, term: (combine(best, term), None), start, terms[1:])[0]

    return jax.jvp(chain, primals, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def power(bits: int, base: Any, exponent: Any) -> Any:
    """`lax.integer_pow`, by the same products in the same order, for an exponent that is not static."""
    result = jnp.where(exponent & 1, base, jnp.ones_like(base))
    for bit in range(1, bits):
        base = base * base
        result = jnp.where(exponent & (1 << bit), result * base, result)
    return result


@power.defjvp
def _power_jvp(bits: int, primals: Any, tangents: Any) -> Any:
    # Squares that are never used may overflow, so they must not be differentiated.
    base, exponent = primals
    result = power(bits, base, exponent)
    slope = exponent.astype(base.dtype) * power(bits, base, jnp.maximum(exponent - 1, 0))
    return result, jnp.where(exponent > 0, tangents[0] * slope, jnp.zeros_like(result))
