"""Interning: which equations are the same operation, and which abstract values the same type."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from reroll import _jax
from reroll.ir.bodies import bodies_of
from reroll.ir.keys import CONSTANTS, RESULTS, Identities, ValueAt
from reroll.ir.lift import block_starts
from reroll.ir.primitives import PLAIN_PARAMS, P, call_of, facts_of, outlined_p, trips_of
from reroll.loops.graph import INDEX, PrimitiveOp, ValueType
from reroll.targets.costs import OpCost, cost_of

_PLAIN_PARAMS = PLAIN_PARAMS | {P.jit}
_LARGEST_CONSTANT = 1 << 16  # bytes; a bigger one is compared by identity


@dataclass(frozen=True, slots=True)
class InnerValue:
    """A value inside a body that could be passed in from outside."""

    site: ValueAt
    kind: ValueType
    array: np.ndarray
    bits: bytes


@dataclass(frozen=True, eq=False, slots=True)
class BodySummary:
    """A body, apart from the values in it that may vary between iterations."""

    token: int
    inner: tuple[InnerValue, ...]
    cost: OpCost
    pure: bool
    shareable: bool


Described = tuple[PrimitiveOp, tuple[InnerValue, ...]]


def as_constant(value: Any, kind: ValueType) -> np.ndarray | None:
    """The contents of a jaxpr's constant, if they are known, small and cheap to get."""
    if not kind.stackable or kind.nbytes > _LARGEST_CONSTANT or kind.holds(jax.dtypes.extended):
        return None
    if isinstance(value, jax.core.Tracer) or not kind.aval.sharding.mesh.empty:
        return None
    if isinstance(value, jax.Array) and value.committed:
        return None
    return np.asarray(value, kind.aval.dtype)


