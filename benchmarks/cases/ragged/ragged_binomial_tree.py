"""Early-exercise put on a binomial tree.

The value vector shrinks by one entry in every backward iteration.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 100  # tree levels


def _tree(rate, vol, n):
    move = vol / n**0.5
    return move, 0.5 + (rate - 0.5 * vol**2) / (2 * move * n), jnp.exp(-rate / n)


def program(n: int):
    def fn(spot, strike, rate, vol):
        move, up, discount = _tree(rate, vol, n)
        value = jnp.maximum(strike - spot * jnp.exp(move * (2 * jnp.arange(n + 1) - n)), 0)
        for level in reversed(range(n)):
            price = spot * jnp.exp(move * (2 * jnp.arange(level + 1) - level))
            hold = discount * (up * value[1:] + (1 - up) * value[:-1])
            value = jnp.maximum(hold, strike - price)
        return value[0]

    return fn, (np.float32(100), np.float32(105), np.float32(0.04), np.float32(0.25))


def by_hand(n: int):
    def fn(spot, strike, rate, vol):
        move, up, discount = _tree(rate, vol, n)

        def exercise(level):
            return strike - spot * jnp.exp(move * (2 * jnp.arange(n + 1) - level))

        def step(value, level):
            hold = discount * (up * jnp.roll(value, -1) + (1 - up) * value)
            return jnp.maximum(hold, exercise(level)), None

        return jax.lax.scan(step, jnp.maximum(exercise(n), 0), jnp.arange(n), reverse=True)[0][0]

    return fn, program(n)[1]
