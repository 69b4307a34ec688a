"""JAX's private API, and all that depends on its version. No other package touches either.

This file has what the passes need. The others hold the hooks, each of which is optional.
"""

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np

if getattr(jax, "__version_info__", ()) < (0, 10, 2):
    raise ImportError(
        f"reroll needs JAX 0.10.2 or later, but JAX {jax.__version__} is installed. "
        'Upgrade it with: pip install "jax>=0.10.2"'
    )

from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll._jax.hooks import private
from reroll._jax.primitives import P

config, core, dtypes, literals = map(private, ["config", "core", "dtypes", "literals"])
flattree, linear_util, source_info_util = map(private, ["flattree", "linear_util", "source_info_util"])
shard_map, sharding_impls = map(private, ["shard_map", "sharding_impls"])
lax, partial_eval = map(private, ["lax.lax", "interpreters.partial_eval"])

# Whether XLA compiles a kernel once for many dynamic slices of one shape.
CPU_REUSES_SLICE_KERNELS: bool = jax.__version_info__ >= (0, 12)
# Whether an `optimization_barrier` lasts until XLA has fused the program.
CPU_KEEPS_BARRIERS: bool = jax.__version_info__ >= (0, 12, 1)
# Whether XLA must be asked to make one kernel of a loop that touches over a kilobyte, and is known to obey.
CPU_FUSES_LOOPS_IF_ASKED: bool = jax.__version_info__ < (0, 11)

# --- Tracing ---

# JAX's own, even if `install()` has replaced the public names.
jit, pmap, grad, value_and_grad = jax.jit, jax.pmap, jax.grad, jax.value_and_grad


def with_xla_attributes(fn: Callable[..., Any], **attributes: str) -> Callable[..., Any]:
    """`fn` as one call that has these frontend attributes."""
    home = importlib.import_module("jax.experimental.xla_metadata")
    if not hasattr(home, "xla_metadata_call"):
        home = importlib.import_module("jax.experimental.scheduling_groups")
    return home.xla_metadata_call(fn, **attributes)


