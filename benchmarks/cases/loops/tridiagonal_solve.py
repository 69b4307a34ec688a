"""Batched tridiagonal solve along the last axis.

A forward loop filling lists, then a reversed loop reading them and x[:, i+1].
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 32  # unknowns per system


def program(n: int):
    def fn(lower, diag, upper, rhs):
        ratio = [upper[:, 0] / diag[:, 0]]
        partial = [rhs[:, 0] / diag[:, 0]]
        for i in range(1, n):
            pivot = diag[:, i] - lower[:, i] * ratio[i - 1]
            ratio.append(upper[:, i] / pivot)
            partial.append((rhs[:, i] - lower[:, i] * partial[i - 1]) / pivot)
        x = jnp.zeros_like(rhs).at[:, -1].set(partial[-1])
        for i in reversed(range(n - 1)):
            x = x.at[:, i].set(partial[i] - ratio[i] * x[:, i + 1])
        return x

    rng = np.random.default_rng(21)
    ranges = [(-1, -0.5), (3, 4), (-1, -0.5), (1, 2)]
    return fn, tuple(rng.uniform(lo, hi, (16, n)).astype(np.float32) for lo, hi in ranges)


def by_hand(n: int):
    def fn(lower, diag, upper, rhs):
        def eliminate(previous, row):
            lo, d, up, r = row
            pivot = d - lo * previous[0]
            current = (up / pivot, (r - lo * previous[1]) / pivot)
            return current, current

        def substitute(following, row):
            x = row[1] - row[0] * following
            return x, x

        zero = jnp.zeros(len(rhs))
        _, rows = jax.lax.scan(eliminate, (zero, zero), (lower.T, diag.T, upper.T, rhs.T))
        return jax.lax.scan(substitute, zero, rows, reverse=True)[1].T

    return fn, program(n)[1]
