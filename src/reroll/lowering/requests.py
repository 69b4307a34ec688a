"""What the marks in a program ask for. This needs none of the passes, which most programs never meet."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll.ir.bodies import bodies_of
from reroll.ir.primitives import FACTS, P
from reroll.ir.survey import calls_in
from reroll.options import Mark, Options, OwnOptions, disabled

DEFAULTS = Options()


def is_limited(name: str) -> bool:
    return isinstance(name, Mark) and name.options.memory_limit is not None and not disabled()


def asks_for_reroll(jaxpr: ClosedJaxpr) -> bool:
    return next(_requests(jaxpr, set()), None) is not None


def smallest_limit(jaxpr: ClosedJaxpr, options: Options | None) -> int | None:
    requests = [options or DEFAULTS, *_requests(jaxpr, set())]
    return min(filter(None, (request.memory_limit for request in requests)), default=None)


def deferring(jaxpr: ClosedJaxpr, options: Options) -> Options:
    """`options`, less what would overrule a function in `jaxpr`. The passes look inside calls."""
    if not any(isinstance(each, OwnOptions) for each in tuple(Mark.issued)):
        return options
    every = [options, *(each for each in _requests(jaxpr, set()) if isinstance(each, OwnOptions))]
    return dataclasses.replace(
        options,
        optimize=min((each.optimize for each in every), key=["run", "balanced", "compile"].index),
        reorder_sums=all(each.reorder_sums for each in every),
    )


def _requests(jaxpr: Any, seen: set[int]) -> Iterator[Options]:
    seen.add(id(jaxpr))
    scopes = (scope for eqn in jaxpr.eqns for scope in eqn.source_info.name_stack.stack)
    for eqn in jaxpr.eqns if any(isinstance(scope.name, Mark) for scope in scopes) else calls_in(jaxpr):
        if eqn.primitive in FACTS and not eqn.source_info.name_stack.stack:
            continue
        yield from filter(None, (call_request(eqn), scope_request(eqn)))
        for body in bodies_of(eqn):
            if id(body) not in seen:
                yield from _requests(body, seen)


def call_request(eqn: JaxprEqn) -> Options | None:
    name = eqn.params.get("name")
    return name.options if isinstance(name, Mark) and eqn.primitive is P.jit else None


def scope_request(eqn: JaxprEqn) -> Options | None:
    """That of the innermost `reroll.roll` around `eqn` which asks for more than the defaults."""
    found = None
    for scope in eqn.source_info.name_stack.stack:
        if isinstance(scope.name, Mark):
            found = resolved(scope.name.options, found)
    return found


def resolved(asked: Options | None, around: Options | None) -> Options | None:
    """A function that was given no options takes those of its caller."""
    return around if asked is None or (around is not None and asked == DEFAULTS) else asked