def body_under_xla_attributes(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The function that `with_xla_attributes` was given, if `eqn` is its call."""
    return as_closed(eqn.params["jaxpr"]) if eqn.primitive.name == "xla_metadata_call" else None


def is_eager() -> bool:
    return core.trace_state_clean()


def is_under_jit() -> bool:
    return core.unsafe_am_i_under_a_jit()


def is_staging() -> bool:
    """Whether an operation would go straight into a jaxpr, with no other transformation in between."""
    return type(core.trace_ctx.trace) is partial_eval.DynamicJaxprTrace


def trace_settings() -> list[Any]:
    """The settings that JAX keys its own traces by, context managers included."""
    return [value for value in config.trace_context() if not isinstance(value, core.AxisEnv)]


_unused_counts = itertools.count(1 << 30)


def without_earlier_traces() -> contextlib.AbstractContextManager[None]:
    """Have jitted functions traced anew, by changing a setting that keys their traces and affects none."""
    return config.pgle_profiling_runs(next(_unused_counts))


def current_debug_info() -> Any:
    """For `trace_flat`, so that its errors name the function being traced now, and its arguments."""
    return core.trace_ctx.trace.frame.debug_info._replace(result_paths=None)


def trace_flat(flat: Callable[..., Any], types: Sequence[Any], name: Any) -> ClosedJaxpr:
    """`jax.make_jaxpr` for flat arguments and results, without the half millisecond that it spends on jit."""
    info = core.DebugInfo(name, name, None, None) if isinstance(name, str) else name
    wrapped = linear_util.wrap_init(flat, debug_info=info)
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, types)
    return ClosedJaxpr(jaxpr, consts)


def retrace(flat: Callable[..., Any], like: ClosedJaxpr, *, enclose_constants: bool) -> ClosedJaxpr:
    """Trace a replacement for `like`. `enclose_constants` hides new ones in a call, as nested bodies need."""
    closed = trace_flat(flat, like.in_avals, like.jaxpr.debug_info.with_unknown_names())
    return with_constants_enclosed(closed) if closed.consts and enclose_constants else closed


def with_constants_enclosed(closed: ClosedJaxpr) -> ClosedJaxpr:
    return retrace(jit(core.jaxpr_as_fun(closed)), closed, enclose_constants=False)


def context_of_bodies(eqn: Any) -> contextlib.AbstractContextManager[None]:
    """The mesh and axis names under which the bodies of `eqn` were traced."""
    return _inside_shard_map(eqn) if eqn.primitive is P.shard_map else eqn.ctx.manager


@contextlib.contextmanager
def _inside_shard_map(eqn: Any) -> Iterator[None]:
    mesh, axes = eqn.params["mesh"], eqn.params["newly_manual_axes"]
    with (
        eqn.ctx.manager,
        shard_map._extend_axis_env(mesh, axes),
        jax.sharding.use_abstract_mesh(shard_map._as_manual_mesh(mesh, axes)),
        config._check_vma(eqn.params["check_vma"]),
    ):
        yield


# --- Types and values ---


def canonical(value: Any) -> Any:
    return dtypes.canonicalize_value(value)


def needs_x64(dtype: Any) -> bool:
    return bool(dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype)


def wide_enough_for(avals: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """For tracing with these types. A program may have turned x64 on for only a part of itself."""
    wide = any(type(aval) is jax.core.ShapedArray and needs_x64(aval.dtype) for aval in avals)
    return jax.enable_x64(True) if wide else contextlib.nullcontext()


def type_of_row(aval: Any) -> Any:
    return core.mapped_aval(aval.shape[0], 0, aval)


def type_of_rows(aval: Any, count: int) -> Any:
    return core.unmapped_aval(count, 0, aval)


def varying_like(atom: Any, aval: Any, eqn: Any) -> list[Any]:
    """The equation, if one is needed before `eqn`, that makes `atom` vary over the manual axes of `aval`."""
    if not (axes := tuple(name for name in aval.sharding.mesh.axis_names if name in aval.mat.varying)):
        return []
    varying = core.Var(
        atom.aval.update(
            sharding=atom.aval.sharding.update(mesh=aval.sharding.mesh), manual_axis_type=aval.mat
        )
    )
    return [eqn.replace([atom], [varying], core.pvary_p, {"axes": axes})]


def item_size(dtype: Any) -> int:
    """The bytes of one element. An extended dtype is stored as an array of a plain one."""
    if isinstance(dtype, np.dtype):
        return dtype.itemsize
    element = core.physical_element_aval(dtype)
    return element.size * item_size(element.dtype)


def typed_copy(value: Any, aval: Any) -> Any:
    """A copy of `value` that can stand in a jaxpr as a literal or constant of type `aval`."""
    return literals.TypedNdArray(np.array(value, aval.dtype), aval)


def as_weak_as(value: Any, aval: Any) -> Any:
    if type(aval) is not jax.core.ShapedArray or jax.typeof(value).weak_type == aval.weak_type:
        return value
    return lax._convert_element_type(value, aval.dtype, weak_type=aval.weak_type)


# --- Reading jaxprs ---


def as_closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def scan_arity(eqn: Any) -> tuple[int, int]:
    """How many constants, and then how many carries, lead the operands of a `scan`."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def is_placed(jit_eqn: Any) -> bool:
    """Whether a `jit` equation gives any operand or result a sharding or a layout."""
    params = jit_eqn.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    layouts = *params["in_layouts"], *params["out_layouts"]
    unspecified = sharding_impls.UNSPECIFIED
    return any(s is not unspecified for s in shardings) or any(layouts)


def is_plain_call(jit_eqn: Any) -> bool:
    """Whether a `jit` equation does nothing but call its body."""
    alike = all(eqn.ctx == jit_eqn.ctx for eqn in jit_eqn.params["jaxpr"].eqns[:1])
    return not is_placed(jit_eqn) and alike and not has_compiler_options(jit_eqn) and not jit_eqn.effects


def is_annotated(eqn: Any) -> bool:
    """Whether `eqn` tells XLA where or how to run it."""
    placed = eqn.primitive is P.jit and (is_placed(eqn) or has_compiler_options(eqn))
    return placed or bool(getattr(eqn.ctx, "compute_type", None) or eqn.ctx.xla_metadata)


def has_compiler_options(eqn: Any) -> bool:
    return bool(eqn.params.get("compiler_options_kvs"))


def has_forbidden_constants(closed: ClosedJaxpr) -> bool:
    """Whether a constant, however deeply nested, is larger than `jax_allowed_constants_max_bytes`."""
    if getattr(jax.config, "jax_allowed_constants_max_bytes", -1) >= 0:
        try:
            core.jaxpr_const_args(closed.jaxpr)
        except ValueError:
            return True
    return False


def has_side_effects(effects: Any) -> bool:
    """Whether any of `effects` does more than mark the use of a named axis."""
    return not all(isinstance(effect, core.NamedAxisEffect) for effect in effects)


def uses_refs(closed: ClosedJaxpr) -> bool:
    """Whether a mutable array, or anything else but plain arrays, enters, leaves or is made."""
    ends = (*closed.jaxpr.constvars, *closed.jaxpr.invars, *closed.jaxpr.outvars)
    plain = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in ends)
    return not plain or any(isinstance(effect, core.InternalMutableArrayEffect) for effect in closed.effects)


