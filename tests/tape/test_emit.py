"""The tape pass gives what `unrolled` does, in the form that each kind of loop should take."""

import collections
import os
import random
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun
from tapes import COUNTER, KEY, NUMBER, SMOOTH, VECTOR, random_tape, tape_of, tapes_in

import reroll
from reroll import pipeline
from reroll.errors import RewriteWarning
from reroll.ir.bodies import count_equations, distinct_equations
from reroll.lowering import install_hooks
from reroll.options import Job, Options, Target
from reroll.tape import emit
from reroll.tape.model import unrolled
from reroll.tape.primitive import run

EXAMPLES = int(os.environ.get("REROLL_FUZZ_EXAMPLES", "24"))
SEEDS = range(first := 100_000 * int(os.environ.get("REROLL_FUZZ_SEED", "0")), first + EXAMPLES)
SCALAR = jax.core.ShapedArray((), np.float32)


def array_type(*shape, dtype=np.float32):
    return jax.core.ShapedArray(shape, dtype)


def numbers(*shape):
    return np.random.default_rng(0).uniform(0.1, 1, shape).astype(np.float32)


def emitted(fn, *args, run_pass=emit.emit_tapes, **options):
    """`fn(run, *args)` after the pass."""
    traced = jax.make_jaxpr(lambda *args: fn(run, *args))(*args)
    program, _ = run_pass(traced, Job(Options(**options), Target("cpu")))
    assert tapes_in(traced) and not tapes_in(program)
    assert program.out_avals == traced.out_avals
    return program


def primitives(program):
    return collections.Counter(eqn.primitive.name for eqn in distinct_equations(program))


def in_loops(program):
    bodies = [eqn.params["jaxpr"] for eqn in program.eqns if eqn.primitive.name == "scan"]
    return sum(map(primitives, bodies), collections.Counter())


def assert_same(got, wanted):
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        plain = [jax.random.key_data(own) if jax.typeof(own) == KEY else own for own in pair]
        np.testing.assert_allclose(*plain, rtol=2e-4, atol=2e-4)


def checked(fn, *args, **options):
    program = emitted(fn, *args, **options)
    quickly = {"xla_backend_optimization_level": 0}
    got = jax.jit(jaxpr_as_fun(program), compiler_options=quickly)(*jax.tree.leaves(args))
    assert_same(got, fn(unrolled, *args))
    return program


@pytest.fixture
def never_expanded():
    with mock.patch.object(emit, "judged", return_value=None):
        yield


# --- Random tapes ---


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_tape_gives_what_its_unrolling_does(seed, never_expanded):
    tape, given, sources = random_tape(seed, SMOOTH)
    checked(lambda run, *args: run(tape, *args), given, sources, optimize=["balanced", "compile"][seed % 2])


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_random_tape_is_expanded_to_its_unrolling(seed):
    tape, given, sources = random_tape(seed, SMOOTH, longest=3)
    checked(lambda run, *args: run(tape, *args), given, sources, run_pass=emit.expand_tapes)


