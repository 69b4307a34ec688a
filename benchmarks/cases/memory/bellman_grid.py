"""Backward induction on a 5-D grid: maximise over three choices, feed the value to the previous period."""

import jax
import jax.numpy as jnp

SIZE = 49
PERIODS = 3


def action_value(work, save, invest, wealth, skill, continuation):
    consumption = 1.0 + work * skill + wealth * (1.0 - save) - 0.5 * invest
    return jnp.log(consumption) - 0.3 * work**2 + 0.9 * continuation * (0.5 + 0.3 * save + 0.2 * invest)


def on_grid(choices, wealth, skill, value):
    f = jax.vmap(action_value, (None, None, None, None, 0, 0))
    f = jax.vmap(f, (None, None, None, 0, None, 0))
    f = jax.vmap(f, (None, None, 0, None, None, None))
    f = jax.vmap(f, (None, 0, None, None, None, None))
    f = jax.vmap(f, (0, None, None, None, None, None))
    return f(*choices, wealth, skill, value)


def inputs(n):
    unit = jnp.linspace(0.0, 1.0, n)
    wealth, skill = jnp.linspace(0.1, 2.0, n), jnp.linspace(0.5, 1.5, n)
    return (unit, unit, unit), wealth, skill, jnp.sqrt(wealth[:, None] * skill)


def program(n: int):
    def solve(choices, wealth, skill, value):
        for _ in range(PERIODS):
            value = on_grid(choices, wealth, skill, value).max(axis=(0, 1, 2))
        return value

    return solve, inputs(n)


def by_hand(n: int):
    def solve(choices, wealth, skill, value):
        work, save, invest = choices

        def period(value, _):
            def best_given(w):
                return on_grid((w[None], save, invest), wealth, skill, value).max(axis=(0, 1, 2))

            return jax.lax.map(best_given, work).max(axis=0), None

        return jax.lax.scan(period, value, length=PERIODS)[0]

    return solve, inputs(n)