# --- Rewriting jaxprs ---


def equation(
    primitive: Any, operands: Sequence[Any], results: Sequence[Any], params: dict[str, Any], beside: Any
) -> Any:
    """An equation without effects, with the source location and context of the one `beside` it, if any."""
    place = (beside.source_info, beside.ctx) if beside else ()
    return core.new_jaxpr_eqn(operands, results, primitive, params, core.no_effects, *place)


def new_jaxpr(
    name: str, inputs: Sequence[Any], eqns: Sequence[Any], outputs: Sequence[Any], is_high: bool = False
) -> ClosedJaxpr:
    """A body without effects or constants. `is_high` says that `in_basic_primitives` has work to do."""
    info = core.DebugInfo(name, name, None, None)
    return as_closed(core.Jaxpr([], inputs, outputs, eqns, core.no_effects, info, is_high))


def with_equations(closed: ClosedJaxpr, eqns: Sequence[Any]) -> ClosedJaxpr:
    return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)


def with_signature(
    closed: ClosedJaxpr, inputs: Sequence[Any], eqns: Sequence[Any], outputs: Sequence[Any]
) -> ClosedJaxpr:
    effects = partial_eval.make_jaxpr_effects(closed.jaxpr.constvars, inputs, outputs, eqns)
    jaxpr = closed.jaxpr.replace(invars=inputs, eqns=eqns, outvars=outputs, effects=effects)
    return ClosedJaxpr(jaxpr, closed.consts)


