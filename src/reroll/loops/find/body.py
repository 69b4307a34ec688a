"""From nodes to a loop: a table with a row for each iteration, then the body's inputs and live-outs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from reroll.ir.primitives import P
from reroll.loops.graph import INDEX, NOBODY, Graph, Select, Statement, ValueType, numbered
from reroll.loops.plan import (
    LONGEST_CARRY,
    BodyInput,
    Carried,
    History,
    Invariant,
    LiveOut,
    Loop,
    PerIteration,
)
from reroll.targets.costs import OpCost

_MOST_IDLE = 8  # cells of a table for each node in it
_LOOP_SIZE = 30  # what one more loop costs to compile, in nodes


def by_statement(graph: Graph, nodes: Sequence[int]) -> np.ndarray | None:
    """One slot for each statement, idle on the iterations that skip it. None if it would be mostly idle."""
    statements = list(map(graph.statements.__getitem__, nodes))
    # Learn the order of the slots from the middle, since the first iterations are often odd.
    middle = len(nodes) // 2
    following = {statements[middle]: statements[middle]}
    for previous, statement in itertools.pairwise(statements[middle:] + statements[: middle + 1]):
        if statement not in following:
            following[statement], following[previous] = following[previous], statement
    ranks, statement = dict[Statement, int](), statements[0]
    while statement not in ranks:
        ranks[statement], statement = len(ranks), following[statement]
    slots = np.array([ranks[statement] for statement in statements])
    rows = np.concatenate([[0], np.cumsum(slots[1:] <= slots[:-1])])
    if (rows[-1] + 1) * len(ranks) > _MOST_IDLE * len(nodes):
        return None
    table = np.full((rows[-1] + 1, len(ranks)), NOBODY)
    table[rows, slots] = nodes
    return table


@dataclass(frozen=True)
class PeriodicRuns:
    """Stretches of a sequence that repeat with one period."""

    period: int
    spans: list[tuple[int, int]]  # start, and number of whole periods
    size: float  # about how many nodes are left to compile


def by_period(graph: Graph, nodes: Sequence[int]) -> PeriodicRuns | None:
    """The period that leaves the least to compile. Equal operations are not enough: dataflow must repeat."""
    kinds, (producers, takers) = numbered(map(graph.ops.__getitem__, nodes)), graph.edges(nodes)
    distances = np.where(producers == NOBODY, 0, takers - producers)
    tokens, edges = _tokens(kinds, takers, distances), np.stack([takers, distances], axis=1)[distances != 0]
    distinct = len(set(map(graph.statements.__getitem__, nodes)))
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
        return PeriodicRuns(wide.period, wide.spans, best.size)
    return best


def _tokens(kinds: np.ndarray, takers: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """For each node, its kind beside a hash of how far back each of its operands was made."""
    positions = np.arange(len(takers)) - takers.searchsorted(takers)
    hashes = np.zeros(len(kinds), np.uint64)
    np.add.at(hashes, takers, _mixed(_mixed((distances << 32 | positions).astype(np.uint64))))
    return hashes << np.uint64(len(kinds).bit_length()) | kinds.astype(np.uint64)


def _mixed(hashes: np.ndarray) -> np.ndarray:
    hashes = hashes * np.uint64(0x9E3779B97F4A7C15)
    return hashes ^ hashes >> np.uint64(29)


def _likely_periods(tokens: np.ndarray) -> list[int]:
    """The gaps at which stretches of several lengths most often recur."""
    periods, hashes, width = set(), tokens, 1
    while 2 * width <= len(tokens) and width <= 1024:
        if width in (1, 4, 32, 1024):
            order = np.argsort(hashes, kind="stable")
            gaps, counts = np.unique(np.diff(order)[np.diff(hashes[order]) == 0], return_counts=True)
            for votes in (counts, gaps * np.minimum(counts, len(tokens) // gaps)):
                periods.update(gaps[np.argsort(-votes, kind="stable")[:4]].tolist())
        hashes = _mixed(_mixed(hashes[:-width] + np.uint64(width)) ^ hashes[width:])
        width *= 2
    return sorted(period for period in periods if 2 * period <= len(tokens))


def _runs(tokens: np.ndarray, kinds: np.ndarray, period: int, distinct: int, reach: int) -> PeriodicRuns:
    repeats = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
    starts, stops = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2).T
    most = stops - starts + 3 * period + reach  # that a run can cover, once it is extended at both ends
    long = (stops - starts >= period) & ((most - period > _LOOP_SIZE) | (2 * most > len(tokens)))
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
    return PeriodicRuns(period, spans, size + _leftover(len(tokens) - free, body))


def _leftover(length: int, body: float) -> float:
    return min(length, body + length / 16)


def _leading(flags: np.ndarray) -> int:
    """How many of `flags` are true before the first that is not."""
    return len(flags) if flags.all() else int(flags.argmin())


# --- From a table to a loop ---

_MOST_SOURCES = 4
_OUTSIDE, _IDLE = -1, -2


class IrregularError(Exception):
    """The rows of the table are not iterations of one loop."""


@dataclass
class LoopDraft:
    """A loop, and how the traced nodes map onto it."""

    loop: Loop
    members: np.ndarray  # [iteration, slot] -> node. An idle slot has NOBODY: it runs, and is ignored
    restarts: int  # the most rows on which one carried operand comes from outside instead
    shortest_lag: int  # 0 if nothing is carried
    odd_rows: np.ndarray  # those that have an idle slot, or take an operand from an unusual place


def draft_loop(graph: Graph, members: np.ndarray) -> LoopDraft:
    builder = _LoopBuilder(graph, members)
    loop = builder.build()
    return LoopDraft(
        loop, members, builder.restarts, min(builder.lags, default=0), np.flatnonzero(builder.odd)
    )


class _LoopBuilder:
    """A *column* is one operand of one slot. A *source* is one result of one slot."""

    def __init__(self, graph: Graph, members: np.ndarray) -> None:
        self.graph, self.members, self.active = graph, members, members != NOBODY
        self.body, self.inputs = Graph(), dict[int, BodyInput]()
        self.restarts, self.lags = 0, set[int]()
        self.odd = ~self.active.all(axis=1)
        self.known: dict[object, int] = {}
        self.chains: dict[int, list[list[int]]] = {}  # source -> chains of carries, by lag
        self.holds: list[tuple[int, int]] = []  # carries that keep their value while a slot is idle
        self.made: dict[object, Select] = {}
        rows = len(members)
        # The middle of a loop is the most typical, which matters for statements and source lines.
        nearest = np.where(self.active, np.abs(np.arange(rows) - rows // 2)[:, None], rows).argmin(axis=0)
        self.typical: list[int] = members[nearest, np.arange(members.shape[1])].tolist()
        widths = [len(graph.ops[node].results) for node in self.typical]
        self.first_source = np.cumsum([0, *widths])
        self.source_slots = np.repeat(np.arange(len(widths)), widths)
        self.sources: list[int] = []  # their values in the body, as they are made
        self._classify()

    def _classify(self) -> None:
        graph, members = self.graph, self.members
        filled = self.active.repeat([len(graph.args[node]) for node in self.typical], axis=1)
        self.operands = np.full(filled.shape, NOBODY)
        self.operands[filled] = graph.operands(members[self.active].tolist())[0]
        order = np.argsort(members, axis=None)
        producers = np.where(self.operands == NOBODY, NOBODY, graph.producer_array[self.operands])
        cell = order[np.searchsorted(members.ravel()[order], producers).clip(max=members.size - 1)]
        inside = (members.ravel()[cell] == producers) & (producers != NOBODY)
        row, slot = np.divmod(cell, members.shape[1])
        self.lag = np.where(inside, np.arange(len(members))[:, None] - row, 0)
        source = np.where(inside, self.first_source[slot] + self.operands - producers, _OUTSIDE)
        self.source = np.where(self.operands == NOBODY, _IDLE, source)

    def build(self) -> Loop:
        graph, body, idle = self.graph, self.body, self.source == _IDLE
        usual_source, usual_value = self.source.max(axis=0), self.operands.max(axis=0)
        local = (((self.source == usual_source) & (self.lag == 0)) | idle).all(axis=0).tolist()
        invariant = ((self.operands == usual_value) | idle).all(axis=0).tolist()
        columns = enumerate(zip(usual_source.tolist(), usual_value.tolist(), local, invariant))
        width, always = 0, self.active.all(axis=0).tolist()
        for slot, node in enumerate(self.typical):
            op, args = graph.ops[node], []
            self.node, self.first_column = node, width
            width += len(graph.args[node])
            own = itertools.islice(columns, len(graph.args[node]))
            for position, (column, (source, value, uniform, same)) in enumerate(own):
                kind, statement = graph.types[graph.args[node][position]], graph.statements[node]
                if source == _OUTSIDE and same:
                    args.append(self._invariant(value))
                elif source == _OUTSIDE:
                    args.append(self._outer(self.operands[:, column], kind))
                elif uniform:
                    args.append(self.sources[source])
                else:
                    args.append(self._mixed(slot, column, kind, statement.relative((Select, position))))
            if not always[slot] and not op.pure:
                raise IrregularError
            made = body.add_node(op, tuple(args), graph.eqns[node], graph.statements[node])
            self.sources += body.results(made)
        self._close_inputs()
        live_outs = self._find_live_outs()
        recurring = [given.source for given in self.inputs.values() if isinstance(given, Carried | History)]
        body.outputs = list(dict.fromkeys([*recurring, *live_outs]))
        varying = [value for value, given in self.inputs.items() if not isinstance(given, Invariant)]
        if not all(body.types[value].stackable for value in (*body.outputs, *varying)):
            raise IrregularError
        nodes = self.members[self.active].tolist()
        return Loop(len(self.members), body, self.inputs, live_outs, list(body.nodes), nodes=nodes)

    def _add_input(self, kind: ValueType, given: BodyInput) -> int:
        value = self.body.add_input(kind)
        self.inputs[value] = given
        return value

    def _invariant(self, value: int) -> int:
        if value not in self.known:
            self.known[value] = inner = self._add_input(self.graph.types[value], Invariant(value))
            if value in self.graph.constants:
                self.body.constants[inner] = self.graph.constants[value]
        return self.known[value]

    def _outer(self, values: np.ndarray, kind: ValueType) -> int:
        key = values.tobytes()
        if key not in self.known:
            needed = values[values != NOBODY]
            same = (needed == needed[0]).all()
            self.known[key] = (
                self._invariant(int(needed[0])) if same else self._add_input(kind, PerIteration(values))
            )
        return self.known[key]

    def _numbers(self, numbers: np.ndarray) -> int:
        """An input that is `numbers[t]` on iteration t."""
        constants = np.array([self.graph.index(number) for number in range(numbers.max() + 1)])
        return self._outer(constants[numbers], INDEX)

    def _select(self, kind: ValueType, args: list[int], statement: Statement) -> int:
        key = kind, len(args)
        if key not in self.made:
            work = math.prod(kind.shape) * (len(args) - 2) / 2  # the choice is the same for every element
            self.made[key] = Select((kind,), OpCost(work=work, largest=kind.nbytes))
        return self.body.add_node(
            self.made[key], tuple(args), self.graph.eqns[self.node], statement.relative(key)
        )

    def _mixed(self, slot: int, column: int, kind: ValueType, statement: Statement) -> int:
        """An operand that comes from earlier iterations, or from different places on different ones."""
        source, lag, values = (array[:, column].copy() for array in (self.source, self.lag, self.operands))
        self._complete_sum(slot, column, source, lag, values)
        rows, choice, options = np.arange(len(source)), np.zeros(len(source), int), list[int]()

        def add_option(value: int, chosen: np.ndarray) -> None:
            choice[chosen], source[chosen] = len(options), _IDLE
            options.append(value)

        counts = np.bincount(source[source >= 0])
        if np.count_nonzero(counts) > _MOST_SOURCES:
            raise IrregularError
        for origin in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
            if (now := (source == origin) & (lag == 0)).any():
                add_option(self.sources[origin], now)
            if not (earlier := source == origin).any():
                continue
            lags = np.unique(lag[earlier]).tolist()
            self.lags.update(lags)
            runs = self.active[:, self.source_slots[origin]]
            latest = np.maximum.accumulate(np.where(runs, rows, -1))
            if lags != [1] and (latest[rows[earlier] - 1] == (rows - lag)[earlier]).all():
                start = (source == _OUTSIDE) & (rows <= runs.argmax())
                start &= values == values[start.argmax()]
                first = int(values[start.argmax()]) if start.any() else NOBODY
                add_option(self._held(origin, kind, first), earlier | start)
            elif len(lags) <= 2 and lags[-1] <= LONGEST_CARRY:
                for back in lags:
                    start = (source == _OUTSIDE) & (rows < back)
                    initial = np.where(start, values, NOBODY)[:back].tolist()
                    add_option(
                        self._carried(origin, kind, initial), (source == origin) & (lag == back) | start
                    )
            else:
                add_option(
                    self._add_input(kind, History(~origin, np.where(earlier, rows - lag, NOBODY))), earlier
                )
        if (outside := source == _OUTSIDE).any():
            self.restarts = max(self.restarts, int(outside.sum()))
            add_option(self._outer(np.where(outside, values, NOBODY), kind), outside)
        if len(options) == 1:
            return options[0]
        self.odd |= choice != np.bincount(choice).argmax()
        return self._select(kind, [self._numbers(choice), *options], statement)

    def _complete_sum(
        self, slot: int, column: int, source: np.ndarray, lag: np.ndarray, values: np.ndarray
    ) -> None:
        """JAX starts a sum of cotangents with its first term. Start it from -0.0, which adds nothing."""
        own = self.first_source[slot]
        if self.graph.ops[self.node].primitive is not P.add_any or len(source) < 3 or source[0] != _IDLE:
            return
        kind = self.graph.types[self.node]
        other = 2 * self.first_column + 1 - column
        if source[1] < 0 or lag[1] != 1 or (source[2:] != own).any() or not kind.holds(jnp.inexact):
            return
        if (self.source[1:, other] == source[1]).all() and not self.lag[1:, other].any():
            source[:2] = _OUTSIDE, own
            values[0] = self.graph.negative_zero(kind)

    def _carried(self, origin: int, kind: ValueType, initial: list[int]) -> int:
        """The value of `origin` from `len(initial)` iterations ago; before that, `initial[t]`."""
        wanted, chains = initial[::-1], self.chains.setdefault(origin, [])

        def fits(chain: list[int]) -> bool:
            starts = [self._carry(value).initial for value in chain]
            return all(NOBODY in pair or pair[0] == pair[1] for pair in zip(starts, wanted))

        chain = next(filter(fits, chains), None)
        if chain is None:
            chains.append(chain := [])
        while len(chain) < len(wanted):
            chain.append(self._add_input(kind, Carried(chain[-1] if chain else ~origin)))
        for value, start in zip(chain, wanted):
            if start != NOBODY:
                self._carry(value).initial = start
        return chain[len(wanted) - 1]

    def _carry(self, value: int) -> Carried:
        given = self.inputs[value]
        assert isinstance(given, Carried)
        return given

    def _held(self, origin: int, kind: ValueType, initial: int) -> int:
        """The value of `origin` from the last iteration on which its slot was not idle."""
        if (key := ("held", origin, initial)) not in self.known:
            self.known[key] = self._add_input(kind, Carried(NOBODY, initial))
            self.holds.append((self.known[key], origin))
        return self.known[key]

    def _close_inputs(self) -> None:
        """Resolve forward references: a source that came later in the body was written as `~source`."""
        for value, origin in self.holds:
            slot = self.source_slots[origin]
            args = [self._numbers(self.active[:, slot].astype(int)), value, self.sources[origin]]
            statement = self.graph.statements[self.typical[slot]].relative("held")
            self._carry(value).source = self._select(self.body.types[value], args, statement)
        for given in self.inputs.values():
            if isinstance(given, Carried | History) and given.source < 0:
                given.source = self.sources[~given.source]

    def _find_live_outs(self) -> dict[int, LiveOut]:
        offsets = np.arange(len(self.sources)) - self.first_source[self.source_slots]
        values = self.members[:, self.source_slots] + offsets
        inside = self.source >= 0
        cells = ((np.arange(len(values))[:, None] - self.lag) * values.shape[1] + self.source)[inside]
        inner_uses = np.bincount(cells, minlength=values.size).reshape(values.shape)
        escapes = self.active[:, self.source_slots] & (self.graph.uses[values] > inner_uses)
        return {
            self.sources[source]: LiveOut(
                np.flatnonzero(escapes[:, source]), values[escapes[:, source], source]
            )
            for source in np.flatnonzero(escapes.any(axis=0)).tolist()
        }
