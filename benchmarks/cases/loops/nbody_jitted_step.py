"""Softened gravitational N-body run.

Carry-only loop that calls an inner @jax.jit step.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 400  # time steps


@jax.jit
def _drift_kick_drift(pos, vel, mass, dt):
    pos = pos + 0.5 * dt * vel
    sep = pos[None, :, :] - pos[:, None, :]
    weight = mass[None, :] * (jnp.sum(sep**2, axis=-1) + 0.5) ** -1.5
    vel = vel + dt * jnp.sum(weight[:, :, None] * sep, axis=1)
    return pos + 0.5 * dt * vel, vel


def program(n: int):
    def fn(pos, vel, mass):
        for _ in range(n):
            pos, vel = _drift_kick_drift(pos, vel, mass, 1.0 / n)
        return pos, vel

    rng = np.random.default_rng(1)
    pos = rng.normal(size=(24, 3)).astype(np.float32)
    vel = rng.normal(0, 0.2, (24, 3)).astype(np.float32)
    mass = rng.uniform(0.02, 0.06, 24).astype(np.float32)
    return fn, (pos, vel, mass)


def by_hand(n: int):
    def fn(pos, vel, mass):
        def step(state, _):
            return _drift_kick_drift(*state, mass, 1.0 / n), None

        return jax.lax.scan(step, (pos, vel), length=n)[0]

    return fn, program(n)[1]
