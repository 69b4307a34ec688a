"""Keeping the derivative of a loop that casts one value to a narrower type on every iteration.

Rolled, `w.astype(bfloat16)` runs once, and a gradient taken afterwards would add up the iterations' parts
in bfloat16, where 256 + 1 is 256. JAX casts each part back first. So such a program is differentiated
with the casts left where they are: rolled a second time if that is safe and cheap, or else as traced.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from reroll import _jax
from reroll.loops.dataflow import Family, Graph

_MOST_STORED = 1 << 20  # bytes


def repeated_casts(graph: Graph, same: list[int]) -> list[int]:
    """The nodes of each family in which several narrow equal values."""
    narrowing = {op for op in set(graph.ops) if op and op.load.narrows and op.shareable}
    nodes = [node for node in graph.nodes if graph.ops[node] in narrowing] if narrowing else []
    is_wide = functools.cache(lambda op, kind: any(made.is_narrower_than(kind) for made in op.load.narrows))
    first: dict[tuple[Family, int], int] = {}
    repeating = set()
    for node in nodes:
        family = graph.families[node]
        for arg in graph.args[node]:
            is_cast = arg not in graph.constants and is_wide(graph.ops[node], graph.types[arg])
            if is_cast and first.setdefault((family, same[arg]), node) != node:
                repeating.add(family)
    return [node for node in nodes if graph.families[node] in repeating]


def keep_in_place(graph: Graph, nodes: list[int]) -> None:
    """Have `nodes` neither shared nor batched."""
    unshared = functools.cache(functools.partial(dataclasses.replace, pure=False, shareable=False))
    for node in nodes:
        graph.ops[node] = unshared(graph.ops[node])


def with_exact_derivative(
    rolled: ClosedJaxpr, traced: ClosedJaxpr, with_casts_kept: Callable[[], ClosedJaxpr], cast_bytes: int
) -> ClosedJaxpr:
    """A program that runs as `rolled`, and has the derivative of `traced`."""
    if traced.effects or _jax.uses_refs(traced) or any(isinstance(c, jax.core.Tracer) for c in traced.consts):
        return with_casts_kept()  # a custom rule cannot stand for these
    # A gradient of `scan` either stores every iteration's cast, or shares them, which spoils the next one.
    may_roll = not _jax.SCAN_HOISTS_INVARIANTS and cast_bytes <= _MOST_STORED
    exact = functools.cache(with_casts_kept) if may_roll else lambda: traced

    @jax.custom_jvp
    def with_casts_shared(*args: Any) -> list[Any]:
        return jaxpr_as_fun(rolled)(*args)

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        both, moved = _jax.jvp_jaxpr(exact(), moving, False)
        values = iter(jaxpr_as_fun(both)(*primals, *itertools.compress(tangents, moving)))
        results = list(itertools.islice(values, len(moved)))
        zeros = (SymbolicZero(aval.to_tangent_aval()) for aval in rolled.out_avals)
        return results, [next(values) if moves else zero for moves, zero in zip(moved, zeros)]

    with_casts_shared.defjvp(rule, symbolic_zeros=True)
    return _jax.retrace(with_casts_shared, rolled, enclose_constants=False)
