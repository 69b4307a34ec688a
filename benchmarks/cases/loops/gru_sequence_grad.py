"""value_and_grad of a gated recurrent network loss.

The loop is `for x, y in zip(...)`, and the losses are added with Python's `sum`.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 24  # sequence length


def _cell(p, h, x):
    both = jnp.concatenate([x, h], axis=-1)
    keep = jax.nn.sigmoid(both @ p["keep"])
    reset = jax.nn.sigmoid(both @ p["reset"])
    fresh = jnp.tanh(jnp.concatenate([x, reset * h], axis=-1) @ p["fresh"] + p["bias"])
    return keep * h + (1 - keep) * fresh


def program(n: int):
    def loss(p, xs, ys):
        h = jnp.zeros((4, 16))
        errors = []
        for x, y in zip(xs, ys):
            h = _cell(p, h, x)
            errors.append(jnp.mean((h @ p["read"] - y) ** 2))
        return sum(errors) / len(errors)

    rng = np.random.default_rng(5)
    shapes = {"keep": (22, 16), "reset": (22, 16), "fresh": (22, 16), "bias": (16,), "read": (16, 2)}
    p = {k: rng.normal(0, 0.2, s).astype(np.float32) for k, s in shapes.items()}
    xs = rng.normal(size=(n, 4, 6)).astype(np.float32)
    ys = rng.normal(size=(n, 4, 2)).astype(np.float32)
    return jax.value_and_grad(loss), (p, xs, ys)


def by_hand(n: int):
    def loss(p, xs, ys):
        def step(h, x):
            h = _cell(p, h, x)
            return h, h

        _, hs = jax.lax.scan(step, jnp.zeros((4, 16)), xs)
        return jnp.mean((hs @ p["read"] - ys) ** 2)

    return jax.value_and_grad(loss), program(n)[1]
