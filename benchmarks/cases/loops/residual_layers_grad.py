"""value_and_grad of a deep residual network.

A list of per-layer parameter dicts, activation chosen by if i % 2.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 32  # layers


def _block(h, layer, activation):
    centred = h - h.mean(axis=-1, keepdims=True)
    normed = centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + 1e-5)
    return h + 0.1 * activation(normed @ layer["up"] + layer["bias"]) @ layer["down"]


def program(n: int):
    def loss(layers, x, y):
        h = x
        for i, layer in enumerate(layers):
            if i % 2:  # noqa: SIM108
                h = _block(h, layer, jnp.tanh)
            else:
                h = _block(h, layer, jax.nn.gelu)
        return jnp.mean((h - y) ** 2)

    rng = np.random.default_rng(13)
    shapes = {"up": (16, 32), "bias": (32,), "down": (32, 16)}
    layers = [{k: rng.normal(0, 0.2, s).astype(np.float32) for k, s in shapes.items()} for _ in range(n)]
    x, y = rng.normal(size=(2, 8, 16)).astype(np.float32)
    return jax.value_and_grad(loss), (layers, x, y)


def by_hand(n: int):
    def loss(layers, x, y):
        def stack(group):
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *group)

        def pair(h, two):
            return _block(_block(h, two[0], jax.nn.gelu), two[1], jnp.tanh), None

        h, _ = jax.lax.scan(pair, x, (stack(layers[0 : n - 1 : 2]), stack(layers[1::2])))
        if n % 2:
            h = _block(h, layers[-1], jax.nn.gelu)
        return jnp.mean((h - y) ** 2)

    return jax.value_and_grad(loss), program(n)[1]
