"""RK4 trajectory of a damped, driven pendulum.

Python time t = i*dt, list append then jnp.stack.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 20  # time steps


def _rk4(y, t, dt, damping, drive):
    def rhs(y, t):
        torque = drive * jnp.cos(0.7 * t) - damping * y[1] - jnp.sin(y[0])
        return jnp.array([y[1], torque])

    k1 = rhs(y, t)
    k2 = rhs(y + 0.5 * dt * k1, t + 0.5 * dt)
    k3 = rhs(y + 0.5 * dt * k2, t + 0.5 * dt)
    k4 = rhs(y + dt * k3, t + dt)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def program(n: int):
    dt = 2.0 / n

    def fn(y, damping, drive):
        path = [y]
        for i in range(n):
            y = _rk4(y, i * dt, dt, damping, drive)
            path.append(y)
        return jnp.stack(path)

    rng = np.random.default_rng(0)
    y0 = rng.uniform(0.2, 0.6, 2).astype(np.float32)
    return fn, (y0, np.float32(0.4), np.float32(0.3))


def by_hand(n: int):
    dt = 2.0 / n

    def fn(y0, damping, drive):
        def step(y, t):
            y = _rk4(y, t, dt, damping, drive)
            return y, y

        _, path = jax.lax.scan(step, y0, jnp.arange(n) * dt)
        return jnp.concatenate([y0[None], path])

    return fn, program(n)[1]
