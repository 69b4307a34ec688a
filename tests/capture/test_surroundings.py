"""Capture at its real thresholds: the option, the source of a function, and those who look at its code."""

import bdb
import gc
import runpy
import sys
import threading
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reroll
from reroll.capture import assembly, loops
from reroll.capture.session import active

X = np.float32([0.3, -0.7])
SOURCE = """
def f(x):
    for i in range(800):
        x = 0.5 * abs(x) + len("é") * i
    return x
"""


def long_loop(x):
    for i in range(800):
        x = 0.5 * abs(x) + i
    return x


@pytest.fixture
def tapes(monkeypatch):
    """One for each loop that is captured."""
    bound, run = [], assembly.run
    monkeypatch.setattr(assembly, "run", lambda tape, *operands: bound.append(tape) or run(tape, *operands))
    return bound


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "program.py").write_bytes(text.encode(encoding))
        return runpy.run_path(str(tmp_path / "program.py"))["f"]

    return load


def check(result):
    np.testing.assert_allclose(result, long_loop(X), rtol=1e-6)


def why_not(fn):
    (loop,) = reroll.explain(fn, X).loops
    assert loop.captured == (not loop.not_captured)
    return loop.not_captured


@pytest.mark.parametrize(("capture", "why"), [(True, ""), (False, "capture is off")])
def test_the_option(capture, why, tapes):
    jitted = reroll.jit(long_loop, capture=capture, optimize="compile")
    check(jitted(X))
    assert (len(tapes), why_not(jitted)) == (capture, why)


def test_explain_names_the_line_and_the_construct(load):
    why = why_not(load(SOURCE.replace("* i", "* i + (print(end='') or 0)")))
    assert "program.py:4, `print(end='')`: this call is not known to be harmless" in why


def test_a_short_loop_just_runs(load, tapes):
    assert "short enough" in why_not(load(SOURCE.replace("800", "200"))) and not tapes


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SOURCE.replace("\n", "\r\n"), "utf-8"),
        (SOURCE, "utf-8-sig"),
        ("# coding: latin-1" + SOURCE, "latin-1"),
    ],
    ids=["crlf", "bom", "latin-1"],
)
def test_encodings(text, encoding, load, tapes):
    check(reroll.jit(load(text, encoding))(X))
    assert len(tapes) == 1


def test_source_that_was_edited_is_not_used(load, tapes):
    running = load(SOURCE)
    load(SOURCE.replace("0.5", "0.7"))
    check(reroll.jit(running, optimize="compile")(X))
    assert "differs from the running code" in why_not(running) and not tapes


@pytest.mark.parametrize(
    "line", ["unused = " + " + ".join(["1.0 * len('')"] * 400), "njit = None"], ids=["deep", "numba"]
)
def test_a_function_that_takes_no_hooks(line, load, tapes):
    f = load(SOURCE.replace("    for", f"    {line}\n    for"))
    assert "uses Numba, or has an expression" in why_not(f) and not tapes


def test_numba_finds_no_hook_in_a_function_that_it_wraps(load):
    seen = []
    methods = {
        "__module__": "numba.core.registry",
        "__call__": lambda self: seen.append(self.py_func.__code__),
    }
    compiled = type("Dispatcher", (), methods)()
    compiled.py_func = load(SOURCE)
    reroll.jit(lambda: compiled()).trace()
    assert seen == [compiled.py_func.__code__]


@pytest.mark.parametrize(("trips", "widest", "tried", "captured"), [(200, 200, 3, 0), (800, 10, 10, 1)])
def test_a_try_ends_soon_if_a_short_loop_has_new_sizes(trips, widest, tried, captured, tapes):
    def windows(xs):
        total = 0.0
        for i in range(1, trips):
            total = 0.5 * total + jnp.sin(xs[max(i - widest, 0) : i]).sum()
        return total

    interpret = loops.LoopRunner._interpret
    with mock.patch.object(loops.LoopRunner, "_interpret", autospec=True, side_effect=interpret) as paths:
        reroll.jit(windows).trace(jnp.ones(trips))
    assert (paths.call_count, len(tapes)) == (tried, captured)


def test_python_skips_iterations_that_only_pass_a_state_on(tapes):
    def fn(x):
        state = x, ((), (None, x))
        for _ in range(1 << 40):  # far more than Python could run
            state = jnp.sin(state[0]), state[1]
        return state[0]

    reroll.jit(fn, cache=False).trace(X)
    assert [tape.trips for tape in tapes] == [1 << 40]


