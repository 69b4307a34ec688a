"""Message passing on many equal-sized graphs.

Independent iterations over zip of two Python lists, then jnp.concatenate.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 500  # graphs


def _embed(weights, edges, nodes):
    pooled = edges @ nodes / edges.sum(axis=1, keepdims=True)
    return jax.nn.sigmoid(nodes @ weights["own"] + pooled @ weights["neighbour"])


def program(n: int):
    def fn(weights, edge_list, node_list):
        pieces = []
        for edges, nodes in zip(edge_list, node_list):
            pieces.append(_embed(weights, edges, nodes))
        return jnp.concatenate(pieces)

    rng = np.random.default_rng(23)
    weights = {k: rng.normal(0, 0.3, (6, 8)).astype(np.float32) for k in ("own", "neighbour")}
    edge_list = [np.maximum(rng.random((10, 10)) < 0.3, np.eye(10)).astype(np.float32) for _ in range(n)]
    node_list = [rng.normal(size=(10, 6)).astype(np.float32) for _ in range(n)]
    return fn, (weights, edge_list, node_list)


def by_hand(n: int):
    def fn(weights, edge_list, node_list):
        out = jax.vmap(_embed, in_axes=(None, 0, 0))(weights, jnp.stack(edge_list), jnp.stack(node_list))
        return out.reshape(-1, out.shape[-1])

    return fn, program(n)[1]
