"""Adam steps on a curve fit.

Written with value_and_grad in the body, Python bias corrections beta**t, loss logged when i % 10 == 0.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 40  # optimiser steps


def _loss(p, x, y):
    return jnp.mean((jnp.tanh(x @ p["w"]) * p["scale"] - y) ** 2)


def _adam(p, m, v, g, rate, fix1, fix2):
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, v, g)
    p = jax.tree.map(lambda p, m, v: p - rate * (m / fix1) / (jnp.sqrt(v / fix2) + 1e-4), p, m, v)
    return p, m, v


def program(n: int):
    def fn(p, x, y):
        m = v = jax.tree.map(jnp.zeros_like, p)
        history = []
        for i in range(n):
            value, g = jax.value_and_grad(_loss)(p, x, y)
            p, m, v = _adam(p, m, v, g, 0.02 / (1 + 0.05 * i), 1 - 0.9 ** (i + 1), 1 - 0.99 ** (i + 1))
            if i % 10 == 0:
                history.append(value)
        return p, jnp.array(history)

    rng = np.random.default_rng(14)
    x = rng.normal(size=(64, 6)).astype(np.float32)
    y = (2 * np.tanh(x @ np.linspace(0.2, 0.7, 6)) + rng.normal(0, 0.2, 64)).astype(np.float32)
    return fn, ({"w": np.full(6, 0.1, np.float32), "scale": np.float32(1.0)}, x, y)


def by_hand(n: int):
    i = np.arange(n)
    schedule = (0.02 / (1 + 0.05 * i), 1 - 0.9 ** (i + 1), 1 - 0.99 ** (i + 1))

    def fn(p, x, y):
        def step(state, scalars):
            value, g = jax.value_and_grad(_loss)(state[0], x, y)
            return _adam(*state, g, *scalars), value

        zeros = jax.tree.map(jnp.zeros_like, p)
        (p, _, _), values = jax.lax.scan(step, (p, zeros, zeros), schedule)
        return p, values[::10]

    return fn, program(n)[1]
