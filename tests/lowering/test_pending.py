"""A call verifies its rewrite while XLA compiles it, and runs nothing that has not passed."""

import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reroll
from reroll import loops, verify
from reroll.errors import RewriteWarning

X = np.linspace(0.1, 1.0, 4, dtype=np.float32)


def relax(x):
    for _ in range(12):
        x = jnp.tanh(x) + 0.1 * x
    return x


def jitted():
    fn = reroll.jit(lambda x: relax(x), optimize="compile", cache=False)
    fn.clear_cache()  # or it would share an earlier test's executable
    return fn


@pytest.fixture
def verifying_threads(monkeypatch):
    threads, compare = [], verify._Validator.compare

    def spy(*args, **kwargs):
        threads.append(threading.current_thread())
        return compare(*args, **kwargs)

    monkeypatch.setattr(verify._Validator, "compare", spy)
    return threads


@pytest.fixture
def wrong_emitter(monkeypatch):
    emit = loops.emit_plan
    monkeypatch.setattr(loops, "emit_plan", lambda *args: [2 * result for result in emit(*args)])
    monkeypatch.setattr("reroll.ir.failure._WARNED", {})


def test_a_call_verifies_once_and_beside_the_compiler(verifying_threads):
    np.testing.assert_allclose(jitted()(X), relax(X), rtol=1e-5)
    assert len(verifying_threads) == 1
    assert verifying_threads != [threading.current_thread()]


def test_a_program_that_is_lowered_ahead_of_time_is_verified_first(verifying_threads):
    assert jitted().lower(X).as_text().count("tanh") == 1
    assert verifying_threads == [threading.current_thread()]


def test_a_wrong_rewrite_never_runs(wrong_emitter):
    fn = jitted()
    with pytest.warns(RewriteWarning, match="failed the check") as seen:
        results = fn(X), fn(X)
    assert len(seen) == 1
    np.testing.assert_allclose(results, [relax(X)] * 2, rtol=1e-5)


def test_nor_does_it_run_after_an_interrupt(wrong_emitter, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    fn = jitted()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr(verify._Validator, "compare", interrupt)
        fn(X)
    with pytest.warns(RewriteWarning, match="failed the check"):
        np.testing.assert_allclose(fn(X), relax(X), rtol=1e-5)


def test_a_check_keeps_no_program_alive():
    table = np.arange(4, dtype=np.float32)
    fn, alive = reroll.jit(lambda x, table=table: relax(x * table), optimize="compile"), weakref.ref(table)
    jax.block_until_ready(fn(X))
    del fn, table
    gc.collect()
    assert alive() is None
