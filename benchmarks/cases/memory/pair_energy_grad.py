"""Softened gravitational energy of n particles and its gradient with respect to their positions."""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 9000


def potential(points, positions, masses):
    squared = ((points[..., None, :] - positions) ** 2).sum(-1)
    return -(masses * jax.lax.rsqrt(squared + 0.05)).sum(-1)


def inputs(n):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(n, 3)), rng.uniform(0.5, 1.5, n) / n**0.5
    return tuple(jnp.asarray(a.astype(np.float32)) for a in arrays)


def program(n: int):
    def energy(positions, masses):
        return 0.5 * masses @ potential(positions, positions, masses)

    return jax.value_and_grad(energy), inputs(n)


def by_hand(n: int):
    def energy(positions, masses):
        # Without the checkpoint the backward pass stores the intermediates of every chunk.
        one = jax.checkpoint(lambda point: potential(point, positions, masses))
        return 0.5 * masses @ jax.lax.map(one, positions, batch_size=min(n, 100))

    return jax.value_and_grad(energy), inputs(n)
