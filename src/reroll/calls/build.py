"""The one place where a function and its options become a compiled callable."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax

from reroll import _jax
from reroll.calls.tracing import trace_call
from reroll.options import Options, disabled
from reroll.pipeline import rewrite

Cache = bool | Literal["source"]

# Taken before `install()` can put ours in its place.
_jax_jit = jax.jit


def build(fn: Callable[..., Any], options: Options, jit_options: Mapping[str, Any], cache: Cache) -> Any:
    """What `jax.jit(fn, **jit_options)` returns, but compiling the rewritten program."""

    @functools.wraps(fn, updated=())
    def staged(*args: Any, **kwargs: Any) -> Any:
        # JAX calls this with real arrays under `disable_jit`, and to find the source of a NaN.
        if disabled() or jax.config.jax_disable_jit or not _jax.is_staging():
            return fn(*args, **kwargs)
        call = trace_call(fn, args, kwargs)
        return call.result.fill(_jax.inline(rewrite(call.jaxpr, options).jaxpr, call.inputs))

    return _jax_jit(staged, **jit_options)
