"""A trace to try operations in. Nothing of it reaches the program unless its equations are bound again."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from reroll._jax import canonical, core, partial_eval, source_info_util
from reroll._jax.hooks import Feature

CAPTURING = Feature("every iteration of a loop is traced")

JitFunction: type = type(jax.numpy.sin)


class Sandbox:
    def __init__(self) -> None:
        info = core.DebugInfo("capture", "capture", None, None)
        self._trace = partial_eval.DynamicJaxprTrace(info, parent_trace=core.trace_ctx.trace)
        self._outer, trace = [], core.trace_ctx.trace
        while trace is not None:
            self._outer.append(trace)
            trace = getattr(trace, "parent_trace", None)
        self._checked = 0  # equations
        self._alive: list[Any] = []  # JAX forgets a constant along with its tracer

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with source_info_util.reset_name_stack(), core.set_current_trace(self._trace):
            yield

    @property
    def is_innermost(self) -> bool:
        return core.trace_ctx.trace is self._trace

    @property
    def is_high(self) -> bool:
        """Whether some equation is one that JAX writes out only when it lowers, as `searchsorted` is."""
        return self._trace.frame.is_high

    def stayed_pure(self) -> bool:
        """Whether the new equations have no effect."""
        frame = self._trace.frame
        unseen, self._checked = frame.tracing_eqns[self._checked :], len(frame.tracing_eqns)
        return not any(eqn.effects for eqn in unseen)

    def owns(self, value: Any) -> bool:
        return isinstance(value, jax.core.Tracer) and value._trace is self._trace

    def is_outer(self, tracer: Any) -> bool:
        """Whether it belongs to a trace that was under way before this one."""
        return any(tracer._trace is trace for trace in self._outer)

    def may_be_dead(self, value: Any) -> bool:
        """Whether an earlier trace may have left it. Python can move or drop that, but no tape can."""
        return isinstance(value, jax.core.Tracer) and not self.owns(value) and not self.is_outer(value)

    def new_input(self, aval: Any) -> Any:
        return self._trace.new_arg(aval, source_info_util.new_source_info())

    def atom(self, array: Any) -> Any:
        """The variable or literal that stands for `array` in the equations."""
        self._alive.append(self._trace.to_jaxpr_tracer(canonical(array), source_info_util.new_source_info()))
        return self._alive[-1].val

    def take_equations(self) -> list[JaxprEqn]:
        """Those since the last call."""
        frame = self._trace.frame
        eqns = frame.get_eqns()
        self._alive += frame.tracing_eqns
        frame.tracing_eqns, self._checked = [], 0
        return eqns

    @property
    def constants(self) -> dict[Any, Any]:
        """The arrays from outside that the equations use, by variable."""
        return self._trace.frame.constvar_to_val


def type_of_result(compute: Callable[[], Any]) -> Any:
    """Without leaving an equation behind."""
    with Sandbox().entered():
        return jax.typeof(compute())


def input_types() -> tuple[Any, ...]:
    """Those of the function that JAX is tracing, if that has just begun."""
    return tuple(var.aval for var in getattr(getattr(core.trace_ctx.trace, "frame", None), "invars", ()))


@functools.cache
def _scope_decorator() -> tuple[Any, CodeType]:
    """The type of a named scope, and the code of a function that one has decorated."""
    scope = jax.named_scope("any")
    return type(scope), scope(lambda: None).__code__


def named_scope_around(function: Any) -> tuple[str, Any] | None:
    """If `jax.named_scope` has decorated it: the name, and the function within."""
    kind, code = _scope_decorator()
    if type(function) is not FunctionType or function.__code__ is not code:
        return None
    closure = inspect.getclosurevars(function).nonlocals
    return (closure["self"].name, closure["func"]) if type(closure["self"]) is kind else None


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
