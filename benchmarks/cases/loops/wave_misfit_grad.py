"""Gradient of a 1-D wave-equation misfit.

Two-step recurrence, jax.checkpoint body, .at[].add source, sampled when i % 10 == 0.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 100  # time steps


@jax.checkpoint
def _advance(before, now, speed, pulse):
    curvature = jnp.zeros_like(now).at[1:-1].set(now[2:] - 2 * now[1:-1] + now[:-2])
    after = 1.96 * now - 0.96 * before + speed**2 * curvature
    return after.at[20].add(pulse)


def _pulse(i):
    return 0.1 * np.exp(-(((i - 8) / 4.0) ** 2))


def program(n: int):
    def misfit(speed, recorded):
        before = now = jnp.zeros(64)
        total = 0.0
        for i in range(n):
            before, now = now, _advance(before, now, speed, _pulse(i))
            if i % 10 == 0:
                total += jnp.mean((now - recorded[i // 10]) ** 2)
        return total

    rng = np.random.default_rng(8)
    speed = rng.uniform(0.5, 0.6, 64).astype(np.float32)
    recorded = rng.normal(0, 0.05, ((n + 9) // 10, 64)).astype(np.float32)
    return jax.value_and_grad(misfit), (speed, recorded)


def by_hand(n: int):
    def misfit(speed, recorded):
        def step(state, pulse):
            before, now = state
            after = _advance(before, now, speed, pulse)
            return (now, after), after

        pulses = _pulse(np.arange(n)).astype(np.float32)
        _, fields = jax.lax.scan(step, (jnp.zeros(64), jnp.zeros(64)), pulses)
        return jnp.mean((fields[::10] - recorded) ** 2, axis=1).sum()

    return jax.value_and_grad(misfit), program(n)[1]
