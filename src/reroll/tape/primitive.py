"""A tape as one equation, and the unrolled program for whatever cannot take that."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from reroll import _jax
from reroll._jax import tapes, transforming
from reroll._jax.sandbox import CAPTURING
from reroll._jax.transforming import UnrollError
from reroll.ir.bodies import JAXPRS
from reroll.ir.primitives import PLAIN_PARAMS
from reroll.ir.splice import Replacement, splice, traced_for
from reroll.options import Mark
from reroll.tape.model import Body, Queue, Tape, unrolled

T = TypeVar("T")


class _TapePrimitive(Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        def rolled() -> Any:
            if not tapes.copes(trace) or not all(map(transforming.is_plain, set(avals))):
                raise UnrollError("an unknown interpreter, or a mesh")
            return Primitive.bind_with_trace(self, trace, args, avals, params)

        def step_by_step() -> Any:
            with tapes.within(trace):
                return run_as_traced(*args, **params)

        _shield()
        return or_unrolled(rolled, step_by_step)

    def is_high(self, *_: Any, tape: Tape) -> bool:  # type: ignore[override]
        return any(transforming.is_high(body.jaxpr) for body in tape.bodies)

    def to_lojax(self, *operands: Any, tape: Tape) -> Any:
        def basic(body: Body) -> Body:
            jaxpr = _jax.in_basic_primitives(body.jaxpr)
            return replace(body, jaxpr=_jax.with_constants_enclosed(jaxpr) if jaxpr.consts else jaxpr)

        return self.bind(*operands, tape=replace(tape, bodies=tuple(map(basic, tape.bodies))))


tape_p = _TapePrimitive("tape")


def run(tape: Tape, given: Sequence[Any], sources: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """As `unrolled`, under any transformation."""
    return grouped(tape_p.bind(*flat(given, sources, tape.sources), tape=tape), len(tape.kept), tape.sinks)


def flat(registers: Iterable[Any], rows: Sequence[Any], queues: Sequence[Queue]) -> list[Any]:
    """The operands or the results of the equation."""
    parts = (each if queue.apart else [each] for queue, each in zip(queues, rows))
    return [*registers, *itertools.chain.from_iterable(parts)]


def grouped(values: Sequence[Any], registers: int, queues: Sequence[Queue]) -> tuple[list[Any], list[Any]]:
    """The inverse of `flat`."""
    rest = iter(values[registers:])
    rows = [list(itertools.islice(rest, queue.rows)) if queue.apart else next(rest) for queue in queues]
    return list(values[:registers]), rows


def run_unrolled(*operands: Any, tape: Tape) -> list[Any]:
    return flat(*unrolled(tape, *grouped(operands, len(tape.given), tape.sources)), tape.sinks)


def run_as_traced(*operands: Any, tape: Tape) -> list[Any]:
    """`run_unrolled` for a transformation: residuals are made again, so that each is an array of its own."""
    return flat(*_as_traced(tape, operands, ()), tape.sinks)


def _as_traced(tape: Tape, operands: Sequence[Any], loose: Collection[int]) -> tuple[list[Any], list[Any]]:
    """The `loose` sinks are given as lists."""

    def apart(queues: Sequence[Queue], chosen: Collection[int]) -> tuple[Queue, ...]:
        return tuple(replace(queue, apart=True) if at in chosen else queue for at, queue in enumerate(queues))

    given, sources = grouped(operands, len(tape.given), tape.sources)
    if producer := tape.producer:
        _, made = _as_traced(producer.tape, [operands[at] for at in producer.span], producer.sinks.values())
        for source, sink in producer.sinks.items():
            sources[source] = made[sink]
        tape = replace(tape, sources=apart(tape.sources, producer.sinks))
    return unrolled(replace(tape, sinks=apart(tape.sinks, loose)), given, sources)


def unrolling_of(eqn: JaxprEqn) -> ClosedJaxpr:
    return traced_for(eqn, functools.partial(run_as_traced, **eqn.params))


def or_unrolled(rolled: Callable[[], T], step_by_step: Callable[[], T]) -> T:
    """If the fault is the program's, the second raises it as JAX does."""
    failure = None
    try:
        return rolled()
    except UnrollError:
        pass
    except Exception as error:
        failure = error
    result = step_by_step()
    if failure is not None:
        with CAPTURING.guard():
            raise failure
    return result


# --- Tapes inside a jaxpr ---

# For each jaxpr and each value of `everywhere`, its unrolling, or None if that is the jaxpr itself.
_unrollings: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()


@functools.cache
def _shield() -> None:
    tapes.shield(without_tapes)


def without_tapes(value: Any, everywhere: bool = True) -> Any:
    """A jaxpr or another parameter, with its tapes unrolled: all of them, or those in marked functions."""
    if isinstance(value, tuple):
        items = [without_tapes(item, everywhere) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    if not isinstance(value, JAXPRS):
        return value
    known = _unrollings.setdefault(value, {})
    if everywhere not in known:
        known[everywhere] = _unrolled_in(value, everywhere)
    return value if known[everywhere] is None else known[everywhere]


def _unrolled_in(jaxpr: Any, everywhere: bool) -> Any:
    def one(eqn: JaxprEqn) -> Replacement:
        if eqn.primitive in PLAIN_PARAMS:
            return eqn
        if eqn.primitive is tape_p and everywhere:
            return without_tapes(unrolling_of(eqn))
        inside = everywhere or isinstance(eqn.params.get("name"), Mark)
        params = {name: without_tapes(value, inside) for name, value in eqn.params.items()}
        return (
            eqn
            if all(map(operator.is_, params.values(), eqn.params.values()))
            else eqn.replace(params=params)
        )

    bare = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
    closed = _jax.new_jaxpr("tape", [*bare.constvars, *bare.invars], bare.eqns, bare.outvars)
    if (changed := splice(closed, one)) is closed:
        return None
    new = bare.replace(eqns=changed.eqns, outvars=changed.jaxpr.outvars)
    return new if bare is jaxpr else ClosedJaxpr(new, jaxpr.consts)


@tape_p.def_abstract_eval
def _result_types(*_: Any, tape: Tape) -> list[Any]:
    rows = [[q.aval] * q.rows if q.apart else _jax.type_of_rows(q.aval, q.rows) for q in tape.sinks]
    return flat((tape.registers[register] for register in tape.kept), rows, tape.sinks)
