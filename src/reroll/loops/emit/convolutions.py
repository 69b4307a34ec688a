"""Convolutions that stay fast inside a loop on a CPU, and so do their derivatives.

XLA's library takes one order of axes. XLA transposes a convolution into that order only outside loops,
and inside one falls back to plain code that is many times slower. The gradient of every convolution has
another order, and may be taken after rolling, so the transposes are added when the program is lowered.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from reroll.graph.bodies import map_bodies, map_equations

_plain_p = lax.conv_general_dilated_p
looped_p = Primitive("looped_conv")


def with_looped_convolutions(eqn: JaxprEqn) -> JaxprEqn:
    """`eqn`, with every convolution in it fit for a loop."""
    if eqn.primitive is _plain_p and eqn.params["out_sharding"] is None:
        return eqn.replace(primitive=looped_p)
    return map_bodies(eqn, _in_body)


def _in_body(body: ClosedJaxpr) -> ClosedJaxpr:
    return map_equations(body, with_looped_convolutions)


def _in_library_order(image: Any, kernel: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    (batch, channel, *space), (made, taken, *window), result_axes = dimension_numbers
    last = image.ndim - 1
    channels_last = 0, last, *range(1, last)
    result = _plain_p.bind(
        lax.transpose(image, (batch, *space, channel)),
        lax.transpose(kernel, (*window, taken, made)),
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last, (last, last - 1, *range(last - 1)), channels_last
        ),
        **params,
    )
    return lax.transpose(result, np.take(channels_last, np.argsort(result_axes)).tolist())


def _as_looped(plain: Callable[[], Any]) -> Any:
    """What a rule of JAX's computes, with the convolutions that it uses made fit for a loop."""
    (result,) = jaxpr_as_fun(_in_body(jax.make_jaxpr(plain)()))()
    return result


def _transpose(cotangent: Any, image: Any, kernel: Any, **params: Any) -> list[Any]:
    rule = functools.partial(ad.primitive_transposes[_plain_p], cotangent, image, kernel, **params)
    if type(cotangent) is ad.Zero:
        return rule()
    if ad.is_undefined_primal(image):
        return [_as_looped(lambda: rule()[0]), None]
    return [None, _as_looped(lambda: rule()[1])]


def _batch(axis: Any, operands: Any, axes: Any, **params: Any) -> tuple[Any, int | None]:
    if all(at is None for at in axes):
        return looped_p.bind(*operands, **params), None
    return _as_looped(lambda: jax.vmap(functools.partial(_plain_p.bind, **params), tuple(axes))(*operands)), 0


looped_p.def_impl(_plain_p.bind)
looped_p.def_effectful_abstract_eval(_plain_p.abstract_eval)
mlir.register_lowering(looped_p, mlir.lower_fun(_in_library_order, multiple_results=False))
ad.defjvp(
    looped_p,
    lambda tangent, image, kernel, **params: looped_p.bind(tangent, kernel, **params),
    lambda tangent, image, kernel, **params: looped_p.bind(image, tangent, **params),
)
ad.primitive_transposes[looped_p] = _transpose
batching.fancy_primitive_batchers[looped_p] = _batch
