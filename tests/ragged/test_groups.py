"""Independent groups of many lengths, as one array with segment reductions."""

import itertools
import os
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import run_jaxpr
from rolling import assert_same, equation_count, normal, primitives, rolled_jaxpr

import reroll
from reroll.loops.ragged import stages

EXAMPLES = int(os.environ.get("REROLL_FUZZ_EXAMPLES", "10"))
SEED = int(os.environ.get("REROLL_FUZZ_SEED", "0"))
SIZES, WIDTH = (5, 2, 9, 4, 9, 7, 3, 11), 3

# From the rows of a group, a matrix that all groups share and a vector of this one's, to as many rows.
STEPS = {
    "arithmetic": lambda x, w, own: jnp.tanh(x) * w[0] + w[1, 1],
    "own": lambda x, w, own: x * own + own[0],
    "where": lambda x, w, own: jnp.where(x > 0, x, own[1]),
    "masked": lambda x, w, own: x * (x > 0) + x * (x[:, :1] > 0),
    "relu": lambda x, w, own: jax.nn.relu(x),
    "layers": lambda x, w, own: jnp.tanh(jnp.tanh(x @ w) @ w),
    "own weights": lambda x, w, own: x @ (w + own),
    "centred": lambda x, w, own: (x - x.mean(0)) / (1 + x.var()),
    "softmax": lambda x, w, own: jax.nn.softmax(x, 0) + jax.nn.softmax(x, 1),
    "transposed": lambda x, w, own: (w @ x.T + own[:, None]).T,
    "reshaped": lambda x, w, own: jnp.stack([x, -x], 1).reshape(len(x), 6, 1)[:, 2:5, 0],
    "columns": lambda x, w, own: jnp.concatenate([x[:, 1:], x[:, :1]], 1),
    "looked up": lambda x, w, own: w[(x[:, 0] > 0).astype(int)] + own[(x > 0).astype(int)],
    "gram": lambda x, w, own: x @ jnp.tanh(x.T @ x),
    "constant": lambda x, w, own: x * np.linspace(1, 2, len(x), dtype=np.float32)[:, None],
    # These mix the rows of a group.
    "cumsum": lambda x, w, own: jnp.cumsum(x, 0),
    "reversed": lambda x, w, own: x[::-1] * x,
    "counted": lambda x, w, own: x + jnp.arange(len(x))[:, None],
    "rolled": lambda x, w, own: jnp.roll(x, 1, 0),
}
TOTALS = {
    "mean": lambda x: x.mean(0),
    "extremes": lambda x: x.max(0) + x.min(),
    "flags": lambda x: (x > -2).all(0) * 1.0 + (x > 1).any() + (x > 0).sum(),
    "product": lambda x: x[:, 0] @ x,
    "logsumexp": lambda x: jax.nn.logsumexp(x, 0),
    "rows": None,
}


def program(steps, total, is_flat):
    def fn(rows, w, owns):
        starts = np.cumsum([0, *SIZES]).tolist()
        results = []
        groups = (rows[low:high] for low, high in itertools.pairwise(starts)) if is_flat else rows
        for x, own in zip(groups, owns):
            for step in steps:
                x = STEPS[step](x, w, own)
            results.append(TOTALS[total](x) if TOTALS[total] else x)
        return (jnp.stack if TOTALS[total] else jnp.concatenate)(results)

    return fn


def is_joined(number):
    """Require JAX's results of one program, if its groups are joined."""
    draw, rng = random.Random(f"{SEED} {number}"), np.random.default_rng([SEED, number])
    choices = draw.sample(list(STEPS), draw.randint(1, 2)), draw.choice(list(TOTALS)), draw.random() < 0.4
    transform = draw.choice(["none", "none", "grad", "vmap", "in a scan"])
    print(f"REROLL_FUZZ_SEED={SEED}, program {number}:", *choices, transform)
    rows, w, owns = (np.float32(rng.normal(size=(n, WIDTH))) for n in (sum(SIZES), WIDTH, len(SIZES)))
    if draw.random() < 0.5:  # it must stay in its own group
        rows[draw.randrange(len(rows)), 0] = draw.choice([np.nan, np.inf])
    rows, plain = rows if choices[-1] else np.split(rows, np.cumsum(SIZES)[:-1]), program(*choices)
    fn = {
        "none": plain,
        "grad": jax.grad(lambda *args: jnp.sin(plain(*args)).sum(), (1, 2)),
        "vmap": lambda rows, w, owns: jax.vmap(plain, (None, 0, None))(rows, jnp.stack([w, -w]), owns),
        "in a scan": lambda rows, w, owns: jax.lax.scan(lambda w, _: (-w, plain(rows, w, owns)), w, length=2),
    }[transform]
    with (
        mock.patch.object(stages, "judge", lambda _, form, model: form),
        mock.patch.object(stages, "_padded", lambda *_: (None, None)),
        mock.patch.object(stages, "verify_joining", wraps=stages.verify_joining) as verified,
    ):
        ours = rolled_jaxpr(fn, rows, w, owns, optimize="compile")
    if verified.called:
        args = jax.tree.leaves((rows, w, owns))
        results = run_jaxpr(ours, args)
        try:
            assert_same(results, run_jaxpr(jax.jit(fn).trace(rows, w, owns).jaxpr, args), tolerance=1e-4)
        except AssertionError:  # unlike the interpreter, XLA drops a NaN that is multiplied by a mask
            assert_same(results, jax.tree.leaves(jax.jit(fn)(rows, w, owns)), tolerance=1e-4)
    return verified.called


