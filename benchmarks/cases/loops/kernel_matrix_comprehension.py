"""Gaussian-process covariance between two point sets.

Independent rectangular nest as a list of lists passed to jnp.array.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 14  # points in each set; SIZE**2 entries


def _matern(a, b, scale):
    r = jnp.sqrt(3 * jnp.sum(((a - b) / scale) ** 2))
    return (1 + r) * jnp.exp(-r)


def program(n: int):
    def fn(train, test, scale):
        return jnp.array([[_matern(a, b, scale) for b in test] for a in train])

    rng = np.random.default_rng(20)
    train, test = rng.normal(size=(2, n, 3)).astype(np.float32)
    return fn, (train, test, rng.uniform(1, 2, 3).astype(np.float32))


def by_hand(n: int):
    def fn(train, test, scale):
        return jax.vmap(lambda a: jax.vmap(lambda b: _matern(a, b, scale))(test))(train)

    return fn, program(n)[1]