def calling(plain_call: Any, body: ClosedJaxpr, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """A `jit` equation like `plain_call`, for another body."""
    params = plain_call.params | {"jaxpr": body, "donated_invars": (False,) * len(operands)}
    for side, count in (("in", len(operands)), ("out", len(results))):
        params[f"{side}_shardings"] = (sharding_impls.UNSPECIFIED,) * count
        params[f"{side}_layouts"] = (None,) * count
    return plain_call.replace(invars=operands, outvars=results, params=params)


def with_consts_as_inputs(closed: ClosedJaxpr) -> ClosedJaxpr:
    return as_closed(partial_eval.convert_constvars_jaxpr(closed.jaxpr))


def with_leading_inputs(primitive: Any, params: dict[str, Any], count: int) -> dict[str, Any]:
    """The parameters of an equation whose bodies have each gained `count` inputs in front."""
    changed: dict[str, Any] = {}
    if primitive is P.jit:
        defaults = {"in_shardings": sharding_impls.UNSPECIFIED, "in_layouts": None, "donated_invars": False}
        changed = {key: (default,) * count + tuple(params[key]) for key, default in defaults.items()}
    elif primitive is P.while_:
        changed = {key: params[key] + count for key in ("cond_nconsts", "body_nconsts")}
    elif primitive is P.remat2 and isinstance(params["prevent_cse"], tuple):
        changed = {"prevent_cse": (False,) * count + params["prevent_cse"]}
    elif primitive is P.scan and "num_consts" in params:
        changed = {"num_consts": params["num_consts"] + count}
    elif primitive is P.scan:
        consts, *rest = params["ft_in"].unpack()
        changed = {"ft_in": flattree.pack((flattree.nones(len(consts) + count), *rest))}
    return params | changed


def with_fewer_ends(eqn: Any, operands: Sequence[bool], results: Sequence[bool]) -> dict[str, Any]:
    """The parameters of a call, `cond`, `scan` or `shard_map` that keeps only some operands and results."""
    params = dict(eqn.params)
    by_operand = "in_shardings", "in_layouts", "donated_invars", "prevent_cse", "in_specs", "linear"
    for keys, kept in ((by_operand, operands), (("out_shardings", "out_layouts", "out_specs"), results)):
        for key in keys:
            if isinstance(params.get(key), tuple | list):
                params[key] = tuple(itertools.compress(params[key], kept))
    if "ft_in" in params:
        params["ft_in"] = params["ft_in"].filter_with_mask(list(operands))
        params["ft_out"] = params["ft_out"].filter_with_mask(list(results))
    elif eqn.primitive is P.scan:
        params["num_consts"] = sum(operands[: params["num_consts"]])
    return params


def in_basic_primitives(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed` with composite operations, such as `searchsorted`, written out as lowering would."""
    return partial_eval.lower_jaxpr2(closed) if closed.jaxpr.is_high else closed


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed` as lowering will prune it, but with every input. JAX remembers the work for lowering."""
    jaxpr, kept, _ = partial_eval.dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))
    whole = jaxpr.replace(invars=closed.jaxpr.invars, debug_info=closed.jaxpr.debug_info)
    return ClosedJaxpr(whole, list(itertools.compress(closed.consts, kept)))


def without_names(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed`, ready to be given other arguments or results."""
    info = closed.jaxpr.debug_info.with_unknown_names()
    return ClosedJaxpr(closed.jaxpr.replace(debug_info=info), closed.consts)


def with_signature_of(closed: ClosedJaxpr, like: ClosedJaxpr) -> ClosedJaxpr:
    """`closed`, with the names that `like` has for its arguments and results."""
    return ClosedJaxpr(closed.jaxpr.replace(debug_info=like.jaxpr.debug_info), closed.consts)


@contextlib.contextmanager
def neutral_settings(jaxpr: ClosedJaxpr) -> Iterator[None]:
    """For tracing a rewrite of `jaxpr`. The user's checks and guards apply to the user's code alone."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty and jaxpr.eqns:  # lowered ahead of time, outside the mesh that it was traced in
        with jaxpr.eqns[0].ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
    with (
        core.set_current_trace(core.eval_trace),
        source_info_util.reset_name_stack(),
        jax.sharding.use_abstract_mesh(mesh),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.default_matmul_precision(None),
        config.scan3(False) if "jax_scan3" in jax.config.values else contextlib.nullcontext(),
    ):
        yield


# --- Source locations and names ---


# Their frames only dispatch an operator: `0.0 + x` and `y + x` take different routes through them.
DISPATCH_FILES = tuple(
    os.path.join(jax.__path__[0], "_src", *path) for path in (["core.py"], ["numpy", "array_methods.py"])
)


def frames_inside_trace(codes: Sequence[CodeType]) -> int:
    """How many of a traceback's frames, innermost first, were entered after tracing began."""
    names = [code.co_name for code in reversed(codes)]
    starts = (at for at, name in enumerate(names) if name.startswith("trace_to_jaxpr"))
    return len(codes) - next(starts, 0)


def is_private(function: Any) -> bool:
    return function.__globals__.get("__name__", "").startswith("jax._src.")


def transforms_in(name_stack: Sequence[Any]) -> tuple[str, ...]:
    return tuple([entry.name for entry in name_stack if type(entry) is source_info_util.Transform])


def named_within(eqns: Sequence[Any], jit_eqn: Any) -> list[Any]:
    """`eqns`, with the names that they have when seen from outside the call that holds them."""
    outer = jit_eqn.source_info.name_stack.extend(f"jit({jit_eqn.params['name']})")
    return [
        eqn.replace(source_info=eqn.source_info.replace(name_stack=outer + eqn.source_info.name_stack))
        for eqn in eqns
    ]
