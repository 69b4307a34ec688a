"""Edit-distance table of two integer strings.

Rectangular nest reading three neighbours and writing .at[i, j].set in int32.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 7  # length of each string; SIZE**2 cells


def program(n: int):
    def fn(a, b):
        edge = jnp.arange(n + 1)
        table = jnp.zeros((n + 1, n + 1), jnp.int32).at[0].set(edge).at[:, 0].set(edge)
        for i in range(1, n + 1):
            for j in range(1, n + 1):
                replace = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
                skip = jnp.minimum(table[i - 1, j], table[i, j - 1]) + 1
                table = table.at[i, j].set(jnp.minimum(replace, skip))
        return table

    a, b = np.random.default_rng(18).integers(0, 4, (2, n), dtype=np.int32)
    return fn, (a, b)


def by_hand(n: int):
    def fn(a, b):
        edge = jnp.arange(n + 1)

        def next_row(above, letter):
            best = jnp.minimum(above[:-1] + (letter != b), above[1:] + 1)
            row = jax.lax.cummin(jnp.concatenate([above[:1] + 1, best]) - edge) + edge
            return row, row

        return jnp.concatenate([edge[None], jax.lax.scan(next_row, edge, a)[1]])

    return fn, program(n)[1]
