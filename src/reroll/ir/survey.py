"""What one walk over a jaxpr tells every pass, so that no prefilter has to walk it again.

A long program has few kinds of equation, and few calls. The surveys hold positions, and keep nothing alive.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn

from reroll.ir.primitives import FACTS, SCATTERS

T = TypeVar("T")

_WITHOUT_BODIES = FACTS.keys() - SCATTERS


def _per_jaxpr(survey: Callable[[Any], T]) -> Callable[[Any], T]:
    known: weakref.WeakKeyDictionary[Any, T] = weakref.WeakKeyDictionary()

    @functools.wraps(survey)
    def remembered(body: Any) -> T:
        jaxpr = getattr(body, "jaxpr", body)
        if (found := known.get(jaxpr)) is None:
            found = known[jaxpr] = survey(jaxpr)
        return found

    return remembered


@_per_jaxpr
def call_positions(jaxpr: Any) -> list[int]:
    """Where the equations stand that may have bodies, or of which nothing is known."""
    return [at for at, eqn in enumerate(jaxpr.eqns) if eqn.primitive not in _WITHOUT_BODIES]


def calls_in(jaxpr: Any) -> list[JaxprEqn]:
    return list(map(jaxpr.eqns.__getitem__, call_positions(jaxpr)))


@_per_jaxpr
def first_alike(jaxpr: Any) -> list[int]:
    """For each equation, the position of the first with its primitive, context and types."""
    kinds = (
        (eqn.primitive, eqn.ctx, len(eqn.invars), *[atom.aval for atom in (*eqn.invars, *eqn.outvars)])
        for eqn in jaxpr.eqns
    )
    return list(map(dict[Any, int]().setdefault, kinds, itertools.count()))


@_per_jaxpr
def _example_positions(jaxpr: Any) -> list[int]:
    return list(dict.fromkeys(first_alike(jaxpr)))


def examples_in(jaxpr: Any) -> list[JaxprEqn]:
    """One of each kind of equation, in order. Its parameters say nothing about those of the others."""
    return list(map(jaxpr.eqns.__getitem__, _example_positions(jaxpr)))


@_per_jaxpr
def scope_names(jaxpr: Any) -> set[str]:
    return set(map(str, {scope.name for eqn in jaxpr.eqns for scope in eqn.source_info.name_stack.stack}))
