"""value_and_grad of a hidden Markov log-likelihood.

Special first iteration, columns picked by integer data.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 64  # observed symbols


def program(n: int):
    def log_likelihood(params, symbols):
        move = jax.nn.softmax(params["move"], axis=1)
        emit = jax.nn.softmax(params["emit"], axis=1)
        total = 0.0
        for t in range(n):
            if t == 0:  # noqa: SIM108
                belief = jax.nn.softmax(params["start"])
            else:
                belief = belief @ move
            belief = belief * emit[:, symbols[t]]
            evidence = belief.sum()
            belief = belief / evidence
            total += jnp.log(evidence)
        return total / n

    rng = np.random.default_rng(4)
    shapes = {"start": (5,), "move": (5, 5), "emit": (5, 8)}
    params = {k: rng.normal(size=s).astype(np.float32) for k, s in shapes.items()}
    symbols = rng.integers(0, 8, n, dtype=np.int32)
    return jax.value_and_grad(log_likelihood), (params, symbols)


def by_hand(n: int):
    def log_likelihood(params, symbols):
        move = jax.nn.softmax(params["move"], axis=1)
        emit = jax.nn.softmax(params["emit"], axis=1)

        def step(prior, likelihood):
            joint = prior * likelihood
            evidence = joint.sum()
            return (joint / evidence) @ move, evidence

        _, evidence = jax.lax.scan(step, jax.nn.softmax(params["start"]), emit.T[symbols])
        return jnp.log(evidence).mean()

    return jax.value_and_grad(log_likelihood), program(n)[1]
