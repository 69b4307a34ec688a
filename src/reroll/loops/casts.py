"""Finding the loops that cast one value to a narrower type on every iteration.

Rolled, `w.astype(bfloat16)` runs once, and a gradient taken afterwards would add up the iterations' parts
in bfloat16, where 256 + 1 is 256. JAX casts each part back first. So such a program is differentiated
with the casts left where they are: see `derivative.py`. `lax.reduce_precision` counts as a cast, since
its gradient rounds too.
"""

import dataclasses
import functools

import jax.numpy as jnp

from reroll.loops.dataflow import Family, Graph
from reroll.loops.ops import Op, Type


def repeated_casts(graph: Graph, same: list[int]) -> list[int]:
    """The nodes of each family in which several narrow equal values."""
    narrowing = {op for op in set(graph.ops) if op and op.load.narrows and op.shareable}
    nodes = [node for node in graph.nodes if graph.ops[node] in narrowing] if narrowing else []
    is_wide = functools.cache(_may_narrow)
    first: dict[tuple[Family, int], int] = {}
    repeating = set()
    for node in nodes:
        family = graph.families[node]
        for arg in graph.args[node]:
            is_cast = arg not in graph.constants and is_wide(graph.ops[node], graph.types[arg])
            if is_cast and first.setdefault((family, same[arg]), node) != node:
                repeating.add(family)
    return [node for node in nodes if graph.families[node] in repeating]


def _may_narrow(op: Op, kind: Type) -> bool:
    rounds = op.load.rounds and kind.holds(jnp.inexact)
    return rounds or any(made.is_narrower_than(kind) for made in op.load.narrows)


def keep_in_place(graph: Graph, nodes: list[int]) -> None:
    """Have `nodes` neither shared nor batched."""
    unshared = functools.cache(functools.partial(dataclasses.replace, pure=False, shareable=False))
    for node in nodes:
        graph.ops[node] = unshared(graph.ops[node])
