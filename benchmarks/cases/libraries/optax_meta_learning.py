"""Meta-gradient, with respect to initial weights and learning rate, through n inner Optax Adam steps."""

import itertools

import jax
import jax.numpy as jnp
import optax

SIZE = 6

WIDTHS = (1, 32, 32, 1)
TASKS, SHOTS = 4, 10


def _mse(params, x, y):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return optax.l2_loss(x @ params[-1]["w"] + params[-1]["b"], y).mean()


def program(n: int):
    params = [
        {"w": jax.random.normal(jax.random.key(i), (a, b)) / a**0.5, "b": jnp.zeros(b)}
        for i, (a, b) in enumerate(itertools.pairwise(WIDTHS))
    ]
    x = jax.random.uniform(jax.random.key(10), (TASKS, 2, SHOTS, 1), minval=-2.0, maxval=2.0)
    y = jnp.sin(x + jnp.linspace(0.0, 2.0, TASKS)[:, None, None, None])

    def adapt(meta, x, y):
        params, log_rate = meta
        schedule = optax.cosine_decay_schedule(jnp.exp(log_rate), n)
        # eps_root keeps the derivative of Adam's square root bounded.
        optimizer = optax.adam(schedule, eps_root=1e-3)
        state = optimizer.init(params)
        for _ in range(n):
            updates, state = optimizer.update(jax.grad(_mse)(params, x[0], y[0]), state)
            params = optax.apply_updates(params, updates)
        return _mse(params, x[1], y[1])

    def meta_loss(meta, x, y):
        return jax.vmap(adapt, in_axes=(None, 0, 0))(meta, x, y).mean()

    return jax.value_and_grad(meta_loss), ((params, jnp.log(jnp.float32(5e-3))), x, y)
