"""Running one traced equation again, through JAX's own tracing."""

from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Apply `eqn` to `operands`, keeping its source location, name and context."""
    params = eqn.primitive.get_bind_params(eqn.params | changed_params)
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]
