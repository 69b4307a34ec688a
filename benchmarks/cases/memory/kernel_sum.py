"""Matern kernel sum: a weighted sum over every pair of query and source points."""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 17_000


def kernel_sum(queries, sources, weights):
    squared = (queries**2).sum(-1)[..., None] + (sources**2).sum(-1) - 2.0 * queries @ sources.T
    distance = jnp.sqrt(jnp.maximum(squared, 0.0))
    return ((1.0 + distance) * jnp.exp(-distance)) @ weights


def inputs(n):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(n, 8)), rng.normal(size=(n, 8)), rng.uniform(size=(n, 2))
    return tuple(jnp.asarray(a.astype(np.float32)) for a in arrays)


def program(n: int):
    return kernel_sum, inputs(n)


def by_hand(n: int):
    def chunked(queries, sources, weights):
        return jax.lax.map(lambda q: kernel_sum(q, sources, weights), queries, batch_size=min(n, 200))

    return chunked, inputs(n)
