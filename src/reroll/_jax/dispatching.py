"""The hooks through which a call of a jitted function, or of eager control flow, gets a shared executable."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, primitives

from reroll import _jax
from reroll._jax import lowering
from reroll._jax.compiling import is_compiler_watched
from reroll._jax.hooks import Feature, private

config, pjit, mlir = map(private, ["config", "pjit", "interpreters.mlir"])
tree_util, util = map(private, ["tree_util", "util"])

SHARING = Feature("each new closure is compiled anew")
EAGER = Feature("control flow outside jit compiles each new closure anew")
_COUNTING = Feature("no RecompileWarning tells of inputs whose lengths keep changing")


def must_compile(compiler_options: Sequence[tuple[str, Any]] = ()) -> bool:
    """Whether something watches lowering or compiling, so that neither may be skipped."""
    return is_compiler_watched(compiler_options) or bool(config.jax_dump_ir_to.value)


@dataclass
class StandIn:
    """A jaxpr to run in place of another."""

    jaxpr: ClosedJaxpr
    extra: list[Any]  # its leading inputs, which the other lacks
    placed: dict[Any, list[Any]] = field(default_factory=dict)  # the same, where each executable wants them


def before_call(stand_in: Callable[[Any, ClosedJaxpr], StandIn | None], marks: type) -> None:
    """Ask `stand_in(name, jaxpr)` whenever a function whose name is one of `marks` leaves jit's fast path."""

    def hook(jax_call: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
        jaxpr, failure = None, None
        with SHARING.guard():
            if isinstance(params["name"], marks):
                jaxpr = None if must_compile(params["compiler_options_kvs"]) else params["jaxpr"]
        if jaxpr is None:
            return jax_call(*args, **params)
        if (answer := stand_in(params["name"], jaxpr)) is not None:
            try:
                with lowering.for_a_call(params["name"]):
                    run, compiled, hidden = _prepare(answer, args, params)
            except Exception as error:
                failure = error
            else:
                return run(*args), compiled, None, hidden
        with lowering.for_a_call(params["name"]):
            outcome = jax_call(*args, **params)  # if the fault is the caller's, this raises it as JAX does
        with SHARING.guard():
            _, _, _, _ = outcome  # a stand-in must answer in the same form
            if failure is not None:
                raise failure
        return outcome

    SHARING.wrap("pjit", "_pjit_call_impl_python", hook)


def _prepare(answer: StandIn, args: Sequence[Any], params: dict[str, Any]) -> tuple[Any, Any, list[Any]]:
    """What runs `answer`, its executable, and what the fast path must put before every call's arguments."""
    lowered = pjit._resolve_and_lower(
        [pjit.convert_to_metaty(value) for value in (*answer.extra, *args)],
        **_jax.with_leading_inputs(primitives.jit_p, params | {"jaxpr": answer.jaxpr}, len(answer.extra)),
        lowering_platforms=None,
        lowering_parameters=mlir.LoweringParameters(),
        pgle_profiler=None,
    )
    compiled = lowered.compile()
    constants = lowered.const_args  # only now, since a program that falls back has others
    if compiled not in answer.placed:
        shardings = dict(zip(sorted(compiled._kept_var_idx), compiled._in_shardings))
        with jax.transfer_guard("allow"):  # the user wrote constants, and reroll made them arguments
            extra = dict(enumerate(answer.extra, len(constants)))
            if all(i in shardings and isinstance(x, np.ndarray) for i, x in extra.items()):  # the quick way
                answer.placed[compiled] = compiled.shard_const_args([*constants, *answer.extra])
            else:
                placed = [jax.device_put(x, shardings.get(i)) for i, x in extra.items()]
                answer.placed[compiled] = [*compiled.shard_const_args(constants), *placed]
    leading = answer.placed[compiled]
    buffers, _ = tree_util.dispatch_registry.flatten(leading)  # a PRNG key as its raw data
    return functools.partial(compiled.unsafe_call, *leading), compiled, buffers


InputShapes = tuple[tuple[str, tuple[int, ...]], ...]  # by the names that JAX's errors give the inputs


def inputs_of(program: Any) -> InputShapes:
    """Those of a jaxpr, or of one being built. Empty if JAX no longer knows their names."""
    with _COUNTING.guard():
        program = getattr(program, "jaxpr", program)
        shapes = (getattr(var.aval, "shape", ()) for var in program.invars)
        return tuple(zip(program.debug_info.arg_names or (), shapes))
    return ()


def inputs_being_traced() -> InputShapes:
    with _COUNTING.guard():
        return inputs_of(_jax.core.trace_ctx.trace.frame) if _jax.is_staging() else ()
    return ()


def guards_transfers() -> bool:
    return bool(config.transfer_guard_host_to_device.value or config.transfer_guard_device_to_device.value)


def before_eager_control_flow(scope: str, choose: Callable[..., Callable[..., Any]]) -> None:
    """Inside the name scope `scope`, run control flow by what `choose(primitive, args, params)` returns.

    By then JAX has checked, traced and transformed it. A backward pass enters the scope again.
    """

    def hook(primitive: Any, jax_impl: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
        run = None
        with EAGER.guard():
            is_inside = any(entry.name is scope for entry in source_info_util.current_name_stack().stack)
            if is_inside and not (config.disable_jit.value or config.eager_constant_folding.value):
                run = choose(primitive, args, params)
        return jax_impl(*args, **params) if run is None else run(*args)

    with EAGER.guard():
        for primitive in (primitives.cond_p, primitives.scan_p, primitives.while_p):
            primitive.def_impl(EAGER.wrapped(primitive.impl, functools.partial(hook, primitive)))


def jit_as_primitive(fn: Any, name: str) -> Callable[..., Any]:
    """`jax.jit(fn)`, which `jax_debug_nans` blames by `name` and does not run again."""
    fn.__name__, fn.__qualname__, fn._apply_primitive = name, str(name), True
    return _jax.jit(fn)


def on_clear_caches(clear: Callable[[], None], feature: Feature) -> None:
    """Have `jax.clear_caches()` call `clear`, for as long as that lives."""
    with feature.guard():
        vars(clear).update(cache_clear=clear, cache_info=lambda: None, cache_keys=list)
        util.register_cache(clear, "reroll")


def on_clear_cache(forget: Callable[[Any], None]) -> None:
    """Have `f.clear_cache()` call `forget` with the name of the function that was jitted."""

    def hook(jax_clear: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with SHARING.guard():
            forget(getattr(args[0]._fun, "__name__", None))
        return jax_clear(*args, **kwargs)

    SHARING.wrap("pjit", "jit_evict_fn", hook)
