"""Random loop programs against `jax.jit`. For a long run, see `docs/contributing.md`."""

import dataclasses
import functools
import os
from unittest import mock

import jax
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from interpreter import interpreted
from loop_programs import Program, arguments, programs
from rolling import assert_same

import reroll
from reroll.loops import costs
from reroll.loops.read import calls, normalise

EXAMPLES = int(os.environ.get("REROLL_FUZZ_EXAMPLES", "12"))
SEED = int(os.environ.get("REROLL_FUZZ_SEED", "0"))

# Programs this small are cheap to test but hardly worth rolling, and never too big to batch.
EAGER = dataclasses.replace(costs.CPU, compile_loop=2e-3, compile_stacking=1e-4, compile_picking=1e-4)
CRAMPED = dataclasses.replace(EAGER, batch_bytes=100, block_bytes=100)

executed = interpreted if os.environ.get("REROLL_FUZZ_INTERPRET") else jax.jit


def compare(program: Program, cramped: bool):
    rolled = functools.partial(reroll.roll, optimize=program.optimize)
    with (
        mock.patch.object(costs, "CPU", CRAMPED if cramped else EAGER),
        mock.patch.object(calls, "_LEAST_STORED", 0),
        mock.patch.object(normalise, "_MOST_STORED_TERMS", 0),
    ):
        ours = executed(program.transformed(rolled))(*arguments())
        if program.is_regular and program.optimize == "compile" and program.trips >= 12:
            loops = reroll.explain(program, *arguments(), optimize="compile").loops
            assert all(loop.form != "unrolled" or loop.equations_after < 2 * program.trips for loop in loops)
    assert_same(ours, executed(program.transformed(lambda fn: fn))(*arguments()), tolerance=2e-4)


@seed(SEED)
@settings(
    max_examples=EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(programs(), st.booleans())
def test_random_programs_agree_with_jax(program, cramped):
    note(f"Replay: REROLL_FUZZ_SEED={SEED} REROLL_FUZZ_EXAMPLES={EXAMPLES} pytest {__file__}")
    compare(program, cramped)


def test_an_iteration_that_needs_no_value_still_chooses_one_that_exists(monkeypatch):
    monkeypatch.setitem(globals(), "executed", interpreted)  # which, unlike XLA, refuses any other choice
    statements = "piece", "matrices", "scatter", "call"
    compare(Program(16, "up", statements, "odd operation", 1, "concatenate", "second order", "compile"), True)