class Interner:
    def __init__(self) -> None:
        self._types: dict[Any, ValueType] = {INDEX.aval: INDEX}
        self._quick: dict[Hashable, tuple[Described, Any]] = {}
        self._ops: dict[Hashable, PrimitiveOp] = {}
        self._summaries: dict[int, tuple[BodySummary, Any]] = {}
        self._tokens: dict[Hashable, int] = {}
        self._identities = Identities(self._exact)

    def type_of(self, aval: Any) -> ValueType:
        kind = self._types.get(aval)
        if kind is None:
            strong = aval.update(weak_type=False) if type(aval) is jax.core.ShapedArray else aval
            kind = self._types[aval] = self._types[strong] = self._types.get(strong) or ValueType.of(strong)
        return kind

    def describe(self, eqn: JaxprEqn, operands: Sequence[ValueType]) -> Described:
        """The operation that `eqn` applies, and the values inside its bodies."""
        if eqn.primitive is outlined_p:  # it was judged better than a loop, so it is unlike any other
            results = tuple(self.type_of(var.aval) for var in eqn.outvars)
            return PrimitiveOp(results, OpCost(kernels=1), False, primitive=outlined_p, shareable=False), ()
        # Any parameters are equal to themselves, as when a body is read for each of its calls.
        params = eqn.params.items() if eqn.primitive in _PLAIN_PARAMS else (id(eqn.params),)
        key = eqn.primitive, eqn.ctx, *operands, *params
        known = self._quick.get(key)
        if known is None:
            known = self._quick[key] = self._describe(eqn, operands), eqn.params
        return known[0]

    def _describe(self, eqn: JaxprEqn, operands: Sequence[ValueType]) -> Described:
        call, inner = call_of(eqn), list[InnerValue]()
        tokens: list[Hashable] = [eqn.primitive, eqn.ctx, *operands]
        for key, value in sorted(eqn.params.items()):
            if call.lifts and key in call.bodies:
                summaries = [self.summary(body) for body in (value if key == "branches" else (value,))]
                tokens += key, *[summary.token for summary in summaries]
                inner += [item for summary in summaries for item in summary.inner]
            elif not call.ignores(key) and not (eqn.primitive is P.jit and key == "name"):
                tokens += key, self._identities.key(value, eqn)
        results = tuple(self.type_of(var.aval) for var in eqn.outvars)
        distinct, sharing = _without_repeats(inner)
        token = *tokens, results, sharing
        if token not in self._ops:
            self._ops[token] = self._new_op(eqn, operands, results)
        return self._ops[token], distinct

    def _new_op(
        self, eqn: JaxprEqn, operands: Sequence[ValueType], results: tuple[ValueType, ...]
    ) -> PrimitiveOp:
        facts, call = facts_of(eqn), call_of(eqn)
        bodies = [] if facts.pure else [self.summary(body) for body in bodies_of(eqn)]
        if bodies:
            largest = max((kind.nbytes for kind in results), default=0)
            parts = [OpCost(largest=largest), *[body.cost for body in bodies]]
            cost = OpCost.total(parts, times=trips_of(eqn) if eqn.primitive is P.scan else 1)
        else:
            cost = cost_of(eqn, operands, results)
        pure = facts.pure or (call.pure and all(body.pure for body in bodies))
        pure = pure and not eqn.effects and all(map(_batches_exactly, (*operands, *results)))
        known = facts.shareable or call.shareable
        shareable = known and not eqn.effects and all(body.shareable for body in bodies)
        return PrimitiveOp(
            results, cost, pure, bool(eqn.effects), primitive=eqn.primitive, shareable=shareable
        )

    def summary(self, body: Any) -> BodySummary:
        if id(body) not in self._summaries:
            self._summaries[id(body)] = self._read_summary(body), body
        return self._summaries[id(body)][0]

    def _read_summary(self, body: Any) -> BodySummary:
        closed, type_of = _jax.as_closed(body), self.type_of
        binders = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        numbers = {var: number for number, var in enumerate(binders)}
        tokens: list[Hashable] = [len(closed.consts), *[type_of(var.aval) for var in binders]]
        inner, ops = list[InnerValue](), list[PrimitiveOp]()

        def token_of(index: int, position: int, kind: ValueType, value: Any) -> Hashable:
            if (array := as_constant(value, kind)) is None:
                is_number = not kind.shape and not isinstance(value, jax.Array)
                return kind, np.asarray(value).tobytes() if is_number else id(value)
            inner.append(InnerValue((id(body), index, position), kind, array, array.tobytes()))
            return kind

        def use(index: int, atoms: Sequence[Any]) -> Hashable:
            return tuple(
                token_of(index, position, type_of(atom.aval), atom.val)
                if type(atom) is Literal
                else numbers[atom]
                for position, atom in enumerate(atoms)
            )

        for position, (var, const) in enumerate(zip(binders, closed.consts)):
            tokens.append(token_of(CONSTANTS, position, type_of(var.aval), const))
        for index, eqn in enumerate(closed.jaxpr.eqns):
            op, nested = self.describe(eqn, [type_of(atom.aval) for atom in eqn.invars])
            ops.append(op)
            if starts := block_starts(eqn):
                moving = enumerate(starts, len(eqn.invars))
                tokens += (
                    op.primitive,
                    op.results,
                    *[token_of(index, at, INDEX, start) for at, start in moving],
                )
            else:
                tokens.append(op)
            inner += nested
            tokens.append(use(index, eqn.invars))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        tokens.append(use(RESULTS, closed.jaxpr.outvars))
        distinct, sharing = _without_repeats(inner)
        token = self._tokens.setdefault((*tokens, sharing), len(self._tokens))
        pure, shareable = all(op.pure for op in ops), all(op.shareable for op in ops)
        return BodySummary(token, distinct, OpCost.total([op.cost for op in ops]), pure, shareable)

    def _exact(self, body: Any) -> Hashable:
        summary = self.summary(body)
        return summary.token, *[item.bits for item in summary.inner]


def _without_repeats(inner: list[InnerValue]) -> tuple[tuple[InnerValue, ...], tuple[int, ...]]:
    """A body that is called twice has its values listed once. Equal bodies must agree on which those are."""
    distinct = {item.site: item for item in inner}
    numbers = {site: number for number, site in enumerate(distinct)}
    return tuple(distinct.values()), tuple([numbers[item.site] for item in inner])


def _batches_exactly(kind: ValueType) -> bool:
    """Only threefry keys give the same numbers under `vmap`."""
    return kind.stackable and (not kind.holds(jax.dtypes.extended) or str(kind.aval.dtype) == "key<fry>")