def test_random_groups_agree_with_jax():
    assert sum(map(is_joined, range(EXAMPLES))) > 0.4 * EXAMPLES


def groups_of(count, longest=60, dtype=np.float32):
    sizes = np.random.default_rng(0).integers(2, longest, count)
    return [np.asarray(normal(longest, 3, seed=at))[:size].astype(dtype) for at, size in enumerate(sizes)]


def loss(weights, groups):
    return sum((jnp.tanh(rows @ weights).mean() - 0.5) ** 2 for rows in groups)


def test_a_gradient_over_groups_is_joined_by_default():
    args, gradient = (normal(3, 2), groups_of(12)), jax.value_and_grad(loss)
    assert any("joined end to end" in loop.reason for loop in reroll.explain(gradient, *args).loops)
    expected = run_jaxpr(jax.jit(gradient).trace(*args).jaxpr, jax.tree.leaves(args))
    assert_same(list(reroll.jit(gradient, cache=False)(*args)), expected)


def test_the_program_does_not_grow_with_the_groups():
    small, large = (equation_count(jax.grad(loss), normal(3, 2), groups_of(n)) for n in (30, 60))
    assert large <= 1.25 * small


def test_a_softmax_of_each_segment_has_no_loop():
    starts = np.cumsum([0, *range(3, 15)]).tolist()

    def fn(x):
        return jnp.concatenate([jax.nn.softmax(x[low:high]) for low, high in itertools.pairwise(starts)])

    x = normal(starts[-1])
    (loop,) = reroll.explain(fn, x).loops
    assert (loop.form, loop.trips) == ("batch", 12) and "joined end to end" in loop.reason
    assert "scan" not in primitives(rolled_jaxpr(fn, x))
    powers = np.split(np.exp(np.asarray(x)), starts[1:-1])
    assert_same(reroll.jit(fn, cache=False)(x), np.concatenate([one / one.sum() for one in powers]))


@pytest.mark.parametrize(
    "total", [lambda x, y: (x * y).sum(), lambda x, y: x.astype(float) @ jnp.stack([y, y], 1)]
)
def test_a_mask_drops_the_nans_that_it_does_in_jax(total):
    def fn(groups):
        return jnp.stack([total(rows > 0, rows) for rows in groups])

    groups = [np.float32([np.nan, *range(size)]) for size in range(1, 9)]
    assert "joined" in reroll.explain(fn, groups, optimize="compile").loops[-1].reason
    assert_same(reroll.jit(fn, optimize="compile", cache=False)(groups), jax.jit(fn)(groups))


def sums(groups):
    return jnp.stack([jax.lax.reduce_sum(jnp.sin(rows), (0,)) for rows in groups])


def recurrence(groups):
    state = 0.0
    for rows in groups:
        state = jnp.sin(rows + state).mean()
    return state


@pytest.mark.parametrize(
    ("fn", "longest", "dtype"),
    [
        (sums, 50_000, np.float32),
        (sums, 600, jnp.bfloat16),
        (recurrence, 60, np.float32),
        (lambda groups: [rows - rows.mean() for rows in groups], 60, np.float32),
    ],
    ids=["long sums", "narrow floats", "dependent", "needed apart"],
)
def test_what_would_round_worse_or_cannot_be_one_array_is_not_joined(fn, longest, dtype):
    groups = [jax.ShapeDtypeStruct((longest - 3 * at,), dtype) for at in range(10)]
    assert not any("joined" in loop.reason for loop in reroll.explain(fn, groups, optimize="compile").loops)
