"""Which of JAX's interpreters may meet a tape. Every other one is given the unrolled program."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from reroll._jax.hooks import private
from reroll._jax.primitives import P
from reroll._jax.sandbox import CAPTURING
from reroll.options import Mark

ad, batching, partial_eval = (private(f"interpreters.{name}") for name in ("ad", "batching", "partial_eval"))
config, core = private("config"), private("core")

# What JAX says that it traces for, where the jaxpr is only ever evaluated, transformed by rules or lowered.
_CUSTOM = frozenset(
    ["custom_jvp fun", "custom_jvp jvp", "custom_vjp fun", "custom_vjp fwd", "custom_vjp bwd"]
)
_CONTROL_FLOW = frozenset(["scan", "fori_loop", "while_body", "while_cond", "cond", "switch"])
_COPING = (
    _CUSTOM | _CONTROL_FLOW | {"jit", "checkpoint / remat", "linearize", "linear_transpose", "lower_fun"}
)
# The functions of JAX and of reroll that hand a `Traced.jaxpr` to the user.
_PASSING_ON = frozenset(["make_jaxpr_f", "__getattr__"])


def may_hold_tape() -> bool:
    """Whether a jit is being traced, and all that lies between it and here copes with a tape."""
    if CAPTURING.is_on:
        with CAPTURING.guard():
            # JAX looks for NaN in the residuals that cross between programs, and a tape's have unused rows.
            seeks_nan = config.debug_nans.value or config.debug_infs.value
            computes = config.eager_constant_folding.value or config.disable_jit.value
            return not (seeks_nan or computes) and _settings_cope() and _leads_to_jit(core.trace_ctx.trace)
    return False


def copes(trace: Any) -> bool:
    """Whether a tape may be bound in `trace`."""
    if CAPTURING.is_on:
        with CAPTURING.guard():
            return type(trace) in _known_traces() and _settings_cope()
    return False


def within(trace: Any) -> contextlib.AbstractContextManager[None]:
    return core.set_current_trace(trace)


def shield(unroll: Callable[[Any, bool], Any]) -> None:
    """Pass every jaxpr that is bound for an unknown reader through `unroll(jaxpr, everywhere)`.

    JAX keeps the jaxpr of a jitted function, so a tape that was traced for one caller can reach any other.
    `unroll` also takes any parameter of an equation. Unless `everywhere`, it touches only marked functions.
    """

    def finish(frame: Any, *args: Any, **kwargs: Any) -> Any:
        traced = to_jaxpr(frame, *args, **kwargs)
        with CAPTURING.guard():
            if frame.debug_info and not (
                _stages_safely(frame.debug_info) and not config.debug_key_reuse.value
            ):
                return unroll(traced[0], True), *traced[1:]
        return traced

    def bind(jax_bind: Callable[..., Any], trace: Any, args: Any, avals: Sequence[Any], params: Any) -> Any:
        if type(trace) not in known:
            params = {name: unroll(value, True) for name, value in params.items()}
        return jax_bind(trace, args, avals, params)

    def shown(traced: Any) -> Any:
        jaxpr, reader = stored(traced), sys._getframe(1)
        is_own = reader.f_globals.get("__name__", "").startswith(("jax._src.", "reroll."))
        if is_own and reader.f_code.co_name not in _PASSING_ON:
            return jaxpr
        return unroll(jaxpr, isinstance(traced.fun_name, Mark))

    # These stay in place when the feature is off, since the tapes that were made before then remain.
    with CAPTURING.guard():
        known, to_jaxpr = _known_traces(), partial_eval.JaxprStackFrame.to_jaxpr
        stored = vars(jax.stages.Traced)["jaxpr"].fget
        partial_eval.JaxprStackFrame.to_jaxpr = finish
        for primitive in (P.jit, P.scan, P.while_, P.cond, P.remat2):
            primitive.bind_with_trace = functools.partial(bind, primitive.bind_with_trace)  # type: ignore[method-assign]
        jax.stages.Traced.jaxpr = property(shown)  # type: ignore[misc]


@functools.cache
def _known_traces() -> frozenset[type]:
    staging = partial_eval.DynamicJaxprTrace, partial_eval.JaxprTrace
    return frozenset([core.EvalTrace, ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace, *staging])


def _settings_cope() -> bool:
    return not config.debug_key_reuse.value and jax.sharding.get_abstract_mesh().empty


def _leads_to_jit(trace: Any) -> bool:
    while True:
        if type(trace) is partial_eval.DynamicJaxprTrace:
            if not _stages_safely(info := trace.frame.debug_info):
                return False
            if info.traced_for == "jit":
                return True
            # JAX hides the traces around a function with a custom derivative.
            if trace.parent_trace in (None, core.eval_trace):
                return info.traced_for in _CUSTOM
        elif type(trace) not in (ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace):
            return False
        trace = trace.parent_trace


def _stages_safely(info: Any) -> bool:
    """`trace_flat` gives reroll's own traces one name for both purpose and place."""
    return info is not None and (info.traced_for in _COPING or info.traced_for == info.func_src_info)
