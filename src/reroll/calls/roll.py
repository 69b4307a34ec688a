"""The transformation alone, and the gradients that apply it before differentiating."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from reroll import _jax
from reroll.cache.eager import run_jaxpr
from reroll.cache.programs import origin_of
from reroll.calls.repack import call_unpacked
from reroll.calls.tracing import trace_call, wraps
from reroll.options import Optimize, Options, disabled
from reroll.pipeline import rewrite

P = ParamSpec("P")
R = TypeVar("R")


def roll(
    fn: Callable[P, R], *, optimize: Optimize = "balanced", reorder_sums: bool = False
) -> Callable[P, R]:
    """`fn` with its Python loops rolled back up.

    The result composes with `jax.jit`, `jax.grad`, `jax.vmap` and `jax.make_jaxpr`. Each call traces
    `fn` on the JAX arrays among its arguments. If `fn` needs their values, as in `if x > 0`, it is
    called again with the arguments as they came.
    """
    if not callable(fn):
        raise TypeError(f"Expected a callable value, got {fn!r}. Pass the function itself, not its result.")
    options = Options(optimize, reorder_sums)

    @wraps(fn)
    def opened(*args: Any, **kwargs: Any) -> Any:
        return call_unpacked(fn, args, kwargs)

    @wraps(fn)
    def rolled(*args: Any, **kwargs: Any) -> Any:
        if disabled() or jax.config.jax_disable_jit:
            return opened(*args, **kwargs)
        try:
            call = trace_call(opened, args, kwargs, lambda leaf: isinstance(leaf, jax.Array))
        except Exception:
            # A need for values shows as many kinds of error. A real fault is raised again just below.
            pass
        else:
            jaxpr = rewrite(call.jaxpr, options).jaxpr
            if jaxpr is call.jaxpr or _jax.is_under_jit():
                return call.result.fill(_jax.inline(jaxpr, call.inputs))
            # Run one operation at a time, each new loop would be compiled again on every call.
            return call.result.fill(run_jaxpr(rolled.__name__, jaxpr, call.inputs, origin_of(fn)))
        return opened(*args, **kwargs)

    return rolled


def grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """`jax.grad`, with the same arguments, of the rolled `fun`."""
    return _jax.grad(roll(fun), argnums, *args, **kwargs)


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """`jax.value_and_grad`, with the same arguments, of the rolled `fun`."""
    return _jax.value_and_grad(roll(fun), argnums, *args, **kwargs)
