"""Loops whose shapes change: that they roll, give JAX's results, and say why if they do not."""

import dataclasses
import itertools
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import run_jaxpr
from rolling import assert_rolls, assert_same, equation_count, normal, primitives, rolled_jaxpr

import reroll
from reroll.ir.bodies import count_equations
from reroll.targets import cpu


def cholesky(matrix):
    lower = jnp.zeros_like(matrix)
    for j in range(len(matrix)):
        column = matrix[j:, j] - lower[j:, :j] @ lower[j, :j]
        lower = lower.at[j:, j].set(column / jnp.sqrt(column[0]))
    return lower


def elimination(matrix):
    for pivot in range(len(matrix) - 1):
        for row in range(pivot + 1, len(matrix)):
            factor = matrix[row, pivot] / matrix[pivot, pivot]
            matrix = matrix.at[row, pivot:].add(-factor * matrix[pivot, pivot:])
    return matrix


def attention(x):
    return jnp.stack([jax.nn.softmax(x[: t + 1] @ x[t] / 99) @ x[: t + 1] for t in range(len(x))])


def tree(matrix):
    value = matrix[0]
    while len(value) > 1:
        value = jnp.maximum(0.4 * value[1:] + 0.6 * value[:-1], jnp.arange(len(value) - 1) / 9)
    return value[0]


def packed(matrix):
    return jnp.concatenate([jnp.sin(matrix[i, : i + 1]) for i in range(len(matrix))])


