"""Splitting a batch by the arrays that its operands are rows of, so that none need be joined.

An optimizer applies one line to every leaf. The leaves of one shape may be rows of several arrays.
"""

import collections
from collections.abc import Hashable

from reroll.loops.dataflow import FEWEST_REPEATS, NOBODY, Graph
from reroll.loops.ops import Read
from reroll.loops.plan import is_join

_MOST_PARTS = 32
_SMALLEST_ROW = 1024  # bytes; joining smaller rows costs less than compiling each part


class Splitter:
    """Batches must be given in an order in which they can run."""

    def __init__(self, graph: Graph, always: bool) -> None:
        self._graph, self._always = graph, always
        self._parts: dict[int, Hashable] = {}  # by node, where its family was split
        self._sizes = collections.Counter(map(graph.families.__getitem__, graph.nodes))

    def split(self, nodes: list[int]) -> list[list[int]]:
        graph = self._graph
        if is_join(graph, nodes[0]):
            # Each may only be putting the rows of a different array back together.
            holders = self._holders([graph.args[node][-1] for node in nodes])
            if None not in holders and FEWEST_REPEATS * len(set(holders)) > max(len(nodes), FEWEST_REPEATS):
                return [[node] for node in nodes]
        columns = zip(*map(graph.args.__getitem__, nodes))
        varying = [column for column in columns if column.count(column[0]) < len(column)]
        if type(graph.ops[nodes[0]]) is Read:
            arrays = [graph.args[node][0] for node in nodes]
            keys = [[holder or array for holder, array in zip(self._holders(arrays), arrays)]]
        elif any(map(self._is_dear_to_join, varying[:4])):
            keys = [self._holders(column) for column in varying[:4]]
        else:
            return [nodes]
        parts: dict[Hashable, list[int]] = collections.defaultdict(list)
        for node, key in zip(nodes, zip(*keys)):
            parts[key].append(node)
        big = [part for part in parts.values() if len(part) >= FEWEST_REPEATS]
        if not 1 < len(big) <= _MOST_PARTS or 2 * sum(map(len, big)) < len(nodes):
            return [nodes]
        for part in parts.values():
            self._parts.update(
                dict.fromkeys(part, ("part", part[0]) if len(part) >= FEWEST_REPEATS else None)
            )
        return list(parts.values())

    def _is_dear_to_join(self, column: tuple[int, ...]) -> bool:
        big = self._graph.types[column[0]].nbytes >= _SMALLEST_ROW
        return self._always or big or not self._parts.keys().isdisjoint(column)

    def _holders(self, values: list[int] | tuple[int, ...]) -> list[Hashable]:
        """For each value, what stands for the array that it will be a row of. None if there is none."""
        producers, families, parts, sizes = (
            self._graph.producers,
            self._graph.families,
            self._parts,
            self._sizes,
        )
        holders: list[Hashable] = []
        for value in values:
            node = producers[value]
            if node in parts:
                holders.append(parts[node])
            else:
                stacked = node != NOBODY and sizes[families[node]] >= FEWEST_REPEATS
                holders.append((families[node], value - node) if stacked else None)
        return holders
