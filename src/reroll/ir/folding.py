"""The work that XLA folds away in the unrolled program, where it sees constants and broadcasts.

It drops the side of a select that a constant rejects, and does elementwise work before a broadcast.
"""

import itertools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from reroll.ir.bodies import bodies_of, distinct_examples
from reroll.ir.demand import SMALLEST, computes_on_arrays
from reroll.ir.flat import size_of
from reroll.ir.primitives import PLAIN_PARAMS, P, call_of, facts_of, multiplications, trips_of
from reroll.ir.survey import first_alike

_MOST_REREAD = 100_000  # equations, in bodies that are called with other constants each time
_KNOWN_BY_TYPES = PLAIN_PARAMS - {P.dot_general}  # their parameters say nothing more about their work
_OPERATORS = "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "and_", "or_"
_ON_INTEGERS: dict[Any, Any] = {
    **{getattr(P, name): getattr(operator, name) for name in _OPERATORS},
    P.rem: lambda number, divisor: number % divisor if divisor else None,
    P.not_: lambda flag: {0: 1, 1: 0}.get(flag),
    **dict.fromkeys(P("convert_element_type broadcast_in_dim"), int),
}


class _Known(NamedTuple):
    distinct: int  # elements, of which the array is a broadcast
    value: int | None = None


class Work(NamedTuple):
    total: float
    rejected: float = 0  # of it, on a side of a select that is not taken
    repeated: float = 0  # of the rest, on copies of one element


class _Folded(NamedTuple):
    results: list[_Known | None]
    needs: list[bool]  # for each operand
    work: Work


class Folding:
    def __init__(self, program: ClosedJaxpr) -> None:
        self.folded: dict[Var, Work] = {}  # by an equation's first result, where some of its work is spared
        self._readings: dict[Hashable, _Folded] = {}
        self._reread = 0
        if any(map(_may_fold, distinct_examples(program))) and computes_on_arrays(program):
            self._body(program, ())

    def _body(self, body: Any, given: tuple[_Known | None, ...]) -> _Folded:
        key = id(body), given if any(given) and self._reread < _MOST_REREAD else ()
        if key not in self._readings:
            self._reread += len(body.eqns) if key[1] else 0
            self._readings[key] = self._read(getattr(body, "jaxpr", body), key[1])
        return self._readings[key]

    def _read(self, jaxpr: Any, given: tuple[_Known | None, ...]) -> _Folded:
        known, readings = dict(zip(jaxpr.invars, given)), list[_Folded]()

        def of(atoms: Any) -> list[_Known | None]:
            return [_literal(atom) if type(atom) is Literal else known.get(atom) for atom in atoms]

        alike: dict[Hashable, _Folded] = {}
        for eqn, first in zip(jaxpr.eqns, first_alike(jaxpr)):
            operands = of(eqn.invars)
            if (key := (first, *operands)) not in alike or eqn.primitive not in _KNOWN_BY_TYPES:
                alike[key] = self._equation(eqn, operands)
            readings.append(reading := alike[key])
            if any(reading.results):
                known.update(zip(eqn.outvars, reading.results))
        needed, works = {id(atom) for atom in jaxpr.outvars}, [Work(0)]
        for eqn, (_, needs, work) in zip(reversed(jaxpr.eqns), reversed(readings)):
            if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
                needed.update(map(id, itertools.compress(eqn.invars, needs)))
            else:
                work = Work(work.total, rejected=work.total)
            if eqn.outvars and (work.rejected or work.repeated):
                self.folded[eqn.outvars[0]] = work
            works.append(work)
        needs = [id(var) in needed for var in jaxpr.invars]
        return _Folded(of(jaxpr.outvars), needs, Work(*map(sum, zip(*works))))

    def _equation(self, eqn: JaxprEqn, operands: list[_Known | None]) -> _Folded:
        facts, needs = facts_of(eqn), [True] * len(operands)
        if not facts.pure and (bodies := list(bodies_of(eqn))):
            if call_of(eqn).inlines:
                return self._body(bodies[0], tuple(operands))
            total = trips_of(eqn) * sum(self._body(body, ()).work.total for body in bodies)
            return _Folded([], needs, Work(total))
        size = size_of(eqn.outvars[0]) if eqn.outvars else 0
        if not facts.fusible:
            size = max([size, *map(size_of, eqn.invars)])
            size += multiplications(eqn) // 8 if eqn.primitive is P.dot_general else 0
        work = Work(facts.work * size)
        if eqn.primitive is P.select_n and operands[0] and operands[0].value in range(len(operands) - 1):
            taken = 1 + (operands[0].value or 0)
            return _Folded([operands[taken]], [at == taken for at in range(len(operands))], work)
        values = [operand and operand.value for operand in operands]
        compute = None if None in values else _ON_INTEGERS.get(eqn.primitive)
        value = compute(*values) if compute else None
        broadcasts = eqn.primitive is P.broadcast_in_dim
        if value is not None and abs(value) < 1 << 31:
            known = _Known(1, value)
        elif size >= SMALLEST and (facts.elementwise or broadcasts):
            counts = {one.distinct if one else size_of(atom) for one, atom in zip(operands, eqn.invars)} - {1}
            known = _Known(size if len(counts) > 1 else max(counts, default=1))
        else:
            return _Folded([], needs, work)
        if size >= SMALLEST and not broadcasts:
            work = Work(work.total, repeated=facts.work * (size - known.distinct))
        return _Folded([None if known == (size, None) else known], needs, work)


def _may_fold(eqn: JaxprEqn) -> bool:
    is_broadcast = eqn.primitive is P.broadcast_in_dim
    return eqn.primitive is P.select_n or (is_broadcast and size_of(eqn.outvars[0]) >= SMALLEST)


def _literal(atom: Any) -> _Known | None:
    is_integer = isinstance(atom.aval.dtype, np.dtype) and atom.aval.dtype.kind in "biu"
    return _Known(1, int(atom.val)) if is_integer and not atom.aval.shape else None
