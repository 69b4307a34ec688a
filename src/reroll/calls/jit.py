"""`reroll.jit`."""

import functools
from typing import Any

from reroll.calls.build import build
from reroll.memory.sizes import parse_size
from reroll.options import Options


def jit(
    fn: Any = None,
    /,
    *,
    optimize: Any = "balanced",
    reorder_sums: bool = False,
    memory_limit: Any = None,
    cache: Any = True,
    **jit_options: Any,
) -> Any:
    """Compile `fn` as `jax.jit` does, with its Python loops rolled back up."""
    options = Options(optimize, reorder_sums, None if memory_limit is None else parse_size(memory_limit))
    decorate = functools.partial(build, options=options, jit_options=jit_options, cache=cache)
    return decorate if fn is None else decorate(fn)