def unpacked(matrix):
    table, flat = jnp.zeros_like(matrix), matrix.ravel()
    for i in range(len(matrix)):
        table = table.at[i, : i + 1].set(flat[i * (i + 1) // 2 : (i + 1) * (i + 2) // 2])
    return table


def by_entries(matrix):
    lower = jnp.zeros_like(matrix)
    for i in range(len(matrix)):
        for j in range(i + 1):
            rest = matrix[i, j] - lower[i, :j] @ lower[j, :j]
            lower = lower.at[i, j].set(jnp.sqrt(rest) if i == j else rest / lower[j, j])
    return lower


def wavefront(matrix):
    n = len(matrix)
    for total in range(2, n + 1):
        i = np.arange(1, total)
        matrix = matrix.at[i, total - i].set(
            jnp.minimum(matrix[i - 1, total - i], matrix[i, total - i - 1]) + 1
        )
    return matrix


def history(join, rows, order=1, library=jnp):
    states = [rows[0]]
    for row in rows[1:]:
        states.append(library.tanh(row + states[-1] * library.sin(join(states[::order])).mean()))
    return states[-1]


def expected_gradient(rows):
    """Of `history`, by complex steps."""
    steps = 1e-20j * np.eye(rows.size).reshape(-1, *rows.shape)
    slopes = [history(np.array, np.asarray(rows, float) + step, library=np).sum().imag for step in steps]
    return jnp.asarray(np.reshape(slopes, rows.shape) * 1e20, np.float32)


def definite(n):
    root = normal(n, n)
    return root @ root.T / n + jnp.eye(n)


def only_loop(fn, *args, **options):
    (loop,) = reroll.explain(fn, *args, **options).loops
    return loop


LOOPS = cholesky, elimination, attention, tree, packed, unpacked


@pytest.mark.parametrize("fn", LOOPS)
def test_a_ragged_loop_rolls_by_default(fn):
    assert_rolls(fn, definite(10 if fn is elimination else 14), shrinks=1.5)


@pytest.mark.parametrize("fn", LOOPS)
def test_the_program_does_not_grow_with_the_loop(fn):
    sizes = (9, 18) if fn is elimination else (18, 48)
    small, large = (equation_count(fn, np.ones((n, n), np.float32), optimize="compile") for n in sizes)
    assert large <= 1.25 * small


def test_a_gradient_rolls_under_vmap():
    gradient = jax.vmap(jax.grad(lambda matrix: jnp.sin(packed(matrix)).sum()))
    assert_rolls(gradient, normal(2, 18, 18), shrinks=1.5, optimize="compile")


def test_a_nest_whose_rows_start_with_an_empty_slice_is_one_loop():
    assert primitives(assert_rolls(by_entries, definite(8), shrinks=8)).count("scan") == 1
    assert_rolls(jax.grad(lambda matrix: by_entries(matrix).sum()), definite(8), shrinks=3)


@pytest.mark.parametrize("at", [2, -3, 99, -99])
def test_a_traced_index_stays_inside_a_shrinking_array(at):
    def fn(matrix, at):
        return jnp.stack([(2 * matrix[k:, k + 1 :])[at].sum() for k in range(len(matrix) - 1)])

    matrix = np.arange(144, dtype=np.float32).reshape(12, 12)
    rows = [np.clip(at + (12 - k) * (at < 0), 0, 11 - k) for k in range(11)]
    ours = rolled_jaxpr(fn, matrix, at, optimize="compile")
    assert count_equations(ours) < 60
    expected = jnp.array([2 * matrix[k + row, k + 1 :].sum() for k, row in enumerate(rows)])
    assert_same(run_jaxpr(ours, [matrix, np.int32(at)]), [expected])


def test_writes_at_more_and_more_indices_roll():
    assert_rolls(wavefront, normal(11, 11), shrinks=1.5, optimize="compile")


@pytest.mark.parametrize("join", [jnp.array, jnp.stack, jnp.concatenate, jnp.vstack])
def test_a_list_that_is_joined_as_it_grows_rolls_both_ways(join):
    gradient = jax.grad(lambda rows: history(join, list(rows)).sum())
    rows = normal(20, 2)  # more than `jnp.array` joins at once
    ours = rolled_jaxpr(gradient, rows, optimize="compile")
    assert count_equations(ours) < 250
    assert_same(run_jaxpr(ours, [rows]), [expected_gradient(rows)])


def test_a_list_may_grow_at_its_front():
    def fn(rows):
        return history(lambda states: jnp.array(states) * np.arange(len(states))[:, None], rows, order=-1)

    assert_rolls(fn, normal(12, 2), shrinks=1.5, optimize="compile")


@pytest.mark.parametrize(("form", "operation"), [("padded", jnp.flip), ("joined", jnp.abs)])
def test_a_joined_result_keeps_its_weak_type(form, operation):
    def fn(x):
        return jnp.concatenate([operation(jnp.full(size, x) * 2) for size in range(1, 17)])

    assert form in only_loop(fn, 1.5, optimize="compile").reason
    assert_same(reroll.jit(fn, optimize="compile", cache=False)(1.5), jnp.full(136, 3.0))


@pytest.mark.parametrize("total", [lambda x, y: (x * y).sum(), jnp.dot, lambda x, y: x.astype(float) @ y])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_mask_drops_the_nans_that_it_does_in_jax(total, is_constant):
    def fn(x):
        flags = (np.arange(i) != 2 if is_constant else x[:i] > 0 for i in range(1, 13))
        return jnp.stack([total(flag, x[: len(flag)]) for flag in flags])

    x = jnp.ones(12).at[2].set(np.nan)
    assert "padded" in reroll.explain(fn, x, optimize="compile").loops[-1].reason
    assert_same(reroll.jit(fn, optimize="compile", cache=False)(x), jax.jit(fn)(x))


def test_separate_groups_are_joined_and_batched():
    def means(groups):
        return jnp.stack([jnp.tanh(rows @ normal(3)).mean() for rows in groups])

    jaxpr = assert_rolls(means, [normal(size, 3, seed=size) for size in range(5, 17)], shrinks=1.5)
    assert "scan" not in primitives(jaxpr)


def test_a_fill_by_rows_needs_no_loop():
    assert "scan" not in primitives(rolled_jaxpr(unpacked, normal(40, 40)))


def test_a_big_table_is_filled_by_one_gather_from_one_copy():
    def fn(flat):
        table = jnp.zeros((24, 48_000))
        for i in range(24):
            table = table.at[i, -2000 * (i + 1) :].set(flat[1000 * i * (i + 1) : 1000 * (i + 1) * (i + 2)])
        return table

    flat, expected = np.arange(600_000, dtype=np.float32), np.zeros((24, 48_000), np.float32)
    for i, row in enumerate(np.split(flat, [1000 * i * (i + 1) for i in range(1, 24)])):
        expected[i, -len(row) :] = row
    names = primitives(rolled_jaxpr(fn, flat, optimize="compile"))
    assert "scan" not in names and "optimization_barrier" in names and names.count("pad") == 1
    assert_same(reroll.jit(fn, optimize="compile", cache=False)(flat), expected, tolerance=0)
    assert "it would run about" in only_loop(fn, flat).reason  # so few writes are quick as traced


def test_groups_that_cannot_be_joined_get_one_size_if_that_is_no_slower():
    def fn(weights, groups):
        return jnp.stack([jnp.tanh(rows @ weights)[::-1].argmax(0) @ weights[0] for rows in groups])

    groups = [jax.ShapeDtypeStruct((size, 6), np.float32) for size in range(30, 90, 2)]
    assert "padded to one size" in only_loop(fn, normal(6, 8), groups).reason


def test_small_reads_of_a_carry_do_not_store_it():
    def determinant(matrix):
        pivots = []
        while len(matrix) > 1:
            pivots.append(matrix[0, 0] + 1)
            matrix = matrix[1:, 1:] - jnp.outer(matrix[1:, 0], matrix[0, 1:]) / matrix[0, 0]
        return jnp.stack(pivots), matrix

    done = reroll.explain(determinant, definite(32), optimize="compile")
    assert done.loops[0].form == "scan" and done.memory_after.peak < 8 * 32 * 32 * 4


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, bool, jnp.bfloat16, np.complex64])
def test_other_types_keep_their_bits(dtype):
    def fn(x):
        pieces = [x[i:][::-1] for i in range(10)]
        extreme = jnp.sum if dtype is np.complex64 else jnp.max
        return jnp.concatenate(pieces), jnp.stack([extreme(piece) for piece in pieces])

    x = jnp.asarray(np.arange(-12, 0) % 5 - 4).astype(dtype)
    assert "padded" in reroll.explain(fn, x, optimize="compile").loops[0].reason
    assert_same(reroll.jit(fn, optimize="compile", cache=False)(x), jax.jit(fn)(x), tolerance=0)


