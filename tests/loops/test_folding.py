"""What XLA simplifies in the unrolled program, and would not see in the rolled one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rolling import assert_rolls, assert_same, normal

import reroll

N = 16
FLAGS = np.array([True, False, True])


def recurrence(term):
    def fn(xs):
        h, before = jnp.zeros(3), jnp.isfinite(xs[5]).astype(xs.dtype)
        for i in range(N):
            h = jnp.tanh(h + term(xs[i] - h, xs[i], before))
        return h

    return fn


def by_rows(xs):
    h, masks = jnp.zeros(3), jnp.isfinite(xs).astype(xs.dtype)
    for i in range(N):
        h = jnp.tanh(h + xs[i] * masks[i])
    return h


def gradient(gate):
    def total(h, xs):
        for i in range(N):
            h = jnp.sqrt(gate(h, jnp.isfinite(xs[i]))) + 1
        return h.sum()

    return lambda xs: jax.grad(total)(jnp.ones(3), xs)


def square(x):
    return x[:, None] + x


times, as_float = jax.jit(lambda x, y: x * y), jax.jit(lambda flags: flags.astype(float))
# Each with whether XLA removes the NaN.
MASKED = {
    "on the right": (recurrence(lambda d, x, _: d * jnp.isfinite(x)), True),
    "on the left": (recurrence(lambda d, x, _: jnp.isfinite(x) * d), True),
    "made before the loop": (recurrence(lambda d, _, mask: d * mask), True),
    "reshaped": (recurrence(lambda d, _, mask: (d[None] * mask)[0]), True),
    "made in a call": (recurrence(lambda d, x, _: d * as_float(jnp.isfinite(x))), True),
    "passed to a call": (recurrence(lambda d, _, mask: times(d, mask)), True),
    "from an iota": (recurrence(lambda d, *_: d * (jnp.arange(3) != 1)), True),
    "in a batch": (recurrence(lambda _, x, mask: x * mask), True),
    "in a gradient": (gradient(lambda h, flags: h * flags), True),
    "in the gradient of a call": (gradient(jax.jit(lambda h, flags: h * flags)), True),
    "transposed twice": (recurrence(lambda d, _, mask: (d[None] * mask[None].T.T)[0]), True),
    "both transposed": (recurrence(lambda d, x, _: (square(d).T * as_float(square(x) < 9).T)[1]), True),
    "transposed": (recurrence(lambda d, x, _: (square(d) * as_float(square(x) < 9).T)[1]), False),
    "broadcast": (recurrence(lambda d, x, _: d * jnp.isfinite(x[1])), False),
    "constant": (recurrence(lambda d, *_: d * FLAGS), False),
    "row by row": (by_rows, False),
    "scaled": (recurrence(lambda d, _, mask: d * (2 * mask)), False),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_removes_the_nans_that_it_removes_unrolled(name):
    (fn, removes), xs = MASKED[name], normal(N, 3).at[5, 1].set(jnp.nan)
    ours, expected = reroll.jit(fn, optimize="compile"), jax.jit(fn)(xs)
    assert "while" in ours.lower(xs).as_text()
    assert np.isfinite(expected).all() == removes
    assert_same(ours(xs), expected)


@pytest.mark.parametrize(
    ("term", "removes"),
    [
        (lambda x, flags: x[None] * flags.ravel(), False),
        (lambda x, flags: jnp.sin(x) * flags.astype(float).ravel(), False),
        (lambda x, flags: x.reshape(3, 2) * (x < 9).astype(float).reshape(3, 2), True),
        (lambda x, flags: x * flags.ravel(), True),
        (lambda x, flags: x.reshape(2, 3) * flags.ravel().astype(float).reshape(2, 3), True),
    ],
)
def test_a_reshape_between_the_conversion_and_the_product_may_keep_the_nan(term, removes):
    def fn(xs, flags):
        h = jnp.zeros(6)
        for i in range(N):
            h = jnp.tanh(h + term(xs[i], flags).ravel())
        return h

    xs = normal(N, 6).at[5, 1].set(jnp.nan)
    args = xs, jnp.isfinite(xs[5]).reshape(2, 3)
    ours, expected = reroll.jit(fn, optimize="compile"), jax.jit(fn)(*args)
    assert "while" in ours.lower(*args).as_text()
    assert np.isfinite(expected).all() == removes
    assert_same(ours(*args), expected)


@pytest.mark.parametrize(
    ("shape", "term"),
    [
        ((12,), lambda x, flags: x.reshape(2, 6)[:1] * flags.astype(float)[None]),
        ((), lambda x, flags: x * jnp.ones((1, 6)) * flags.astype(float)[None]),
    ],
    ids=["cut", "broadcast"],
)
def test_a_reshape_that_xla_removes_does_not_keep_the_nan(shape, term):
    def fn(xs, masks):
        h = jnp.zeros(6)
        for x, flags in zip(xs, masks):
            h = jnp.tanh(h + term(x, flags).ravel())
        return h

    args = [np.full(shape, np.nan, np.float32)] * 20, [np.zeros(6, bool)] * 20
    ours = reroll.jit(fn, optimize="compile")
    assert "while" in ours.lower(*args).as_text()
    assert not jax.jit(fn)(*args).any()
    assert not ours(*args).any()


def test_a_mask_may_come_from_a_caller_that_did_not_ask_for_reroll():
    def inner(x, mask):
        for i in range(40):
            x = jnp.sin(x * mask) + i
        return x

    x = jnp.array([1, jnp.nan, 2])
    ours = jax.jit(lambda x: reroll.roll(inner)(x, as_float(jnp.isfinite(x))))
    assert "while" in ours.lower(x).as_text()
    assert_same(ours(x), inner(jnp.nan_to_num(x), jnp.isfinite(x)))


def stepped(step, start=lambda x: x):
    def fn(x):
        x = start(x)
        for i in range(32):
            x = step(x, i)
        return x

    return fn


def spread(x):
    return jnp.full(x.shape, x[0])


WIDE = jax.ShapeDtypeStruct((1 << 17,), jnp.float32)
FOLDED = {
    "where": stepped(lambda x, i: jnp.where(i == 5, jnp.sort(x), x + 1)),
    "select": stepped(lambda x, i: lax.select(i != 5, x + 1, jnp.sort(x))),
    "decided in a call": stepped(jax.jit(lambda x, i: jnp.where(i % 16 == 5, jnp.sort(x), x + 1))),
    "a broadcast": stepped(lambda x, i: jnp.sin(x) + i, spread),
    "a broadcast, through calls": stepped(lambda x, i: jax.nn.silu(jnp.clip(x, -i, i)) + 1, spread),
    "a broadcast row": stepped(lambda x, i: jnp.sin(x) + i, lambda x: jnp.broadcast_to(x[:8], (1 << 14, 8))),
}


@pytest.mark.parametrize("name", FOLDED)
def test_a_loop_whose_work_folds_away_is_left_unrolled(name):
    (loop,) = reroll.explain(FOLDED[name], WIDE).loops
    assert loop.form == "unrolled"
    assert "XLA skips" in loop.reason


NOT_FOLDED = {
    "cheap sides": stepped(lambda x, i: jnp.sin(jnp.where(i < 3, x + 1, x * 2))),
    "a side that is mostly taken": stepped(lambda x, i: jnp.where(i != 5, jnp.sin(x), x) + 1),
    "a predicate that is not known": stepped(lambda x, i: jnp.where(x[0] > i, jnp.sin(x), x + 1)),
    "a broadcast that meets an array": lambda x: stepped(lambda h, i: jnp.sin(h + x) + i, spread)(x),
}


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_a_loop_that_does_its_work_either_way_still_rolls(name):
    assert_rolls(NOT_FOLDED[name], normal(1 << 10), shrinks=2)


def test_a_helper_that_gets_a_mask_from_one_caller_keeps_the_nan_of_another():
    product = jax.jit(lambda x, weight: x * weight)

    def fn(x, flags, weights):
        masked = weighted = x
        for _ in range(40):
            masked = jnp.sin(product(masked, flags.astype(x.dtype)))
            weighted = jnp.sin(product(weighted, weights))
        return masked, weighted

    args = jnp.array([1.0, jnp.nan]), jnp.array([True, False]), jnp.array([1.0, 0.0])
    lowered = reroll.jit(fn, optimize="compile").lower(*args)
    masked, weighted = results = lowered.compile()(*args)
    assert lowered.as_text().count("sine") < 10
    assert masked[1] == 0 and np.isnan(weighted[1])
    np.testing.assert_allclose(results, jax.jit(fn)(*args), rtol=1e-5)
