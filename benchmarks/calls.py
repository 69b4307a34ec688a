"""What a call costs beyond its work, beside JAX, Equinox and Flax NNX.

python benchmarks/calls.py [one] [pack] [modules] [pmap]
"""

import argparse
import functools
import os
import statistics
import time

os.environ.update(JAX_NUM_CPU_DEVICES="4", REROLL_CACHE="0")

import equinox as eqx
import jax
import jax.numpy as jnp

import reroll

LEAVES = 1000
ROUNDS = 15
ROUND_SECONDS = 0.02


def compare(name, theirs, ours):
    """Print the median microseconds of two calls. They take turns, so that noise hits both alike."""
    samples = {theirs: [], ours: []}
    for call in samples:
        for _ in range(3):
            jax.block_until_ready(call())
    for _ in range(ROUNDS):
        for call, times in samples.items():
            count, start = 0, time.perf_counter()
            while time.perf_counter() - start < ROUND_SECONDS:
                for _ in range(10):
                    result = call()
                count += 10
            jax.block_until_ready(result)
            times.append((time.perf_counter() - start) / count * 1e6)
    before, after = map(statistics.median, samples.values())
    print(f"{name:52}{before:10.1f}{after:10.1f}{before / after:9.2f}x", flush=True)


def feeding_back(step, state):
    def call():
        nonlocal state
        state = step(state)
        return state

    return call


def many_leaves(shape):
    return {f"layer_{i}": {"w": jnp.ones(shape), "b": jnp.ones(shape)} for i in range(LEAVES // 2)}


def decay(tree):
    return jax.tree.map(lambda leaf: 0.5 * leaf + 1, tree)


def one():
    x = jnp.ones(4)
    calls = (functools.partial(jit(decay), x) for jit in (jax.jit, reroll.jit))
    compare("one array, jax.jit", *calls)


def pack():
    for name, donate in (("", ()), (", donated", 0)):
        plain = feeding_back(jax.jit(decay, donate_argnums=donate), many_leaves(4))
        packed = feeding_back(reroll.jit(decay, donate_argnums=donate), reroll.pack(many_leaves(4)))
        compare(f"{LEAVES} leaves packed{name}, jax.jit", plain, packed)


def apply(model, x):
    return model(x)


def modules():
    class Wrapper(eqx.Module):
        inner: eqx.nn.MLP
        theirs = eqx.filter_jit(lambda self, x: self.inner(x))
        ours = reroll.jit(lambda self, x: self.inner(x))

    x = jnp.ones(4)
    for depth in (2, 50):
        model = eqx.nn.MLP(4, 4, 4, depth, key=jax.random.key(0))
        wrapper, name = Wrapper(model), f"Equinox, {depth} layers"
        for use, fn, args in (("read", apply, (model, x)), ("returned", lambda model: model, (model,))):
            calls = (functools.partial(jit(fn), *args) for jit in (eqx.filter_jit, reroll.jit))
            compare(f"{name}, {use}, eqx.filter_jit", *calls)
        compare(
            f"{name}, as self, eqx.filter_jit", lambda w=wrapper: w.theirs(x), lambda w=wrapper: w.ours(x)
        )


def nnx():
    from flax import nnx  # here, since not every JAX can import it

    x = jnp.ones(4)
    model = nnx.Sequential(*[nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(50)])
    graph, state = nnx.split(model)
    ours = functools.partial(reroll.jit(lambda state, x: nnx.merge(graph, state)(x)), reroll.pack(state), x)
    cached = nnx.cached_partial(nnx.jit(apply), model)
    compare("NNX, 50 layers packed, nnx.cached_partial", lambda: cached(x), ours)


def pmap():
    reroll.install()
    for name, donate in (("", ()), (", donated", 0)):
        step, shape = jax.pmap(decay, donate_argnums=donate), (jax.device_count(), 4)
        plain, packed = many_leaves(shape), reroll.pack(many_leaves(shape))
        compare(f"{LEAVES} leaves packed{name}, pmap", feeding_back(step, plain), feeding_back(step, packed))
    reroll.uninstall()


if __name__ == "__main__":
    groups = {group.__name__: group for group in (one, pack, modules, pmap, nnx)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups), help=", ".join(groups))
    names = parser.parse_args().groups
    if not set(names) <= set(groups):
        parser.error(f"choose among {', '.join(groups)}")
    print(f"{'call, and what it is compared with':52}{'theirs us':>10}{'reroll us':>10}{'speed-up':>10}")
    for name in names:
        groups[name]()
