"""Discounted advantage estimates for a rollout.

Reversed loop reading values[t+1], special last step, list.insert(0) then jnp.stack.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 64  # rollout length


DISCOUNT = 0.98
TRACE = 0.9


def program(n: int):
    def fn(rewards, values, ended, final_value):
        running = 0.0
        advantages = []
        for t in range(n - 1, -1, -1):
            following = final_value if t == n - 1 else values[t + 1]
            carry_on = jnp.where(ended[t], 0.0, DISCOUNT)
            running = rewards[t] + carry_on * (following + TRACE * running) - values[t]
            advantages.insert(0, running)
        return jnp.stack(advantages)

    rng = np.random.default_rng(22)
    rewards = rng.uniform(1, 2, (n, 16)).astype(np.float32)
    values = rng.uniform(0, 0.8, (n + 1, 16)).astype(np.float32)
    return fn, (rewards, values[:-1], rng.random((n, 16)) < 0.05, values[-1])


def by_hand(n: int):
    def fn(rewards, values, ended, final_value):
        carry_on = jnp.where(ended, 0.0, DISCOUNT)
        surprise = rewards + carry_on * jnp.concatenate([values[1:], final_value[None]]) - values

        def step(running, inputs):
            running = inputs[0] + inputs[1] * TRACE * running
            return running, running

        return jax.lax.scan(step, jnp.zeros_like(final_value), (surprise, carry_on), reverse=True)[1]

    return fn, program(n)[1]
