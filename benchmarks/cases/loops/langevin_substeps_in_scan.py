"""Overdamped Langevin frames in an anharmonic trap.

A Python substep loop with fold_in(key, i) inside a lax.scan body.
"""

import jax
import numpy as np

SIZE = 30  # substeps per saved frame


FRAMES = 10


def _kick(x, key, dt):
    return x - dt * ((x - 3) + 0.3 * (x - 3) ** 3) + 0.5 * dt**0.5 * jax.random.normal(key, x.shape)


def program(n: int):
    def fn(x0, seed):
        def frame(x, key):
            for i in range(n):
                x = _kick(x, jax.random.fold_in(key, i), 0.2 / n)
            return x, x

        return jax.lax.scan(frame, x0, jax.random.split(jax.random.key(seed), FRAMES))[1]

    x0 = np.random.default_rng(25).uniform(2, 4, (32, 3)).astype(np.float32)
    return fn, (x0, np.uint32(7))


def by_hand(n: int):
    def fn(x0, seed):
        def frame(x, key):
            x = jax.lax.fori_loop(0, n, lambda i, x: _kick(x, jax.random.fold_in(key, i), 0.2 / n), x)
            return x, x

        return jax.lax.scan(frame, x0, jax.random.split(jax.random.key(seed), FRAMES))[1]

    return fn, program(n)[1]
