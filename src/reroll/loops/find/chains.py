"""Recurrences that need no loop: exact accumulations, and fills of an array."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from reroll.loops.dataflow import Graph
from reroll.loops.ops import Primitive, Write
from reroll.loops.plan import Fill, Reduce
from reroll.loops.rules import EXACT_FOR_FLOATS, REDUCIBLE, SUMS


def as_chain(graph: Graph, nodes: Sequence[int], reorder_sums: bool) -> Reduce | Fill | None:
    op = graph.ops[nodes[0]]
    if any(graph.ops[node] is not op for node in nodes) or (graph.uses[nodes[:-1]] != 1).any():
        return None
    if type(op) is Write:
        return _as_fill(graph, nodes, op)
    if type(op) is Primitive and op.pure and op.name in REDUCIBLE:
        return _as_reduce(graph, nodes, op, reorder_sums)
    return None


def _as_reduce(graph: Graph, nodes: Sequence[int], op: Primitive, reorder_sums: bool) -> Reduce | None:
    kind = op.results[0]
    exact = not kind.holds(jnp.inexact) or (op.name in EXACT_FOR_FLOATS and kind.holds(jnp.floating))
    if not (exact or (reorder_sums and op.name in SUMS)):
        return None
    if any(graph.types[arg] is not kind for arg in graph.args[nodes[0]]):
        return None
    side = 0 if op.name == "sub" or graph.args[nodes[1]][0] == nodes[0] else 1
    if any(graph.args[node][side] != previous for previous, node in itertools.pairwise(nodes)):
        return None
    return Reduce(list(nodes), graph.args[nodes[0]][side], [graph.args[node][1 - side] for node in nodes])


def _as_fill(graph: Graph, nodes: Sequence[int], op: Write) -> Fill | None:
    if not op.axes or any(graph.args[node][0] != previous for previous, node in itertools.pairwise(nodes)):
        return None
    starts = graph.table(start for node in nodes for start in graph.args[node][2:])
    if starts is None:
        return None
    starts = starts.reshape(len(nodes), -1)
    cells, offsets = np.divmod(starts - starts.min(axis=0), [op.sizes[axis] for axis in op.axes])
    apart = not offsets.any() and len(set(map(tuple, cells.tolist()))) == len(nodes)
    return Fill(list(nodes)) if apart else None
