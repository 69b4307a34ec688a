"""Potential energy and gradient of a NumPyro stochastic-volatility model, two sample sites a step."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy

SIZE = 64
SAME_RESULTS = False


def _transition():
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    persistence = numpyro.sample("persistence", dist.Beta(5.0, 2.0))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    dof = numpyro.sample("dof", dist.Gamma(4.0, 0.5))

    def step(h, y, suffix=""):
        h = numpyro.sample(f"h{suffix}", dist.Normal(mean + persistence * (h - mean), noise))
        numpyro.sample(f"y{suffix}", dist.StudentT(dof, 0.0, jnp.exp(h / 2)), obs=y)
        return h, None

    return step, mean


def _looped_model(returns):
    step, h = _transition()
    for t in range(len(returns)):
        h, _ = step(h, returns[t], f"_{t}")


def _scanned_model(returns):
    step, h = _transition()
    scan(step, h, returns)


def _data(n):
    returns, latent = np.random.default_rng(0).normal(size=(2, n)).astype(np.float32)
    start = {"mean": 0.1, "persistence": 1.0, "noise": -0.5, "dof": 2.0}
    return {k: jnp.float32(v) for k, v in start.items()}, 0.3 * latent, jnp.asarray(returns)


def _energy(model):
    return jax.value_and_grad(lambda params, returns: potential_energy(model, (returns,), {}, params))


def program(n: int):
    params, latent, returns = _data(n)
    params |= {f"h_{t}": jnp.asarray(latent[t]) for t in range(n)}
    return _energy(_looped_model), (params, returns)


def by_hand(n: int):
    params, latent, returns = _data(n)
    return _energy(_scanned_model), (params | {"h": jnp.asarray(latent)}, returns)
