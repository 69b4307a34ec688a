"""The rules by which JAX transforms a tape. Each gives exactly what it would give for the unrolling."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun
from jax.interpreters import ad

from reroll import _jax
from reroll._jax import transforming
from reroll._jax.sandbox import CAPTURING
from reroll._jax.transforming import Flags, UnrollError
from reroll.tape import forward
from reroll.tape.draft import Derived, Label, Role
from reroll.tape.model import Tape
from reroll.tape.peeling import neutral_zeros
from reroll.tape.primitive import or_unrolled, run_as_traced, tape_p, unrolling_of
from reroll.tape.split import LINEARIZED, PARTIAL, RECOMPUTED, lateness, residuals_are_late, split
from reroll.tape.transpose import transpose


def register() -> None:
    with CAPTURING.guard():
        transforming.register(
            tape_p,
            jvp=_jvp,
            linearize=_linearize,
            partial_evaluate=_partial_evaluate,
            checkpoint=_checkpoint,
            transpose=_transpose,
            batch=_batch,
            prune=_prune,
        )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tape: Tape) -> tuple[list[Any], list[Any]]:
    derived, done = forward.with_tangents(tape, [type(tangent) is not ad.Zero for tangent in tangents])
    arguments = derived.arguments({Role.VALUE: primals, Role.TANGENT: tangents})
    results = derived.call(
        [neutral_zeros(each.aval) if type(each) is ad.Zero else each for each in arguments]
    )
    values = [results[Role.VALUE, at] for at in range(len(done.flags))]
    return values, _tangents(results, list(map(jax.typeof, values)))


def _tangents(results: dict[Label, Any], types: Sequence[Any]) -> list[Any]:
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in types)
    return [results.get((Role.TANGENT, at), zero) for at, zero in enumerate(zeros)]


def _linearize(is_vjp: bool, nonzero: Flags, *primals: Any, tape: Tape) -> tuple[Any, ...]:
    done = lateness(tape, nonzero, functools.partial(transforming.linearized, is_vjp=is_vjp))
    first, second = split(done, nonzero, LINEARIZED)
    results = first.call(first.arguments({Role.VALUE: primals}))
    values = [results[Role.VALUE, at] for at in range(len(done.flags))]
    types, flags = list(map(jax.typeof, values)), done.flags
    waiting = _second_arguments(second, primals, results, [None] * len(primals))

    def linear(residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        rest = iter(residuals)
        arguments = [tangents[at] if role is Role.TANGENT else next(rest) for role, at in second.operands]
        return _tangents(second.call(arguments), types)

    return values, flags, [value for value in waiting if value is not None], linear


def _second_arguments(
    second: Derived, operands: Sequence[Any], results: dict[Label, Any], tangents: Sequence[Any] = ()
) -> list[Any]:
    saved = {at: value for (role, at), value in results.items() if role is Role.SAVED}
    roles = {Role.VALUE: operands, Role.REUSED: operands, Role.SAVED: saved, Role.TANGENT: tangents}
    arguments = second.arguments(roles)
    # The caller may donate or delete an array that JAX would not have kept for the backward pass.
    reused = {at for role, at in second.operands if role is Role.REUSED}
    for position in second.tape.producer.span if second.tape.producer else ():
        role, at = second.operands[position]
        if role is Role.VALUE and at not in reused and isinstance(operands[at], jax.core.Tracer):
            arguments[position] = lax.copy_p.bind(operands[at])
    return arguments


def _partial_evaluate(trace: Any, *tracers: Any, tape: Tape) -> list[Any]:
    def staged(tape: Tape, operands: Sequence[Any]) -> list[Any]:
        return trace.default_process_primitive(tape_p, operands, {"tape": tape})

    if not any(unknown := [not tracer.is_known() for tracer in tracers]):
        return staged(tape, tracers)
    done = lateness(tape, unknown, transforming.partially_evaluated)
    is_idle = residuals_are_late(tape, unknown) or not any(variant.made[0].eqns for variant in done.variants)
    if all(done.flags) and is_idle:
        return staged(tape, tracers)
    first, second = split(done, unknown, PARTIAL)
    operands = [tracer if late else tracer.pval.get_known() for tracer, late in zip(tracers, unknown)]
    results = first.call(first.arguments({Role.VALUE: operands}))
    if second.results:
        results.update(zip(second.results, staged(second.tape, _second_arguments(second, operands, results))))
    return [results[Role.VALUE, at] for at in range(len(done.flags))]


def _checkpoint(policy: Any, unknown: Flags, available: Flags, eqn: JaxprEqn) -> Any:
    """The second equation computes everything again that the policy does not save."""

    def rolled() -> Any:
        done = lateness(
            eqn.params["tape"], unknown, functools.partial(transforming.checkpointed, policy=policy)
        )
        first, second = split(done, unknown, RECOMPUTED)
        types = zip(first.results, tape_p.abstract_eval(tape=first.tape)[0])
        saved = {at: Var(aval) for (role, at), aval in types if role is Role.SAVED}
        missing = [atom for atom, there in zip(eqn.invars, available) if isinstance(atom, Var) and not there]
        known, staged = (
            _equation(eqn, derived, saved) if derived.results else None for derived in (first, second)
        )
        return known, staged, done.flags, [True] * len(done.flags), [*missing, *saved.values()]

    def step_by_step() -> Any:
        return transforming.checkpointed_call(
            policy, unknown, available, transforming.as_call(eqn, unrolling_of(eqn))
        )

    return or_unrolled(rolled, step_by_step)


def _equation(old: JaxprEqn, derived: Derived, saved: dict[int, Var]) -> JaxprEqn:
    if derived.constants:
        raise UnrollError("an equation has no place for constants")
    operands = derived.arguments({Role.VALUE: old.invars, Role.REUSED: old.invars, Role.SAVED: saved})
    results = [saved[at] if role is Role.SAVED else old.outvars[at] for role, at in derived.results]
    return old.replace(invars=operands, outvars=results, params={"tape": derived.tape})


def _prune(used: Flags, eqn: JaxprEqn) -> tuple[Flags, JaxprEqn | None]:
    def rolled() -> tuple[Flags, JaxprEqn]:
        if (derived := forward.without_dead_code(eqn.params["tape"], used)) is None:
            return [True] * len(eqn.invars), eqn
        needed = {at for _, at in derived.operands}
        return [at in needed for at in range(len(eqn.invars))], _equation(eqn, derived, {})

    if not any(used):
        return [False] * len(eqn.invars), None
    return or_unrolled(rolled, lambda: transforming.pruned_call(used, eqn, unrolling_of(eqn)))


def _transpose(cotangents: Sequence[Any], *operands: Any, tape: Tape) -> Any:
    def step_by_step() -> Any:
        linear = list(map(transforming.is_linear, operands))
        types = [value.aval if flag else jax.typeof(value) for value, flag in zip(operands, linear)]
        whole = _jax.trace_flat(functools.partial(run_as_traced, tape=tape), types, "tape")
        used = [type(cotangent) is not ad.Zero for cotangent in cotangents]
        live, _ = transforming.pruned(whole, used, keep_inputs=True)
        known, rest, late = transforming.partially_evaluated(live, linear)
        made = jaxpr_as_fun(known)(*(value for value, flag in zip(operands, linear) if not flag))
        arguments = [*made[late.count(False) :], *filter(transforming.is_linear, operands)]
        nonzero = (cotangent for cotangent, flag in zip(cotangents, used) if flag)
        return transforming.transpose_into(
            rest, arguments, [each for each, flag in zip(nonzero, late) if flag]
        )

    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return None
    return or_unrolled(lambda: transpose(tape, cotangents, operands), step_by_step)


def _batch(
    axis: Any, operands: Sequence[Any], axes: Sequence[int | None], *, tape: Tape
) -> tuple[list[Any], list[Any]]:
    if all(at is None for at in axes):
        results = tape_p.bind(*operands, tape=tape)
        return results, [None] * len(results)
    derived = forward.with_batches(tape, axis, [at is not None for at in axes])
    places = zip(operands, axes, forward.operand_axes(tape))
    moved = [value if at in (None, to) else jnp.moveaxis(value, at, to) for value, at, to in places]
    batches = {
        at: lax.broadcast(moved[at], [axis.size]) if axes[at] is None else moved[at]
        for role, at in derived.operands
        if role is Role.BATCHED
    }
    made = derived.call(derived.arguments({Role.VALUE: moved, Role.BATCHED: batches}))
    result_axes = [
        to if (Role.BATCHED, at) in made else None for at, to in enumerate(forward.result_axes(tape))
    ]
    return [
        made[Role.VALUE if to is None else Role.BATCHED, at] for at, to in enumerate(result_axes)
    ], result_axes
