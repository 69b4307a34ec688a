"""Column-by-column Cholesky factorisation.

The slices L[j:, :j] change shape in every iteration.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 40  # matrix order


def program(n: int):
    def fn(A):
        L = jnp.zeros_like(A)
        for j in range(n):
            column = A[j:, j] - L[j:, :j] @ L[j, :j]
            L = L.at[j:, j].set(column / jnp.sqrt(column[0]))
        return L

    B = np.random.default_rng(28).normal(size=(n, n))
    return fn, ((B @ B.T / n + np.eye(n)).astype(np.float32),)


def by_hand(n: int):
    def fn(A):
        def step(j, L):
            column = A[:, j] - L @ L[j]
            return L.at[:, j].set(jnp.where(jnp.arange(n) >= j, column / jnp.sqrt(column[j]), 0))

        return jax.lax.fori_loop(0, n, step, jnp.zeros_like(A))

    return fn, program(n)[1]
