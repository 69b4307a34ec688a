"""Single-head causal softmax attention over one long sequence."""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 17_000
WIDTH = 16


def attend(positions, queries, keys, values):
    visible = positions[..., None] >= jnp.arange(len(keys))
    scores = jnp.where(visible, queries @ keys.T / WIDTH**0.5, -jnp.inf)
    return jax.nn.softmax(scores, axis=-1) @ values


def inputs(n):
    rng = np.random.default_rng(0)
    return tuple(jnp.asarray(rng.standard_normal((n, WIDTH), np.float32)) for _ in range(3))


def program(n: int):
    def whole(queries, keys, values):
        return attend(jnp.arange(n), queries, keys, values)

    return whole, inputs(n)


def by_hand(n: int):
    def chunked(queries, keys, values):
        rows = jnp.arange(n), queries
        return jax.lax.map(lambda row: attend(*row, keys, values), rows, batch_size=min(n, 200))

    return chunked, inputs(n)
