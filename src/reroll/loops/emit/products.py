"""Tiny matrix products as multiplications and a sum.

On a CPU each product is a library call of about a microsecond, also for each element of a batch, and one
such call keeps XLA from compiling a small loop as a single kernel.
"""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from reroll.graph.bind import avals_of
from reroll.loops.rules import TINY_PRODUCT, multiplications

# Narrower types are multiplied and added at a higher precision by a product.
_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "complex64", "complex128")))


def is_tiny_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or not 0 < multiplications(eqn) <= TINY_PRODUCT:
        return False
    left, right, result = avals = avals_of(eqn)
    precision = eqn.params["precision"]
    return (
        left.dtype == right.dtype == result.dtype
        and result.dtype in _DTYPES
        and (precision is None or type(precision) is tuple)
        and all(aval.sharding.mesh.empty for aval in avals)
    )


def multiply_and_sum(eqn: JaxprEqn, left: Any, right: Any) -> Any:
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    *_, result = avals_of(eqn)
    # The terms have the summed axes, then those of the result: batch, the left's own, the right's own.
    shape = (*[left.shape[axis] for axis in left_summed], *result.shape)
    shared = len(left_summed) + len(left_batch)

    def spread(array: Any, leading: tuple[int, ...], first_own: int) -> Any:
        own = [axis for axis in range(array.ndim) if axis not in leading]
        ordered = lax.transpose(array, (*leading, *own))
        return lax.broadcast_in_dim(ordered, shape, (*range(shared), *range(first_own, first_own + len(own))))

    terms = lax.mul(
        spread(left, (*left_summed, *left_batch), shared),
        spread(right, (*right_summed, *right_batch), left.ndim),
    )
    return lax.reduce_sum(terms, tuple(range(len(left_summed)))) if left_summed else terms