def variants_of_one_step(seed):
    """Bodies that differ a little, as a loop's first, last and usual steps do, in any order."""
    rng = random.Random(seed)
    cheap = [lambda a, b: a + b, lambda a, b: a * 0.5, lambda a, b: jnp.sin(a) * b, lambda a, b: b]
    cheap += [lambda a, b: jnp.sin(jnp.sum(a) + b), lambda a, b: jnp.ones(3)]
    lines = [(rng.choice(cheap), rng.randrange(6 + at), rng.randrange(6 + at)) for at in range(6)]
    outputs = [rng.randrange(12) for _ in range(6)]
    outputs[0] = None  # register 0 is a sum

    def variant(number):
        own = list(lines)
        for at in rng.sample(range(6), rng.randint(0, 2) if number else 0):
            own[at] = own[at][0], rng.randrange(6 + at), own[at][2]
        writes = [at for at in range(3) if not number or rng.random() < 0.8]
        pushes = [at for at in range(3) if not number or rng.random() < 0.6]
        pops = [0, 1][: rng.randint(1, 2) if number else 2]
        restarts = number and rng.random() < 0.5

        def step(total, *inputs):
            values = [inputs[0], *inputs, inputs[-1]][:6]
            for operation, left, right in own:
                values.append(operation(values[left], values[right]))
            results = [values[7] if restarts else total + values[7], *(values[at] for at in outputs[1:])]
            return [results[at] for at in (*writes, *(3 + push for push in pushes))]

        return step, range(4), pops, writes, [min(push, 1) for push in pushes]

    steps = list(map(variant, range(4)))
    runs = rng.choice(
        [
            [(1, 1), (2, 1), (0, 6), (3, 1)],
            [(1, 1), *[(0, 3), (2, 1)] * 4, (3, 1)],
            [(3, 1), (2, 2), *(run for count in (4, 3, 2, 1) for run in ((1, 1), (0, count)))],
            [(at, rng.randint(1, 2)) for at in (*rng.sample(range(4), 4), *rng.choices(range(4), k=6))],
        ]
    )
    queues = [[(VECTOR, rng.random() < 0.3) for _ in range(2)] for _ in range(2)]
    kept = rng.sample(range(4), rng.randint(0, 4))
    tape = tape_of(steps, runs, [VECTOR] * 4, range(4), kept, *queues, backwards=rng.random() < 0.3)
    rows = [numbers(queue.rows, 3) + at for at, queue in enumerate(tape.sources)]
    return tape, list(numbers(4, 3)), [list(own) if q.apart else own for q, own in zip(tape.sources, rows)]


@pytest.mark.parametrize("seed", SEEDS)
def test_bodies_that_differ_a_little_give_what_their_unrolling_does(seed, never_expanded):
    tape, given, sources = variants_of_one_step(seed)
    optimize = ["balanced", "compile", "run"][seed % 3]
    checked(lambda run, *args: run(tape, *args), given, sources, optimize=optimize)


# --- Schedules ---

SINE = (lambda x: [jnp.sin(x)], [0], [], [0], [])
COSINE = (lambda x: [jnp.cos(x)], [0], [], [0], [])
TANH = (lambda x: [jnp.tanh(x)], [0], [], [0], [])


def recurrence(runs, steps=(SINE, COSINE, TANH)):
    tape = tape_of(steps[: 1 + max(at for at, _ in runs)], runs, [VECTOR], [0], [0])
    return lambda run, x: run(tape, [x], [])


@pytest.mark.parametrize(
    ("runs", "scans", "whiles"),
    [
        ([(0, 40)], 1, 0),
        ([(1, 1), (0, 40), (2, 1)], 1, 0),
        ([(1, 1), (0, 1)] * 20, 1, 0),
        ([(1, 1), (0, 9)] * 8, 2, 0),
        ([run for count in range(9, 0, -1) for run in ((1, 1), (0, count))], 1, 1),
        ([(at % 3, 1 + at % 2) for at in np.random.default_rng(0).integers(0, 6, 30)], 1, 3),
    ],
)
def test_a_schedule_becomes_loops_with_one_copy_of_each_body(runs, scans, whiles, never_expanded):
    made = primitives(checked(recurrence(runs), numbers(3), optimize="run"))
    assert (made["scan"], made["while"]) == (scans, whiles)
    assert max(made["sin"], made["cos"], made["tanh"]) == 1


def test_five_million_steps_take_no_memory():
    emitted(recurrence([(1, 1), (0, 5000), (2, 1)]), numbers(3))
    tracemalloc.start()
    try:
        program = emitted(recurrence([(1, 1), (0, 5_000_000), (2, 1)]), numbers(3))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert count_equations(program) < 10


def test_a_hundred_thousand_runs_are_a_few_equations():
    assert count_equations(emitted(recurrence([(1, 1), (0, 49)] * 50_000), numbers(3))) < 10


def heavy(x):
    for _ in range(3):
        x = jnp.tanh(jnp.outer(x, x) @ x)
    return x


def test_a_step_that_also_pushes_shares_the_usual_body(never_expanded):
    steps = [(lambda x: [heavy(x)], [0], [], [0], []), (lambda x: [heavy(x)] * 2, [0], [], [0], [0])]
    tape = tape_of(steps, [(1, 1), (0, 4)] * 5, [VECTOR], [0], [0], [], [(VECTOR, False)])
    made = primitives(checked(lambda run, x: run(tape, [x], []), numbers(3)))
    assert (made["scan"], made["tanh"]) == (1, 3)