def test_a_closure_over_a_tracer_of_another_trace(tapes):
    def fn(x):
        outer = jax.custom_jvp(lambda z: sum(jnp.sin(z + i) * x for i in range(800)))
        outer.defjvp(lambda primals, tangents: (outer(*primals), tangents[0]))
        return outer(x)

    np.testing.assert_allclose(reroll.jit(fn)(X), sum(np.sin(X + i) * X for i in range(800)), atol=1e-3)
    assert tapes


def test_a_notebook(tapes, tmp_path, monkeypatch):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = shells.InteractiveShell(user_ns={"X": X})
    for scale in ("0.7", "0.5"):
        cell = f"import reroll\n%pwd\n{SOURCE.replace('0.5', scale)}result = reroll.jit(f)(X)"
        shell.run_cell(cell).raise_error()
    check(shell.user_ns["result"])
    assert len(tapes) == 2


def test_threads_share_a_function_and_leave_its_code_as_it_was(tapes):
    code, both, results = long_loop.__code__, threading.Barrier(2, timeout=60), []

    def meeting(x):
        both.wait()
        return long_loop(x)

    threads = [
        threading.Thread(target=lambda: results.append(reroll.jit(lambda x: meeting(x))(X))) for _ in "ab"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for result in results:
        check(result)
    assert len(tapes) == len(results) == 2 and long_loop.__code__ is code


def test_an_error_leaves_the_code_as_it_was():
    code = long_loop.__code__
    with pytest.raises(TypeError):
        reroll.jit(lambda: long_loop(None))()
    assert long_loop.__code__ is code


def test_a_function_made_during_the_trace_works_afterwards(tapes):
    made = []

    def f(x):
        def inner(x):
            """Its own."""
            for i in range(800):
                x = 0.5 * abs(x) + i
            return x

        made.append(inner)
        return inner(x)

    reroll.jit(f).trace(X)
    check(made[0](X))
    assert len(tapes) == 1 and made[0].__doc__ == "Its own."


def test_a_debugger_sees_every_iteration(tapes):
    debugger, previous = bdb.Bdb(), sys.gettrace()
    debugger.reset()
    debugger.dispatch_call = lambda frame, arg: None
    sys.settrace(debugger.trace_dispatch)
    try:
        reroll.jit(lambda x: long_loop(x)).trace(X)
    finally:
        sys.settrace(previous)
    assert not tapes


def test_no_tracer_is_kept(tapes):
    references = []

    def f(x):
        references.append(weakref.ref(start := x + 1))
        return long_loop(start)

    reroll.jit(f)(X)
    gc.collect()
    assert len(tapes) == 1 and references[0]() is None


@pytest.mark.parametrize("is_named", [False, True])
def test_a_function_that_a_plain_object_holds_is_captured_and_traced_once(is_named, tapes, capsys):
    named = long_loop if is_named else None

    class Model:
        @reroll.jit
        def run(self, x):
            print("traced", named is None)
            return self.step(x)

    model = Model()
    model.step = long_loop
    for _ in range(3):
        check(model.run(X))
    assert len(tapes) == capsys.readouterr().out.count("traced") == 1


def test_the_source_cache_is_told_of_all_that_is_interpreted(monkeypatch, tapes):
    def step(x):
        return (lambda: 0.5 * x)()

    def f(x):
        for _ in range(2000):
            x = step(x)
        return x

    names = set()
    monkeypatch.setattr(active, "on_interpreted", lambda code, _: names.add(code.co_name))
    reroll.jit(f).trace(X)
    assert len(tapes) == 1 and names == {"step", "<lambda>"}


def test_a_derivative_from_outside(tapes, eagerly):
    def f(x):
        for i in range(9):
            step = jax.checkpoint(lambda z: jnp.sin(z), policy=jax.checkpoint_policies.dots_saveable)
            x = jnp.interp(step(x) + 0.1 * i, jnp.arange(3.0), jnp.cos(jnp.arange(3.0)))
        return x.sum()

    np.testing.assert_allclose(jax.grad(reroll.jit(f))(X), jax.grad(f)(X), rtol=1e-4)
    assert len(tapes) == 1


@pytest.mark.parametrize(
    ("shape", "read"),
    [((4600,), lambda a, i: a[i : i + 4000]), ((4000, 600), lambda a, i: a[:, i])],
    ids=["windows", "columns"],
)
def test_large_blocks_are_read_in_place(shape, read, tapes):
    def filtered(a):
        total = jnp.zeros(4000)
        for i in range(600):
            total = 0.5 * total + read(a, i) + 1
        return total

    compiled = reroll.jit(filtered).lower(jax.ShapeDtypeStruct(shape, np.float32)).compile()
    assert tapes
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20
