"""Everything that depends on JAX's private API or on its version."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import api_util, core, dtypes, source_info_util
from jax._src.interpreters import partial_eval
from jax.extend.core import ClosedJaxpr, Jaxpr

if not (0, 10, 2) <= jax.__version_info__[:3] < (0, 13):
    raise ImportError(
        f"reroll supports JAX 0.10.2 to 0.12.x, but JAX {jax.__version__} is installed. "
        'Run `pip install "jax>=0.10.2,<0.13"`.'
    )

# Later versions merged the two classes, so that any jaxpr may carry constants.
JAXPRS_ARE_CLOSED: bool = Jaxpr is ClosedJaxpr

is_outside_jax = source_info_util.is_user_filename


def as_closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def describe_as(flat: Callable[..., Any], fn: Callable[..., Any], arg_names: Sequence[str]) -> None:
    """Have errors from tracing `flat` name `fn` and its arguments instead."""
    info = api_util.debug_info("jit", fn, (), {})._replace(arg_names=tuple(arg_names))
    api_util.save_wrapped_fun_debug_info(flat, info)


def is_staging() -> bool:
    """Whether an operation would go straight into a jaxpr, with no other transformation in between."""
    return type(core.trace_ctx.trace) is partial_eval.DynamicJaxprTrace


def inline(closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    """Apply `closed` to `args`. It must not be inlined twice into one trace, since it lends its variables.

    Binding each equation again costs half as much as tracing did, so where the equations would come
    out the same they are handed over as they are.
    """
    trace: Any = core.trace_ctx.trace
    jaxpr, source = closed.jaxpr, source_info_util.current()
    if not is_staging() or trace.frame.auto_dce or jaxpr.effects or jaxpr.is_high or source.name_stack:
        return core.jaxpr_as_fun(closed)(*args)
    values = (trace.to_jaxpr_tracer(dtypes.canonicalize_value(x), source) for x in (*closed.consts, *args))
    inputs = {id(var): value for var, value in zip((*jaxpr.constvars, *jaxpr.invars), values)}

    def tracer(atom: Any) -> Any:
        known = inputs.get(id(atom))
        return partial_eval.DynamicJaxprTracer(trace, atom.aval, atom, source) if known is None else known

    def adopt(eqn: Any) -> Any:
        if inputs.keys().isdisjoint(map(id, eqn.invars)):
            return eqn
        # The trace keeps a constant only while an equation holds its tracer.
        fields = eqn.outvars, eqn.primitive, eqn.params, eqn.effects, eqn.source_info, eqn.ctx
        return partial_eval.TracingEqn(list(map(tracer, eqn.invars)), *fields)

    trace.frame.tracing_eqns.extend(map(adopt, jaxpr.eqns))
    return list(map(tracer, jaxpr.outvars))
