"""The hook that lets a program be rewritten after JAX has transformed it, and before JAX lowers it."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
from jax.extend import backend
from jax.extend.core import ClosedJaxpr
from jax.sharding import NamedSharding, Sharding

from reroll import _jax
from reroll._jax.hooks import Feature, private
from reroll.options import Target

pxla = private("interpreters.pxla")

REWRITING = Feature("programs are compiled as they were traced")

_PLACING = Feature("explain does not see how arguments are sharded")

_SCHEDULING = Feature("XLA may hold independent arrays at the same time, and so exceed a memory_limit")
# By default XLA's CPU backend starts all independent work at once, and so holds all its arrays.
_FRUGAL_SCHEDULE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

_PLACEMENT = (
    "closed_jaxpr",
    "donated_invars",
    "in_shardings",
    "out_shardings",
    "context_mesh",
    "lowering_platforms",
)


class Lower(Protocol):
    def __call__(self, program: ClosedJaxpr, *, frugal: bool = False) -> Any:
        """Lower `program` in place of JAX's own. If `frugal`, XLA on a CPU orders it to save memory."""


def before_lowering(step: Callable[[ClosedJaxpr, str, Callable[[], Target], Lower], Any]) -> None:
    """Have every program lowered by `step(jaxpr, name, target, lower)`, which must end in `lower(...)`."""

    def hook(jax_lower: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments

        def lower(program: ClosedJaxpr, *, frugal: bool = False) -> Any:
            given["closed_jaxpr"] = program
            if frugal and _SCHEDULING.is_on:
                with _SCHEDULING.guard():
                    options = _frugal_schedule() | dict(given["compiler_options_kvs"])
                    given["compiler_options_kvs"] = tuple(options.items())
            return jax_lower(*call.args, **call.kwargs)

        jaxpr, *placement = (given[key] for key in _PLACEMENT)
        return step(jaxpr, given["fun_name"], lambda: _target(jaxpr, *placement), lower)

    with REWRITING.guard():
        signature = inspect.signature(pxla.lower_sharding_computation)
        if missing := {"fun_name", *_PLACEMENT} - signature.parameters.keys():
            raise TypeError(f"lower_sharding_computation has lost the parameters {sorted(missing)}")
        REWRITING.wrap("interpreters.pxla", "lower_sharding_computation", hook)


@functools.cache
def _frugal_schedule() -> dict[str, str]:
    """The compiler's options for it. Raises if this XLA does not know them."""
    cpu = backend.get_backend("cpu")
    options = backend.get_compile_options(1, 1, env_options_overrides=_FRUGAL_SCHEDULE)
    cpu.compile_and_load("module { func.func @main() { return } }", cpu.local_devices()[:1], options)
    return _FRUGAL_SCHEDULE


def with_fallback(lowered: Any, lower_other: Callable[[], Any], report: Callable[[Exception], None]) -> Any:
    """`lowered`, which turns into the other program if XLA refuses it and compiles that."""

    def compile_either(*args: Any, **kwargs: Any) -> Any:
        try:
            executable = type(lowered).compile(lowered, *args, **kwargs)
        except jax.errors.JaxRuntimeError as error:
            failure = error
        else:
            if vars(lowered).get("compile") is compile_either:  # `with_check` takes its own off
                del lowered.compile
            return executable
        other = lower_other()
        executable = other.compile(*args, **kwargs)
        report(failure)
        lowered.__dict__ = vars(other)
        return executable

    lowered.compile = compile_either
    return lowered


_called: contextvars.ContextVar[str | None] = contextvars.ContextVar("called", default=None)


@contextlib.contextmanager
def for_a_call(name: str) -> Iterator[None]:
    """Inside, the function of this name is lowered only to be compiled and run."""
    token = _called.set(name)
    try:
        yield
    finally:
        _called.reset(token)


def compiles_next(name: str) -> bool:
    """Whether the program being lowered goes straight to XLA, with none of the user's code in between."""
    is_called = _called.get() is name
    _called.set(None)  # the call may go on to run a callback, which lowers something ahead of time
    return is_called


def with_check(lowered: Any, passes: Callable[[], bool], lower_again: Callable[[], Any]) -> Any:
    """`lowered`, which runs `passes` while XLA compiles it, and is lowered again if that says no."""
    compile_it = lowered.compile

    def compile_checked(*args: Any, **kwargs: Any) -> Any:
        helper = threading.Thread(target=passes, name="reroll-verify", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
            helper.start()
        executable = compile_it(*args, **kwargs)
        if helper.is_alive():
            helper.join()
        if passes():
            vars(lowered).pop("compile", None)
            return executable
        other = lower_again()
        executable = other.compile(*args, **kwargs)
        lowered.__dict__ = vars(other)
        return executable

    lowered.compile = compile_checked
    return lowered


def as_lowered(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The program at that hook, less its dead code, which JAX drops only afterwards before 0.12.2."""
    return jaxpr if jax.__version_info__ >= (0, 12, 2) else _jax.without_dead_code(jaxpr)


def traced_target(traced: Any) -> Target:
    """Where a `jax.stages.Traced` would run."""
    with _PLACING.guard():
        params = traced._params
        given = zip(params["in_shardings"], traced._meta_tys_flat)
        inputs = [
            own if isinstance(own, Sharding) or not arg.committed else arg.sharding for own, arg in given
        ]
        return _target(
            traced.jaxpr, params["donated_invars"], inputs, params["out_shardings"], params["ctx_mesh"], None
        )
    return Target.default()


def _target(
    jaxpr: ClosedJaxpr, donations: Any, inputs: Any, outputs: Any, mesh: Any, platforms: Any
) -> Target:
    shardings = [
        each for each in dict.fromkeys(itertools.chain(inputs, outputs)) if isinstance(each, Sharding)
    ]
    meshes = [mesh, *(each.mesh for each in shardings if isinstance(each, NamedSharding))]
    others = [each for each in shardings if not isinstance(each, NamedSharding)]
    automatic = (math.prod(each.shape[axis] for axis in each.auto_axes) for each in meshes)
    devices = max([*automatic, *(each.num_devices for each in others)])
    concrete = [
        each.devices.flat[0] for each in meshes if isinstance(each, jax.sharding.Mesh) and not each.empty
    ]
    concrete += [next(iter(each.device_set)) for each in others]
    platform = platforms[0] if platforms else concrete[0].platform if concrete else Target.default().platform
    donated = frozenset((aval.shape, aval.dtype) for aval in itertools.compress(jaxpr.in_avals, donations))
    if devices == 1:
        return Target(platform, donated=donated)
    split = tuple(map(_split_axes, inputs, jaxpr.in_avals))
    return Target(platform, devices, split, tuple(map(_split_axes, outputs, jaxpr.out_avals)), donated)


def _split_axes(sharding: Any, aval: Any) -> frozenset[int] | None:
    if not isinstance(sharding, Sharding):
        return None
    if isinstance(sharding, NamedSharding):
        return frozenset(axis for axis, names in enumerate(sharding.spec.partitions) if names is not None)
    return frozenset(() if sharding.is_fully_replicated else range(aval.ndim))