def test_a_first_step_that_starts_a_sum_needs_no_code_of_its_own(never_expanded):
    steps = [
        (lambda x: [heavy(x)] * 2, [0], [], [0, 1], []),
        (lambda x, total: [y := heavy(x), total + y], [0, 1], [], [0, 1], []),
    ]
    tape = tape_of(steps, [(0, 1), (1, 9)], [VECTOR] * 2, [0], [1])
    made = primitives(checked(lambda run, x: run(tape, [x], []), numbers(3), optimize="run"))
    assert (made["scan"], made["tanh"], made["select_n"]) == (1, 3, 0)


def test_a_sum_of_negative_zeros_keeps_its_sign(never_expanded):
    steps = [(lambda x: [x], [], [0], [0], []), (lambda total, x: [total + x], [0], [0], [0], [])]
    tape = tape_of(steps, [(0, 1), (1, 9)], [SCALAR], [], [0], [(SCALAR, False)])
    program = emitted(lambda run, xs: run(tape, [], [xs]), zeros := -np.zeros(10, np.float32))
    assert np.signbit(jax.jit(jaxpr_as_fun(program))(zeros)[0])


# --- What leaves the loop ---


def test_only_the_recurrence_stays_in_the_loop(never_expanded):
    def step(x, w, row):
        x = jnp.sin(x) * jnp.exp(w) + jnp.cos(row)
        return x, jnp.log(jnp.sum(x**2))

    tape = tape_of(
        [(step, [0, 1], [0], [0], [0])],
        [(0, 20)],
        [VECTOR] * 2,
        [0, 1],
        [0],
        [(VECTOR, False)],
        [(SCALAR, False)],
    )
    inside = in_loops(checked(lambda run, x, w, xs: run(tape, [x, w], [xs]), *numbers(2, 3), numbers(20, 3)))
    assert inside["sin"] and not any(inside[name] for name in ("exp", "cos", "log", "reduce_sum"))


def test_a_nest_that_carries_nothing_needs_no_loop(never_expanded):
    def inner(a, b):
        return [jnp.sin(a * b)]

    steps = [(lambda a, b: [a, *inner(a, b)], [], [0, 1], [0], [0]), (inner, [0], [1], [], [0])]
    tape = tape_of(steps, [(0, 1), (1, 4)] * 6, [SCALAR], [], [0], [(SCALAR, False)] * 2, [(SCALAR, False)])
    made = primitives(checked(lambda run, *sources: run(tape, [], sources), numbers(6), numbers(30)))
    assert not (made["scan"] or made["while"] or made["gather"])


def test_work_that_is_too_big_to_batch_stays_in_the_loop():
    step = lambda x, t: [jnp.sum(jnp.sin(x * t))], [0], [0], [], [0]
    tape = tape_of([step], [(0, 1000)], [array_type(10_000)], [0], [], [(SCALAR, False)], [(SCALAR, False)])
    assert in_loops(emitted(lambda run, x, ts: run(tape, [x], [ts]), numbers(10_000), numbers(1000)))["sin"]


def test_random_numbers_that_differ_under_vmap_are_not_batched(never_expanded):
    key = jax.random.key(0, impl="rbg")
    step = lambda key, i: [jax.random.normal(jax.random.fold_in(key, i), (3,))], [0], [0], [], [0]
    tape = tape_of([step], [(0, 6)], [jax.typeof(key)], [0], [], [(COUNTER, False)], [(VECTOR, False)])
    checked(lambda run, key: run(tape, [key], [np.arange(6, dtype=np.int32)]), key)


@pytest.mark.parametrize(
    ("dtype", "reorder_sums", "scans"), [(np.float32, False, 1), (np.float32, True, 0), (np.int32, False, 0)]
)
def test_a_sum_keeps_its_order_unless_that_cannot_matter(dtype, reorder_sums, scans, never_expanded):
    kind = array_type(dtype=dtype)
    tape = tape_of(
        [(lambda total, x: [total + x * x], [0], [0], [0], [])], [(0, 20)], [kind], [0], [0], [(kind, False)]
    )
    args = dtype(1), np.arange(20, dtype=dtype)
    program = checked(lambda run, total, xs: run(tape, [total], [xs]), *args, reorder_sums=reorder_sums)
    assert primitives(program)["scan"] == scans


