"""The jaxprs nested inside an equation: reading them, counting them and swapping them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, primitives

from reroll import _jax
from reroll.ir.primitives import FACTS, P, call_of, is_compiled_apart
from reroll.ir.survey import call_positions, calls_in, examples_in

JAXPRS = Jaxpr, ClosedJaxpr


class Repeating:
    """A parameter whose bodies stand for their unrolling."""

    def repeats(self) -> Iterator[tuple[ClosedJaxpr, int]]:
        """Each body, and how often it runs."""
        raise NotImplementedError

    def wiring(self) -> tuple[Any, ...]:
        """All but the bodies that decides what it does when it runs: data, in tuples."""
        raise NotImplementedError

    def with_leading_inputs(self, bodies: Sequence[ClosedJaxpr], avals: Sequence[Any]) -> "Repeating":
        """With `bodies`, which first take what its equation then takes first. It is only fit to be run."""
        raise NotImplementedError


def bodies_of(eqn: JaxprEqn) -> Iterator[Any]:
    """Every jaxpr among the parameters of `eqn`, closed or not."""
    # The other parameters of a `jit` have an item for each operand.
    for value in (eqn.params["jaxpr"],) if eqn.primitive is P.jit else eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, JAXPRS):
                yield item
            elif isinstance(item, Repeating):
                yield from (body for body, _ in item.repeats())


def distinct_bodies(jaxpr: Any) -> Iterator[Any]:
    """`jaxpr` and the bodies of the calls in it, each once."""
    seen, pending = set(), [jaxpr]
    while pending:
        if id((body := pending.pop()).eqns) not in seen:
            seen.add(id(body.eqns))
            yield body
            pending += [one for eqn in calls_in(body) if eqn.primitive not in FACTS for one in bodies_of(eqn)]


def distinct_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Those of `jaxpr` and of the calls in it, with each body gone through once."""
    return (eqn for body in distinct_bodies(jaxpr) for eqn in body.eqns)


def distinct_examples(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Enough of `distinct_equations` to answer a question about primitives and types."""
    return (eqn for body in distinct_bodies(jaxpr) for eqn in examples_in(body))


def as_plain_call(eqn: JaxprEqn) -> JaxprEqn:
    """`eqn` without its custom derivative rule, if it has one. Running it never consults the rule."""
    if eqn.primitive not in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        return eqn
    body = _jax.as_closed(eqn.params["call_jaxpr"])
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})


def count_equations(jaxpr: Any, known: dict[int, int] | None = None) -> int:
    """The equations of `jaxpr`, with a nested body counted each time that XLA compiles it."""
    known = {} if known is None else known
    if id(jaxpr) not in known:
        calls = {id(eqn.params["jaxpr"] if is_compiled_apart(eqn) else eqn): eqn for eqn in calls_in(jaxpr)}
        known[id(jaxpr)] = len(jaxpr.eqns) + sum(count_inside(eqn, known) for eqn in calls.values())
    return known[id(jaxpr)]


def count_inside(eqn: JaxprEqn, known: dict[int, int] | None = None) -> int:
    """The equations in the bodies of `eqn`. A tape counts as unrolled."""
    tape = eqn.params.get("tape")
    bodies = tape.repeats() if isinstance(tape, Repeating) else ((body, 1) for body in bodies_of(eqn))
    return sum(count * count_equations(body, known) for body, count in bodies)


def map_bodies(eqn: JaxprEqn, rewrite: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """`eqn` with `rewrite` applied to each body; `eqn` itself if none changed.

    Several primitives reject a body that has constants, so `rewrite` must not add any.
    """

    def one(body: Any) -> Any:
        if body is None:
            return None
        if isinstance(body, tuple):
            items = tuple(map(one, body))
            return (
                body
                if all(new is old for new, old in zip(items, body))
                else getattr(body, "_make", tuple)(items)
            )
        closed = _jax.as_closed(body)
        rewritten = rewrite(closed)
        if rewritten is closed:
            return body
        return rewritten if isinstance(body, ClosedJaxpr) else rewritten.jaxpr

    bodies = {name: one(eqn.params[name]) for name in call_of(eqn).bodies}
    if all(body is eqn.params[name] for name, body in bodies.items()):
        return eqn
    return eqn.replace(params=eqn.params | bodies)


def map_equations(jaxpr: ClosedJaxpr, rewrite: Callable[[JaxprEqn], JaxprEqn]) -> ClosedJaxpr:
    """`jaxpr` with `rewrite` applied to each equation; `jaxpr` itself if none changed."""
    eqns = list(map(rewrite, jaxpr.eqns))
    return jaxpr if all(map(operator.is_, eqns, jaxpr.eqns)) else _jax.with_equations(jaxpr, eqns)


def map_calls(jaxpr: ClosedJaxpr, rewrite: Callable[[JaxprEqn], JaxprEqn]) -> ClosedJaxpr:
    """As `map_equations`, for a `rewrite` that changes only equations with bodies."""
    eqns = jaxpr.eqns
    changed = {at: new for at in call_positions(jaxpr) if (new := rewrite(eqns[at])) is not eqns[at]}
    return _jax.with_equations(jaxpr, list(map(changed.get, range(len(eqns)), eqns))) if changed else jaxpr


def stated_shardings(jaxpr: Any) -> Iterator[Any]:
    """The shardings that its equations name, and other values of the parameters that may hold one."""
    for eqn in distinct_equations(jaxpr):
        if eqn.params:
            yield eqn.params.get("sharding")
        if eqn.primitive not in FACTS:
            for name in ("in_shardings", "out_shardings", "devices"):
                yield from eqn.params.get(name) or ()
