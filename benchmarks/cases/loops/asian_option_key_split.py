"""Monte Carlo price of an average-price call.

The random key is split once per step and carried.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 40  # monitoring dates


PATHS = 2000


def program(n: int):
    dt = 1.0 / n

    def fn(key, spot, strike, rate, vol):
        price = jnp.full(PATHS, spot)
        running = 0.0
        for _ in range(n):
            key, draw = jax.random.split(key)
            shock = jax.random.normal(draw, (PATHS,))
            price = price * jnp.exp((rate - 0.5 * vol**2) * dt + vol * dt**0.5 * shock)
            running += price
        return jnp.exp(-rate) * jnp.maximum(running / n - strike, 0.0).mean()

    key = np.random.default_rng(2).integers(0, 2**32, 2, dtype=np.uint32)
    return fn, (key, np.float32(100), np.float32(95), np.float32(0.03), np.float32(0.2))


def by_hand(n: int):
    dt = 1.0 / n

    def fn(key, spot, strike, rate, vol):
        def step(state, _):
            key, price, running = state
            key, draw = jax.random.split(key)
            shock = jax.random.normal(draw, (PATHS,))
            price = price * jnp.exp((rate - 0.5 * vol**2) * dt + vol * dt**0.5 * shock)
            return (key, price, running + price), None

        start = (key, jnp.full(PATHS, spot), jnp.zeros(PATHS))
        (_, _, running), _ = jax.lax.scan(step, start, length=n)
        return jnp.exp(-rate) * jnp.maximum(running / n - strike, 0.0).mean()

    return fn, program(n)[1]