def test_nans_in_the_padding_do_not_trip_debug_nans():
    def fn(x):
        return jnp.stack([jnp.log(x[:i] - x[i]).sum() for i in range(1, len(x))])

    x = -jnp.arange(20.0)
    assert only_loop(fn, x).form == "batch"
    with jax.debug_nans():
        assert_same(reroll.jit(fn, cache=False)(x), np.cumsum(np.log(np.arange(1, 20, dtype=np.float32))))


def test_a_sum_in_order_keeps_its_order():
    def fn(x):
        total = jnp.bfloat16(0)
        for i in range(1, len(x)):
            total += x[:i].max()
        return total

    assert_rolls(fn, jnp.full(24, 0.3, jnp.bfloat16), tolerance=0, shrinks=2)


# --- What `explain` says ---


def test_the_form_and_the_waste_are_named():
    loop = only_loop(attention, normal(32, 4))
    assert (loop.form, loop.trips) == ("batch", 32)
    assert "padded to one size and masked, on 2.0x the elements" in loop.reason


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("fft", jnp.fft.fft),
        ("sort", jnp.sort),
        ("random_bits", lambda x: x + jax.random.bits(jax.random.key(0), x.shape)),
        ("slice", lambda x: x[::2]),
    ],
)
def test_an_operation_without_a_rule_is_named(name, operation):
    def fn(x):
        return [jnp.cos(operation(jnp.sin(x[:i])))[0] for i in range(2, 20)]

    loop = only_loop(fn, normal(20), optimize="compile")
    assert loop.form == "unrolled" and f"Its `{name}` cannot be padded" in loop.reason


def test_it_is_named_even_if_the_rest_could_be_padded():
    def fn(x):
        for i in range(len(x) - 2):
            x = x.at[i:].multiply(jnp.sort(x[i + 1 :])[0])
        return x

    assert "Its `sort` cannot be padded" in only_loop(fn, normal(20)).reason


def lopsided(x):
    return jnp.stack([jnp.sin(x[:size] + size).sum() for size in (*range(1000, 16000, 1000), len(x))])


def test_a_slow_padding_is_declined_unless_the_user_insists():
    x = jax.ShapeDtypeStruct((100_000,), np.float32)
    with mock.patch("reroll.loops.ragged.stages._BUCKETS", ()):
        loop = only_loop(lopsided, x)
    assert loop.form == "unrolled" and "it would run about" in loop.reason
    assert only_loop(lopsided, x, optimize="compile").form != "unrolled"


def test_a_few_sizes_are_used_where_one_would_waste_too_much():
    def fn(x):
        return jnp.stack([jnp.sin(x[: 100 * i] + i).sum() for i in range(1, 61)])

    loop = only_loop(fn, x := normal(6000))
    assert loop.trips == 60 and "sizes and masked" in loop.reason
    expected = np.float32([np.sin(np.asarray(x, float)[: 100 * i] + i).sum() for i in range(1, 61)])
    assert_same(reroll.jit(fn, cache=False)(x), expected, tolerance=1e-4)


def test_the_long_rows_of_a_ragged_nest_are_one_loop():
    def eliminate(matrix):
        for pivot in range(24):
            for row in range(pivot + 1, 90):
                matrix = matrix.at[row, pivot:].add(-matrix[row, pivot] * matrix[pivot, pivot:])
        return matrix

    lowered = reroll.jit(eliminate, optimize="compile").lower(jnp.eye(90))
    assert lowered.as_text().count("stablehlo.while") == 1


def test_padding_that_holds_too_much_is_declined():
    with mock.patch.object(cpu, "COSTS", dataclasses.replace(cpu.COSTS, spare_bytes=10_000)):
        loops = reroll.explain(jax.grad(lambda matrix: cholesky(matrix).sum()), definite(24)).loops
    assert any("MB more" in loop.reason for loop in loops)


def test_a_padded_program_is_planned_once():
    with mock.patch("reroll.loops.plan_graph") as planned_again:
        assert "scan" in primitives(rolled_jaxpr(cholesky, definite(14)))
    planned_again.assert_not_called()


def test_layers_of_many_widths_are_declined_without_a_trial():
    def update(weights, gradients):
        return [w - jnp.tanh(g) for w, g in zip(weights, gradients)]

    widths = 16, 640, 128, 96, 80, 48, 400, 32, 24, 12
    weights = [jax.ShapeDtypeStruct(shape, np.float32) for shape in itertools.pairwise(widths)]
    with mock.patch("reroll.loops.ragged.stages.emit_padded") as trial:
        rolled_jaxpr(update, weights, weights)
    trial.assert_not_called()


def test_a_program_with_nothing_ragged_does_not_load_the_pass():
    program = """
import sys, jax.numpy as jnp, reroll
reroll.jit(lambda xs: sum(jnp.sin(x) for x in xs), cache=False).lower(jnp.ones(50))
loaded = sorted(name for name in sys.modules if "ragged" in name)
assert loaded == ["reroll.loops.ragged", "reroll.loops.ragged.surroundings"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
