"""Add-rotate-xor checksum of a word stream in uint32.

Rotating state variables and shift counts looked up by i % 4.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 150  # rounds


SHIFTS = (5, 11, 19, 26)


def program(n: int):
    def fn(state, words):
        a, b, c = state
        for i in range(n):
            shift = SHIFTS[i % 4]
            mixed = a + words[i] + (i + 1)
            a, b, c = b, c, ((mixed << shift) | (mixed >> (32 - shift))) ^ c
        return jnp.stack([a, b, c])

    rng = np.random.default_rng(26)
    state = rng.integers(0, 2**32, (3, 32), dtype=np.uint32)
    return fn, (state, rng.integers(0, 2**32, (n, 32), dtype=np.uint32))


def by_hand(n: int):
    shifts = np.resize(np.array(SHIFTS, np.uint32), n)

    def fn(state, words):
        def step(abc, inputs):
            (a, b, c), (word, count, shift) = abc, inputs
            mixed = a + word + count
            return (b, c, ((mixed << shift) | (mixed >> (32 - shift))) ^ c), None

        counts = jnp.arange(1, n + 1, dtype=jnp.uint32)
        return jnp.stack(jax.lax.scan(step, tuple(state), (words, counts, shifts))[0])

    return fn, program(n)[1]