def write(array, at, row):
    return [lax.dynamic_update_slice(array, jnp.sin(row)[None], (at, 0), allow_negative_indices=False)]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("starts", "form"),
    [
        ([1, 2, 3, 4], "dynamic_update_slice"),
        ([5, 0, 2, 3], "scatter"),
        ([1, 2, 1, 4], "scan"),
        ([3, 4, 5, 6], "scan"),
    ],
)
def test_writes_that_do_not_overlap_are_one(starts, form, backwards, never_expanded):
    queues = [(COUNTER, False), (VECTOR, False)]
    tape = tape_of(
        [(write, [0], [0, 1], [0], [])], [(0, 4)], [array_type(6, 3)], [0], [0], queues, backwards=backwards
    )
    made = primitives(
        checked(lambda run, x, rows: run(tape, [x], [np.int32(starts), rows]), numbers(6, 3), numbers(4, 3))
    )
    assert made[form] == 1 and made["scan"] == (form == "scan")


@pytest.mark.parametrize("starts", [[3, 1, 3, 39], [4, 3, 2, 1]])
def test_a_transposed_read_adds_only_its_block(starts, never_expanded):
    def step(total, at, ct):
        def read(x):
            return (x, lax.dynamic_index_in_dim(x, at, keepdims=False, allow_negative_indices=False))

        return jax.linear_transpose(read, total)((total, ct))

    queues = [(COUNTER, False), (VECTOR, False)]
    tape = tape_of([(step, [0], [0, 1], [0], [])], [(0, 4)], [array_type(40, 3)], [0], [0], queues)
    program = checked(
        lambda run, x, cts: run(tape, [x], [np.int32(starts), cts]), numbers(40, 3), numbers(4, 3)
    )
    whole = [eqn.primitive.name for eqn in distinct_equations(program) if eqn.outvars[0].aval.size >= 120]
    assert set(whole) <= {"scan", "dynamic_update_slice"}


def test_a_short_loop_in_a_body_is_rolled_by_the_loop_pass():
    def step(x):
        for _ in range(40):
            x = jnp.sin(x) * 0.5 + jnp.cos(x)
        return [x]

    tape = tape_of([(step, [0], [], [0], [])], [(0, 1000)], [VECTOR], [0], [0])
    made = primitives(emitted(lambda run, x: run(tape, [x], []), numbers(3), run_pass=pipeline.rewrite))
    assert made["scan"] == 2 and made["sin"] < 5


# --- Rows that are apart ---


def listing(count):
    step = lambda x: [heavy(x)] * 2, [0], [], [0], [0]
    return tape_of([step], [(0, count)], [VECTOR], [0], [], [], [(VECTOR, True)])


def is_never_cut(program):
    made = primitives(program)
    return made["slice"] + made["unstack"] + made["dynamic_slice"] <= 3 and count_equations(program) < 80


@pytest.mark.parametrize(
    "join",
    [
        jnp.stack,
        jnp.array,
        jnp.concatenate,
        lambda rows: jnp.stack(rows[::-2], axis=1),
        lambda rows: jnp.stack([jnp.ones(3), *rows]),
        lambda rows: jnp.concatenate([jnp.ones((2, 3)), *(row[None] for row in rows[1:])]),
    ],
)
def test_rows_go_into_a_join_as_one_array(join, never_expanded):
    assert is_never_cut(checked(lambda run, x: join(run(listing(36), [x], [])[1][0]), numbers(3)))


@pytest.mark.parametrize("order", [range(20), range(20)[::-1], np.random.default_rng(0).integers(0, 20, 20)])
def test_rows_go_from_tape_to_tape_as_one_array(order, never_expanded):
    step = lambda x, row: [jnp.sin(x + row)], [0], [0], [0], []
    second = tape_of([step], [(0, 20)], [VECTOR], [0], [0], [(VECTOR, True)])

    def fn(run, x):
        _, (rows,) = run(listing(20), [x], [])
        return run(second, [x], [[rows[at] for at in order]])

    assert is_never_cut(checked(fn, numbers(3)))


