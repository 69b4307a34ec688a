"""The padded steps as JAX's own equations."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.extend.core.primitives import closed_call_p

from reroll import _jax
from reroll.ir.flat import aval_of, read, size_of, variables
from reroll.ir.primitives import P
from reroll.ir.splice import SETTLED, avals_of, bind, traced_for
from reroll.loops.ragged.equations import converts_flags
from reroll.loops.ragged.groups import JoinedGroups
from reroll.verify.padding import PaddedStep
from reroll.verify.pictures import select_box, select_box_p
from reroll.verify.segments import JoinedStep, over_groups, over_groups_p, over_rows, over_rows_p

_WORTH_A_KERNEL = 1 << 16  # elements
_MAPS: dict[Any, Callable[..., Any]] = {over_rows_p: over_rows, over_groups_p: over_groups}


def as_program(
    jaxpr: ClosedJaxpr, steps: Sequence[PaddedStep | JaxprEqn], results: Sequence[Any], platform: str
) -> ClosedJaxpr:
    """A mask is one call, so that the loop pass has one node for it."""
    bodies: dict[Hashable, ClosedJaxpr] = {}
    eqns: list[JaxprEqn] = []

    def as_call(eqn: JaxprEqn, fn: Callable[..., Any]) -> JaxprEqn:
        key = fn, eqn.ctx, *eqn.params.items(), *[atom.aval for atom in eqn.invars[:2]]
        if key not in bodies:
            bodies[key] = _body(eqn, fn)
        return _as_call(eqn, bodies[key])

    cut = collections.Counter[int]()  # the elements in the windows of each array
    for step in steps:
        if isinstance(step, PaddedStep) and len(step.eqns) == 1 and step.eqns[0].primitive is P.slice:
            cut[id(step.operands[0].array)] += size_of(step.results[0].array)
    for step in steps:
        if not isinstance(step, PaddedStep):
            eqns.append(step)
            continue
        is_padded = bool(step.results) and step.results[0].array is not step.results[0].value
        is_masked = len(step.eqns) > 1
        for eqn in step.eqns:
            if eqn.primitive is select_box_p:
                eqn = as_call(eqn, _masked)
            elif (is_padded or is_masked) and converts_flags(eqn):
                eqn = as_call(eqn, _with_flags_hidden)
            elif is_masked and platform == "cpu" and _sums_along_rows(eqn):
                eqn = as_call(eqn, _row_sums)
            elif eqn.primitive is P.pad and platform == "cpu" and not step.traced:
                is_read_often = cut[id(eqn.outvars[0])] > max(_WORTH_A_KERNEL, size_of(eqn.outvars[0]))
                eqn = as_call(eqn, _stored) if is_read_often else eqn
            eqns.append(eqn)
    outvars = list(results)
    for at, (array, aval) in enumerate(zip(results, jaxpr.out_avals)):
        if array.aval != aval:  # it has the weak type of one of its pieces
            outvars[at] = Var(aval)
            params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
            eqns.append(_jax.equation(P.convert_element_type, [array], [outvars[at]], params, eqns[-1]))
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns, outvars=outvars), jaxpr.consts)


def as_joined_program(jaxpr: ClosedJaxpr, joined: JoinedGroups) -> ClosedJaxpr:
    eqns, tables = list[JaxprEqn](), dict(joined.tables)
    for step in joined.steps:
        if not isinstance(step, JoinedStep):
            eqns.append(step)
        elif step.eqn.primitive is P.stack and not variables(step.eqn.invars):
            (table,) = step.eqn.outvars
            tables[table] = np.array(read({}, step.eqn.invars), aval_of(table).dtype)
        elif (eqn := step.eqn).primitive in _MAPS:
            eqns.append(_as_call(eqn, _body(eqn, _mapped)))
        else:
            eqns.append(_as_call(eqn, _body(eqn, _with_flags_hidden)) if converts_flags(eqn) else eqn)
    constvars = [*jaxpr.jaxpr.constvars, *tables]
    old = jaxpr.jaxpr
    new = Jaxpr(constvars, old.invars, old.outvars, eqns, old.effects, old.debug_info)
    return ClosedJaxpr(new, [*jaxpr.consts, *tables.values()])


def _body(eqn: JaxprEqn, fn: Callable[..., Any]) -> ClosedJaxpr:
    settled = jax.named_scope(SETTLED)(fn)
    return traced_for(eqn, lambda *operands: [settled(eqn, *operands)])


def _as_call(eqn: JaxprEqn, body: ClosedJaxpr) -> JaxprEqn:
    return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": body})


def _mapped(eqn: JaxprEqn, *operands: Any) -> Any:
    return _MAPS[eqn.primitive](*operands, **eqn.params)


def _masked(eqn: JaxprEqn, *operands: Any) -> Any:
    return select_box(*operands, **eqn.params)


def _stored(eqn: JaxprEqn, *operands: Any) -> Any:
    """XLA would fuse a `pad` into the gather of its windows, and test the position of every element."""
    return lax.optimization_barrier(bind(eqn, operands)[0])


def _with_flags_hidden(eqn: JaxprEqn, *operands: Any) -> Any:
    """XLA makes a select of a product with flags, which drops NaNs. `Masks` made those that are due."""
    dtype = avals_of(eqn)[-1].dtype
    hidden = [jnp.where(x, x.astype(dtype), np.zeros((), dtype)) if x.dtype == bool else x for x in operands]
    return bind(eqn, hidden)[0]


def _sums_along_rows(eqn: JaxprEqn) -> bool:
    """Whether it is `matrix @ vector`. XLA would store the masked matrix for a product, and not for a sum."""
    if eqn.primitive is not P.dot_general or eqn.params["precision"] is not None:
        return False
    left, right, result = avals_of(eqn)
    batch = tuple(range(min(left.ndim, right.ndim) - 1))
    by_rows = eqn.params["dimension_numbers"] == (((left.ndim - 1,), (right.ndim - 1,)), (batch, batch))
    return by_rows and left.dtype == right.dtype == result.dtype and result.dtype in (np.float32, np.float64)


def _row_sums(_: JaxprEqn, *operands: Any) -> Any:
    vectors, matrices = sorted(operands, key=lambda operand: operand.ndim)
    last = matrices.ndim - 1
    spread = lax.broadcast_in_dim(vectors, matrices.shape, (*range(vectors.ndim - 1), last))
    return lax.reduce_sum(matrices * spread, (last,))
