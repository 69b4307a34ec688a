"""Random loops whose shapes change, compared with JAX. For a long run, see `docs/contributing.md`."""

import collections
import os
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from interpreter import run_jaxpr
from jax import lax
from rolling import assert_same, rolled_jaxpr

from reroll.loops.ragged import emit, frames, stages

EXAMPLES = int(os.environ.get("REROLL_FUZZ_EXAMPLES", "24"))
SEED = int(os.environ.get("REROLL_FUZZ_SEED", "0"))
N, WIDTH = 9, 3

# The bounds of the slice that iteration `i` takes. Each has an empty one.
BOUNDS = {
    "prefix": lambda i: (0, i),
    "suffix": lambda i: (i + 1, N),
    "whole at first": lambda i: (i, N - (i == N - 1)),
    "scattered": lambda i: (i % 2, i % 2 + 4 * i % N),
}


def scaled(x):
    return jnp.tanh(x) * 0.5


# From a vector of changing length, a matrix with as many rows, and a fixed state, to another such vector.
STEPS = {
    "arithmetic": lambda v, m, s: v * s[0] + jnp.sin(v),
    "where": lambda v, m, s: jnp.where(v > 0, v, s[1]),
    "relu": lambda v, m, s: jax.nn.relu(v) + jax.jit(scaled)(v),
    "iota": lambda v, m, s: v + jnp.arange(len(v)),
    "constant": lambda v, m, s: v * np.linspace(1, 2, len(v), dtype=np.float32),
    "reverse": lambda v, m, s: v[::-1] - v,
    "roll": lambda v, m, s: jnp.roll(v, 2),
    "cumsum": lambda v, m, s: jnp.cumsum(v) + lax.cummax(v, reverse=True),
    "cumprod": lambda v, m, s: lax.cumprod(v),
    "softmax": lambda v, m, s: jax.nn.softmax(v) if len(v) else v,
    "variance": lambda v, m, s: v - v.var() if len(v) else v,
    "rows": lambda v, m, s: m @ s + v,
    "both ways": lambda v, m, s: m @ (v @ m),
    "outer": lambda v, m, s: jnp.tril(jnp.outer(v, scaled(v))) @ v,
    "transposed": lambda v, m, s: (m.T * v).sum(0),
    "reshaped": lambda v, m, s: jnp.stack([v, -v], 1).reshape(len(v), 2, 1).max((1, 2)),
    "difference": lambda v, m, s: jnp.concatenate([v[:1], v[1:] - v[:-1]]),
    "padded": lambda v, m, s: jnp.pad(v, (1, 2), constant_values=s[2])[:-3],
    "first set": lambda v, m, s: v.at[:1].set(s[0]),
    "tail added": lambda v, m, s: v.at[1:].add(v[:-1]),
    "split": lambda v, m, s: jnp.concatenate(jnp.split(v, [len(v) // 2])[::-1]),
    "looked up": lambda v, m, s: s[(v > 0).astype(int) + 1] * v,
    "tail scaled": lambda v, m, s: v.at[1:].multiply(s[0]).at[:-1].subtract(s[1]).at[1:].max(s[2]),
    "scattered": lambda v, m, s: v + s.at[np.arange(len(v)) % 4].max(v).at[np.arange(len(v))].set(v).sum(),
    "sorted": lambda v, m, s: jnp.sort(v),
}
# From that vector and matrix to a number.
TOTALS = {
    "sum": lambda v, m: v.sum(),
    "product": lambda v, m: scaled(v).prod(),
    "extremes": lambda v, m: v.max(initial=-9) + m.min(initial=9),
    "dot": lambda v, m: v @ m[:, 0],
    "position": lambda v, m: jnp.argmax(v) + jnp.argmin(v > 0) if len(v) else 0,
    "flags": lambda v, m: (v > 0).all() * 1.0 + (v > 1).any() + (v > 0).sum(),
    "picked": lambda v, m: v[jnp.argmax(v) + 1] + m[jnp.argmin(v) - 3, 1] if len(v) else 0.0,
    "last": lambda v, m: v[-1] if len(v) else 0.0,
    "counted": lambda v, m: jnp.zeros(2).at[(v > 0).astype(int)].add(v)[1],
}
SINKS = "none", "set", "add", "row", "list", "appended", "stacked", "listed"
TRANSFORMS = "none", "none", "grad", "grad of jit", "vmap", "in a scan"


def program(bounds, steps, total, sink, is_recurrent):
    def fn(x, matrix, state):
        table, pieces, totals, grown, states = jnp.zeros((N, N)), [], [], state, []
        for i in range(N):
            low, high = BOUNDS[bounds](i)
            v, m = x[low:high], matrix[low:high]
            for step in steps:
                v = STEPS[step](v, m, state)
            totals.append(TOTALS[total](v, m))
            if is_recurrent:
                state = scaled(state + totals[-1])
            if sink == "set":
                x = x.at[low:high].set(scaled(v))
            elif sink == "add":
                matrix = matrix.at[low:high, 1].add(scaled(v))
            elif sink == "row":
                table = table.at[i, low:high].set(v)
            elif sink == "list":
                pieces.append(v)
            elif sink == "appended":
                grown = jnp.concatenate([scaled(grown), v[:1]])
            elif sink == "stacked":
                states.append(state)
                state = scaled(jnp.stack(states, 1).sum(1) + totals[-1])
            elif sink == "listed":
                states += state, -state
                state = scaled(jnp.sin(jnp.array(states)).max(0) + totals[-1])
        return x, matrix, state, table, grown, jnp.array(totals, float), jnp.concatenate([*pieces, state])

    return fn


def transformed(fn, transform, args):
    def loss(fn):
        return jax.grad(lambda *args: sum(jnp.sin(one).sum() for one in fn(*args)), (0, 1, 2))

    match transform:
        case "grad":
            return loss(fn), args
        case "grad of jit":
            return loss(jax.jit(fn)), args
        case "vmap":
            return jax.vmap(fn, (0, None, 0)), [
                np.stack([args[0], -args[0]]),
                args[1],
                np.stack([args[2]] * 2),
            ]
        case "in a scan":
            return lambda *args: lax.scan(lambda s, _: (fn(*args[:2], s)[2],) * 2, args[2], length=2), args
    return fn, args


def compare(number):
    """Require JAX's results of one program, and say whether it was padded."""
    draw, normal = random.Random(f"{SEED} {number}"), np.random.default_rng([SEED, number]).normal
    steps = draw.sample(list(STEPS), draw.randint(1, 2))
    choices = (
        draw.choice(list(BOUNDS)),
        steps,
        draw.choice(list(TOTALS)),
        draw.choice(SINKS),
        draw.random() < 0.5,
    )
    transform, poison, buckets = (
        draw.choice(TRANSFORMS),
        draw.choice([np.nan, np.inf]),
        draw.choice([1, 1, 2]),
    )
    print(f"REROLL_FUZZ_SEED={SEED}, program {number}:", *choices, transform, poison, buckets)
    args = [normal(size=shape).astype(np.float32) for shape in (N, (N, WIDTH), WIDTH)]
    if draw.random() < 0.5:  # it lies in the padding of the iterations that do not use it
        args[draw.randrange(2)][draw.choice([0, -1])] = poison
    fn, args = transformed(program(*choices), transform, args)
    padded, choose = [], frames.Frames.choose

    def accept(estimate, form, model):
        padded.append(form)
        return form

    with (
        mock.patch.object(stages, "judge", accept),
        mock.patch.object(frames.Frames, "choose", lambda self, **_: choose(self, buckets)),
        mock.patch.object(emit, "filler", lambda dtype: poison if dtype.kind == "f" else 99),
    ):
        ours = rolled_jaxpr(fn, *args, optimize="compile")
    if not padded:
        return False
    results = run_jaxpr(ours, args)
    try:
        assert_same(results, run_jaxpr(jax.jit(fn).trace(*args).jaxpr, args), tolerance=1e-4)
    except AssertionError:  # unlike the interpreter, XLA drops a NaN that is multiplied by a mask
        assert_same(results, jax.tree.leaves(jax.jit(fn)(*args)), tolerance=1e-4)
    return True


def test_random_ragged_loops_agree_with_jax():
    kinds = collections.Counter()
    for number in range(EXAMPLES):
        kinds[compare(number)] += 1
        if number % 100 == 99:
            jax.clear_caches()  # or a long run would fill the memory
    assert kinds[True] > 0.7 * EXAMPLES
