"""Lint rules for timings that measure something other than the computation."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from reroll.doctor.lint.flow import Flow, Problem, title
from reroll.doctor.lint.names import Function
from reroll.doctor.lint.stopwatches import stopwatches

_DISPATCHING = ("jax.numpy.", "jax.lax.", "jax.nn.", "jax.scipy.")
_NEVER_WAITING = {"range", "len", "zip", "enumerate", "append", "reshape", "sum", "mean", "astype", "split"}


@dataclass(frozen=True)
class _Timed:
    """The calls, tests and formatted results between two clock readings, in the order that they end."""

    steps: list[ast.expr]
    for_compiling: bool = False  # whether compiling is meant to be timed, or does not spoil the result
    for_dispatch: bool = False


def faulty_timings(flow: Flow) -> Iterator[Problem]:
    steps = [*flow.calls, *(node.test for node in flow.parents if isinstance(node, ast.If | ast.While))]
    steps += [node.value for node in flow.all(ast.FormattedValue) if _holds_jit_result(flow, node.value)]
    steps.sort(key=_end)
    timings = [*_between_clocks(flow, steps), *_under_timeit(flow, steps)]
    timed_steps = {step for timed in timings for step in timed.steps}
    for timed in timings:
        if not timed.for_dispatch and (call := _last_unawaited(flow, timed.steps)):
            cause = "The clock is read as soon as this call is queued, before it has run."
            yield Problem("timing-without-block", call, cause)
        for step in () if timed.for_compiling else timed.steps:
            if isinstance(step, ast.Call) and _is_only_timed_cold(flow, step, timed, timed_steps):
                cause = f"This is the first call of {title(step.func)}, so the timing includes compiling it."
                yield Problem("timing-includes-compile", step, cause)


def _end(node: ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _between_clocks(flow: Flow, steps: list[ast.expr]) -> Iterator[_Timed]:
    for watch in stopwatches(flow):
        scope = flow.scope(watch.stop)
        starts = [
            start for start in watch.starts if flow.scope(start) is scope and _end(start) < _end(watch.stop)
        ]
        if not starts or flow.is_traced(watch.stop):
            continue
        start = max(starts, key=_end)
        if flow.loops(watch.stop) != flow.loops(start):  # a running total, shown as progress
            continue
        inside = [step for step in steps if _end(start) < _end(step) < _end(watch.stop)]
        repeated = bool(flow.loops(start)) and not watch.averaged
        own = [step for step in inside if flow.scope(step) is scope]
        yield _Timed(own, watch.is_for_compiling or repeated, watch.is_for_dispatch)


def _under_timeit(flow: Flow, steps: list[ast.expr]) -> Iterator[_Timed]:
    for magic, lines in flow.source.timed:
        inside = [step for step in steps if step.lineno in lines and flow.scope(step) is flow.tree]
        yield _Timed(inside, for_compiling=magic == "timeit")
    for call in flow.calls:
        if (name := flow.callee(call)) in ("timeit.timeit", "timeit.repeat", "timeit.Timer"):
            for function in flow.functions(flow.arguments(call)[:1]):
                inside = [step for step in steps if flow.scope(step) is function]
                yield _Timed(inside, for_compiling=name != "timeit.timeit")


def _holds_jit_result(flow: Flow, node: ast.expr) -> bool:
    variable = node.value if isinstance(node, ast.Subscript) else node
    bindings = flow.bindings(variable) if isinstance(variable, ast.Name) else []
    statements = (flow.statement(binding) for binding in bindings if binding in flow.parents)
    return any(isinstance(item, ast.Assign) and flow.jit_called_by(item.value) for item in statements)


def _last_unawaited(flow: Flow, steps: list[ast.expr]) -> ast.expr | None:
    """The call to blame, if JAX work is queued and nothing after it could wait for it."""
    eager = None
    for step in reversed(steps):
        if flow.jit_called_by(step):
            return step
        name = flow.callee(step) or getattr(getattr(step, "func", None), "attr", "")
        if name.startswith(_DISPATCHING):
            eager = eager or step
        elif name.rpartition(".")[2] not in _NEVER_WAITING or name.startswith("numpy."):
            return None
    return eager


def _is_only_timed_cold(flow: Flow, call: ast.Call, timed: _Timed, timed_steps: set[ast.expr]) -> bool:
    """Whether `call` is its function's first use, and no later timing shows the steady time."""
    made = flow.value(call.func)
    if made not in flow.jits or isinstance(flow.parents[made], ast.ClassDef):
        return False
    # A function that is called from elsewhere may have warmed it up, and may be called twice.
    scope = flow.scope(call)
    if isinstance(scope, Function) and flow.scope(made) is not scope and len(flow.uses(scope)) > 1:
        return False
    for use in flow.uses(call.func):
        user = flow.parents[use]
        if user is call or user is made:
            continue
        if _end(use) < _end(call) or flow.scope(use) is not scope:
            return False
        if user in timed_steps and user not in timed.steps:
            return False
    return True
