"""Laying out a sequence of nodes as a table with one row for each iteration."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reroll.loops.dataflow import NOBODY, Family, Graph

_MOST_IDLE = 8  # cells of a table for each node in it
_LOOP_SIZE = 30  # what one more loop costs to compile, in nodes


def by_family(graph: Graph, nodes: Sequence[int]) -> np.ndarray | None:
    """One slot for each family, idle on the iterations that skip it. None if it would be mostly idle."""
    families = [graph.families[node] for node in nodes]
    # Learn the order of the slots from the middle, since the first iterations are often odd.
    middle = len(nodes) // 2
    following = {families[middle]: families[middle]}
    for previous, family in itertools.pairwise(families[middle:] + families[: middle + 1]):
        if family not in following:
            following[family], following[previous] = following[previous], family
    ranks, family = dict[Family, int](), families[0]
    while family not in ranks:
        ranks[family], family = len(ranks), following[family]
    slots = np.array([ranks[family] for family in families])
    rows = np.concatenate([[0], np.cumsum(slots[1:] <= slots[:-1])])
    if (rows[-1] + 1) * len(ranks) > _MOST_IDLE * len(nodes):
        return None
    table = np.full((rows[-1] + 1, len(ranks)), NOBODY)
    table[rows, slots] = nodes
    return table


@dataclass(frozen=True)
class Runs:
    """Stretches of a sequence that repeat with one period."""

    period: int
    spans: list[tuple[int, int]]  # start, and number of whole periods
    size: float  # about how many nodes are left to compile


def by_period(graph: Graph, nodes: Sequence[int]) -> Runs | None:
    """The period that leaves the least to compile. Equal operations are not enough: dataflow must repeat."""
    position = {node: at for at, node in enumerate(nodes)}
    numbers: dict[object, int] = {}
    ops, args, producers = graph.ops, graph.args, graph.producers
    kinds = np.array([numbers.setdefault(ops[node], len(numbers)) for node in nodes])
    shapes, nearest = [], []
    for at, node in enumerate(nodes):
        distances = [at - position.get(producers[arg], at) for arg in args[node]]
        shapes.append(numbers.setdefault((ops[node], *distances), len(numbers)))
        nearest += [(at, distance) for distance in distances if distance]
    tokens, edges = np.array(shapes), np.array(nearest).reshape(-1, 2)
    distinct = len({graph.families[node] for node in nodes})
    reach = int(edges[:, 1].max(initial=0))
    candidates = [_runs(tokens, kinds, period, distinct, reach) for period in _likely_periods(tokens)]
    best = min((runs for runs in candidates if runs.spans), key=lambda runs: runs.size, default=None)
    if best is None:
        return None
    # If no iteration needs the one just before it, a row can hold several side by side.
    start, count = max(best.spans, key=lambda span: span[1])
    rows, source_rows = (
        (edges[:, 0] - start) // best.period,
        (edges[:, 0] - edges[:, 1] - start) // best.period,
    )
    lags = (rows - source_rows)[(rows < count) & (source_rows >= 0) & (rows > source_rows)]
    if (
        lags.size
        and lags.min() > 1
        and (wide := _runs(tokens, kinds, best.period * lags.min(), distinct, reach)).spans
    ):
        return Runs(wide.period, wide.spans, best.size)
    return best


def _likely_periods(tokens: np.ndarray) -> list[int]:
    """The gaps at which stretches of several lengths most often recur."""
    periods, hashes, width = set(), tokens.astype(np.uint64), 1
    while 2 * width <= len(tokens) and width <= 1024:
        if width in (1, 4, 32, 1024):
            order = np.argsort(hashes, kind="stable")
            gaps, counts = np.unique(np.diff(order)[np.diff(hashes[order]) == 0], return_counts=True)
            for votes in (counts, gaps * np.minimum(counts, len(tokens) // gaps)):
                periods.update(gaps[np.argsort(-votes, kind="stable")[:4]].tolist())
        hashes = (hashes[:-width] + np.uint64(width)) * np.uint64(0x9E3779B97F4A7C15) ^ hashes[width:]
        hashes ^= hashes >> np.uint64(29)
        width *= 2
    return sorted(period for period in periods if 2 * period <= len(tokens))


def _runs(tokens: np.ndarray, kinds: np.ndarray, period: int, distinct: int, reach: int) -> Runs:
    repeats = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
    starts, stops = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2).T
    long = stops - starts >= period
    # A long period is an outer loop, whose body will shrink in turn. So will a long leftover.
    body = min(period, 2 * distinct + _LOOP_SIZE) + _LOOP_SIZE + period / len(tokens)
    spans, size, free = list[tuple[int, int]](), 0.0, 0
    for start, stop in zip(starts[long].tolist(), (stops[long] + period).tolist()):
        start = max(start, free)
        if stop - start < 2 * period:
            continue
        # The first iterations take from outside what the others carry, which a loop's start does too.
        low = max(free, start - period - (0 if spans else reach))
        start -= _leading((kinds[low:start] == kinds[low + period : start + period])[::-1])
        if len(tokens) - stop <= period:
            stop += _leading(kinds[stop:] == kinds[stop - period : len(kinds) - period])
        count = (stop - start) // period
        if (count - 1) * period > _LOOP_SIZE or 2 * count * period > len(tokens):
            spans.append((start, count))
            size, free = size + body + _leftover(start - free, body), start + count * period
    return Runs(period, spans, size + _leftover(len(tokens) - free, body))


def _leftover(length: int, body: float) -> float:
    return min(length, body + length / 16)


def _leading(flags: np.ndarray) -> int:
    """How many of `flags` are true before the first that is not."""
    return int(np.argmin(np.append(flags, False)))
