"""A tiled program as one operation, which is differentiated and batched as traced and then tiled again.

Differentiating the loops themselves would go wrong three ways: it would store a residual for every tile,
share the gradient of a tied `max` by blocks, and lose the custom rules of inlined functions.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import jit
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun, new_jaxpr_eqn
from jax.interpreters import ad, batching, mlir

from reroll import _jax
from reroll.graph.bodies import bodies_of, map_bodies

Tiler = Callable[[ClosedJaxpr], ClosedJaxpr]


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """The program that a `tiled_call` stands for."""

    traced: ClosedJaxpr
    tiler: Tiler

    def __repr__(self) -> str:
        return "traced"


# `jaxpr` is what runs. A tangent program is `pending`: it is usually transposed, and only then can be tiled.
tiled_call_p = Primitive("tiled_call")
tiled_call_p.multiple_results = True


def as_one_call(outer: ClosedJaxpr, tiled: ClosedJaxpr, source: Source) -> ClosedJaxpr:
    """`outer` with one equation, which runs `tiled` on its constants and inputs."""
    inner = outer.jaxpr
    results = [Var(aval) for aval in outer.out_avals]
    params = {"jaxpr": tiled, "source": source, "pending": False}
    origin = source_info_util.new_source_info()
    eqn = new_jaxpr_eqn(
        [*inner.constvars, *inner.invars], results, tiled_call_p, params, inner.effects, origin
    )
    return ClosedJaxpr(inner.replace(eqns=[eqn], outvars=results, is_high=False), outer.consts)


def _call(traced: ClosedJaxpr, tiler: Tiler, args: Sequence[Any], pending: bool = False) -> list[Any]:
    opened = _jax.with_consts_as_inputs(traced)
    jaxpr = opened if pending else tiler(opened)
    return tiled_call_p.bind(
        *traced.consts, *args, jaxpr=jaxpr, source=Source(opened, tiler), pending=pending
    )


def _run(*args: Any, jaxpr: ClosedJaxpr, source: Source, pending: bool) -> list[Any]:
    return jaxpr_as_fun(source.tiler(jaxpr) if pending else jaxpr)(*args)


def _jvp(primals: Any, tangents: Any, *, source: Source, **params: Any) -> tuple[list[Any], list[Any]]:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    args = [*primals, *itertools.compress(tangents, moving)]
    count = len(source.traced.out_avals)
    # The tangents get a program of their own, which repeats the primal one and so must have no effects.
    silent = _without_prints(source.traced)
    repeatable = not _jax.has_side_effects(silent.effects)
    both, moved = _jax.jvp_jaxpr(silent if repeatable else source.traced, moving, False)
    if repeatable:
        results = tiled_call_p.bind(*primals, source=source, **params)
        only_tangents = _jax.without_dead_code(both, [False] * count + [True] * sum(moved))
        changes = iter(_call(only_tangents, source.tiler, args, pending=True))
    else:
        changes = iter(jaxpr_as_fun(both)(*args))
        results = list(itertools.islice(changes, count))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in source.traced.out_avals)
    return results, [next(changes) if moves else zero for moves, zero in zip(moved, zeros)]


def _without_prints(closed: ClosedJaxpr) -> ClosedJaxpr:
    def silenced(eqn: JaxprEqn) -> JaxprEqn:
        new = map_bodies(eqn, _without_prints)
        return (
            eqn
            if new is eqn
            else new.replace(effects=_effects(e for body in bodies_of(new) for e in body.eqns))
        )

    if not closed.effects:
        return closed
    eqns = [
        silenced(eqn) for eqn in closed.eqns if eqn.primitive.name not in ("debug_print", "debug_callback")
    ]
    return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns, effects=_effects(eqns)), closed.consts)


def _effects(eqns: Any) -> set[Any]:
    return {effect for eqn in eqns for effect in eqn.effects}


def _transpose(cotangents: Any, *args: Any, source: Source, **_: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, args))
    used = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    known = [arg for arg, is_linear in zip(args, linear) if not is_linear]
    given = [*known, *itertools.compress(cotangents, used)]
    reached: list[bool] = []

    def transposed(*values: Any) -> list[Any]:
        supply = iter(values)
        inputs = [arg if is_linear else next(supply) for arg, is_linear in zip(args, linear)]
        seeds = [next(supply) if is_used else zero for zero, is_used in zip(cotangents, used)]
        results = _jax.transpose_jaxpr(source.traced, inputs, seeds)
        reached.extend(not isinstance(result, ad.Zero) for result in results)
        return list(itertools.compress(results, reached))

    jaxpr = _jax.trace_flat(transposed, list(map(jax.typeof, given)), "transposed")
    results, arrives = iter(_call(jaxpr, source.tiler, given)), iter(reached)
    return [next(results) if is_linear and next(arrives) else None for is_linear in linear]


def _batch(axis: Any, args: Any, dims: Any, *, source: Source, pending: bool, **_: Any) -> tuple[Any, Any]:
    batched, result_dims = _jax.batch_jaxpr(source.traced, axis, dims)
    return _call(batched, source.tiler, args, pending), result_dims


tiled_call_p.def_impl(lambda *args, **params: jit(functools.partial(_run, **params))(*args))
tiled_call_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(tiled_call_p, mlir.lower_fun(_run))
ad.primitive_jvps[tiled_call_p] = _jvp
ad.primitive_transposes[tiled_call_p] = _transpose
batching.fancy_primitive_batchers[tiled_call_p] = _batch
_jax.leave_partitioning_to_xla(tiled_call_p)