def test_a_sum_of_rows_becomes_a_loop_over_them():
    program = emitted(
        lambda run, x: sum(run(listing(200), [x], [])[1][0]), numbers(3), run_pass=pipeline.rewrite
    )
    assert is_never_cut(program)


def test_big_weights_are_not_stacked():
    step = lambda x, w: [jnp.tanh(x @ w)], [0], [0], [0], []
    tape = tape_of([step], [(0, 64)], [array_type(512)], [0], [0], [(array_type(512, 512), True)])
    weights = [jax.ShapeDtypeStruct((512, 512), np.float32)] * 64
    program = emitted(lambda run, x, weights: run(tape, [x], [weights]), numbers(512), weights)
    assert primitives(program) == {"dot_general": 64, "tanh": 64}
    assert program.eqns[-1].source_info.traceback == tape.bodies[0].jaxpr.eqns[-1].source_info.traceback


# --- Around the pass ---


def test_a_tape_is_found_at_any_depth(never_expanded):
    tape = tape_of(
        [(lambda x, t: [jnp.sin(x + t)], [0], [0], [0], [])], [(0, 5)], [VECTOR], [0], [0], [(NUMBER, False)]
    )

    def fn(run, x):
        def inner(x):
            return run(tape, [x], [np.arange(5, dtype=np.float32)])[0][0]

        return lax.scan(lambda x, _: (lax.cond(x[0] > 0.5, jax.jit(inner), jnp.cos, x), x), x, length=3)

    assert primitives(checked(fn, numbers(3)))["scan"] == 2


def test_a_program_that_did_not_ask_for_reroll_gets_the_unrolling():
    fn = recurrence([(0, 100)])
    assert jax.jit(lambda x: fn(run, x)).lower(numbers(3)).as_text().count("stablehlo.sine") == 100


@pytest.mark.parametrize(("optimize", "calls", "scans"), [("run", 2, 0), ("run", 1, 1), ("balanced", 2, 1)])
def test_calls_that_may_share_work_are_unrolled_for_run_time(optimize, calls, scans):
    def fn(run, x):
        inner = jax.jit(lambda x: recurrence([(0, 300)])(run, x))
        return [inner(x + call) for call in range(calls)]

    assert primitives(emitted(fn, numbers(3), optimize=optimize))["scan"] == scans


def test_a_tape_that_is_run_eagerly_is_a_loop():
    install_hooks()  # as whatever captured the loop would have
    fn = recurrence([(0, 100_000)])
    assert_same(fn(run, numbers(3)), [lax.fori_loop(0, 100_000, lambda _, x: jnp.sin(x), numbers(3))])


def test_a_failure_leaves_the_unrolled_program():
    failing = mock.patch.object(emit.TapeTracer, "trace", side_effect=ValueError("broken"))
    with failing, pytest.warns(RewriteWarning, match="broken"):
        assert primitives(checked(recurrence([(0, 5)]), numbers(3))) == {"sin": 5}


def test_explain_lists_a_tape_with_its_unrolled_size():
    explanation = reroll.explain(lambda x: recurrence([(0, 50_000)])(run, x), numbers(3))
    (loop,) = explanation.loops
    assert (str(loop.place), loop.trips, loop.form, loop.equations_before) == (
        "loop.py:1",
        50_000,
        "scan",
        50_000,
    )
    assert explanation.equations_before > 50_000 > 10 > explanation.equations_after


def test_batches_stay_within_a_memory_limit():
    step = lambda x, t: [jnp.sum(jnp.sin(x * t))], [0], [0], [], [0]
    tape = tape_of([step], [(0, 2000)], [array_type(100)], [0], [], [(SCALAR, False)], [(SCALAR, False)])
    fn, args = lambda x, ts: run(tape, [x], [ts]), (numbers(100), numbers(2000))
    assert reroll.explain(fn, *args).memory_after.peak > 100_000
    limited = reroll.explain(fn, *args, memory_limit=100_000)
    assert limited.refusal is None and limited.memory_after.peak <= 100_000
