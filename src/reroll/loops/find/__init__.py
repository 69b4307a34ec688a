"""From a graph to a plan: partition it, propose a step for each partition, select, and put in order."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from reroll.ir.primitives import P
from reroll.loops.cost import select_steps
from reroll.loops.cost.estimate import (
    CostModel,
    compile_seconds,
    overhead_seconds,
    threaded_value,
    unroll_factor,
)
from reroll.loops.find.body import (
    IrregularError,
    LoopDraft,
    PeriodicRuns,
    by_period,
    by_statement,
    draft_loop,
)
from reroll.loops.find.fusion import Partition, find_partitions
from reroll.loops.graph import FEWEST_REPEATS, NOBODY, SUMS, Graph, PrimitiveOp, Read, Write
from reroll.loops.plan import Batch, Carried, Fill, History, Loop, Reduce, Step, is_join
from reroll.loops.read import are_apart
from reroll.loops.remarks import Reason, SiteRemarks, add_remark

_DEEPEST = 4  # times that leftovers are searched again, which keeps the pass linear
_MOST_PEELED = 3
_MOST_IDLE_WORK = 0.2
_MOST_IDLE_IN_NEST = 3
_SMALLEST_BLOCK = 8
_SMALLEST_PIECE = 30  # nodes that are worth searching on their own


def plan_graph(graph: Graph, model: CostModel, reorder_sums: bool, remarks: SiteRemarks) -> list[Step]:
    """The steps that compute `graph`, in order. Why any candidate was declined is added to `remarks`."""
    candidates = _Finder(graph, model, reorder_sums, remarks).propose(graph.nodes, depth=0)
    return _in_order(graph, select_steps(graph, candidates, model, remarks))


class _Finder:
    def __init__(self, graph: Graph, model: CostModel, reorder_sums: bool, remarks: SiteRemarks) -> None:
        self.graph, self.model, self.reorder_sums, self.remarks = graph, model, reorder_sums, remarks
        held = (graph.types[value].nbytes for value in graph.inputs)
        self.splitter = _BatchSplitter(graph, always=model.sharded)
        self.resident = 0 if model.in_loop else sum(held)

    def propose(self, nodes: Sequence[int], depth: int) -> list[Step]:
        counts = collections.Counter(map(self.graph.statements.__getitem__, nodes))
        if depth > _DEEPEST or max(counts.values(), default=0) < FEWEST_REPEATS:
            return list(nodes)
        steps: list[Step] = []
        for partition in find_partitions(self.graph, nodes, self.model.costs, self.resident, self._is_chain):
            if len(partition.nodes) < FEWEST_REPEATS:
                steps += partition.nodes
            elif partition.looped:
                steps += self._loops(partition, depth)
            else:
                for part in self.splitter.split(partition.nodes):
                    steps += [Batch(part)] if len(part) >= FEWEST_REPEATS else part
        return steps

    def _is_chain(self, nodes: list[int]) -> bool:
        return len(nodes) >= FEWEST_REPEATS and as_chain(self.graph, nodes, self.reorder_sums) is not None

    def _loops(self, partition: Partition, depth: int) -> list[Step]:
        graph, nodes = self.graph, partition.nodes
        if chain := as_chain(graph, nodes, self.reorder_sums):
            return [chain]
        costs = self.model.costs
        size = sum(graph.ops[node].cost.equations for node in nodes)
        if 2 * size * costs.compile_equation < costs.compile_loop:
            add_remark(self.remarks, graph, nodes, Reason.TOO_SHORT)
            return list(nodes)
        table = self._table(partition)
        idle = 0 if table is None else self._idle_work(table)
        flat = self._draft(table) if table is not None and idle <= _MOST_IDLE_WORK else None
        if flat and _is_plain(flat):
            return self._around(partition, [self._in_blocks(partition, flat)], depth)

        runs = by_period(graph, nodes)
        # Nests that are not rectangular have no period, and become one flat loop with idle slots.
        if table is not None and idle <= _MOST_IDLE_IN_NEST and _beats_period(table, runs):
            flat = flat or self._draft(table)
            if flat:
                return self._around(partition, [flat], depth)
        if runs:
            tables = (np.reshape(nodes[at : at + n * runs.period], (n, -1)) for at, n in runs.spans)
            if drafts := list(filter(None, map(self._draft, tables))):
                return self._around(partition, drafts, depth)
        if flat:
            return self._around(partition, [flat], depth)
        if pieces := self._outer_iterations(nodes):
            return [step for piece in pieces for step in self.propose(piece, depth + 2)]
        return list(nodes)

    def _table(self, partition: Partition) -> np.ndarray | None:
        """One slot for each statement, less the first and last rows if those are unlike the rest."""
        table = by_statement(self.graph, partition.nodes)
        if table is None:
            return None
        active = table != NOBODY
        rare = active.sum(axis=0) < min(FEWEST_REPEATS, len(table) // 2)
        impure = np.array([not self.graph.ops[node].pure for node in table.max(axis=0).tolist()])
        odd = np.flatnonzero((active & rare).any(axis=1) | (~active & impure & ~rare).any(axis=1))
        reach = min(_MOST_PEELED, len(table) // 2)
        first = odd[odd < reach].max(initial=-1) + 1
        table = table[first : odd[odd >= len(table) - reach].min(initial=len(table))]
        return table[:, (table != NOBODY).any(axis=0)] if len(table) >= FEWEST_REPEATS else None

    def _idle_work(self, table: np.ndarray) -> float:
        """What the idle slots and the choices that come with them add to the run time, as a fraction."""
        costs = self.model.costs
        seconds = [
            costs.kernel / 2 + costs.seconds(self.graph.ops[node].cost) for node in table.max(axis=0).tolist()
        ]
        idle = (table == NOBODY).mean(axis=0)
        return float(idle @ seconds / ((1 - idle) @ seconds))

    def _draft(self, table: np.ndarray) -> LoopDraft | None:
        try:
            return draft_loop(self.graph, table)
        except IrregularError:
            return None

    def _in_blocks(self, partition: Partition, draft: LoopDraft) -> LoopDraft:
        """Where all iterations at once would be too big, put several in each row. They are then batched."""
        loop, costs = draft.loop, self.model.costs
        largest = loop.cost.largest
        most = min(costs.block_bytes // max(largest, 1), loop.trips // 4)
        worthwhile = (
            partition.heavy
            and 2 * partition.independent >= len(partition.nodes)
            and largest < costs.row_bytes
        )
        if not worthwhile or most < _SMALLEST_BLOCK or self.model.optimize == "compile":
            return draft
        rows = draft.members[1:] if (draft.members[0] == NOBODY).any() else draft.members
        if (rows == NOBODY).any():
            return draft
        size = min(range(most, most // 2, -1), key=lambda size: len(rows) % size)
        return self._draft(rows[len(rows) % size :].reshape(len(rows) // size, -1)) or draft

    def _around(self, partition: Partition, drafts: list[LoopDraft], depth: int) -> list[Step]:
        """The loops, what was peeled off them, and plans for what lies before, between and after them."""
        loops = [self._finish(partition, self._peeled(draft)) for draft in drafts]
        inside = set(itertools.chain.from_iterable(draft.loop.nodes for draft in drafts))
        steps: list[Step] = [*loops, *sorted(inside.difference(*(loop.nodes for loop in loops)))]
        if len(inside) < len(partition.nodes):
            for looped, piece in itertools.groupby(partition.nodes, inside.__contains__):
                if not looped:
                    steps += self.propose(list(piece), depth + 1)
        return steps

    def _peeled(self, draft: LoopDraft) -> Loop:
        """The loop without its odd first and last iterations, if the simpler body is worth their code."""
        table, odd = draft.members, draft.odd_rows
        early = 2 * odd < len(table)
        rows = table[odd[early].max(initial=-1) + 1 : odd[~early].min(initial=len(table))]
        if not odd.size or 4 * len(rows) < 3 * len(table) or self.model.optimize == "compile":
            return draft.loop
        peeled = np.setdiff1d(table[table != NOBODY], rows).tolist()
        saved = overhead_seconds(draft.loop, self.model) - compile_seconds(
            self.graph, peeled, self.model.costs
        )
        simpler = self._draft(rows[:, (rows != NOBODY).any(axis=0)]) if saved > 0 else None
        return simpler.loop if simpler and overhead_seconds(simpler.loop, self.model) < saved else draft.loop

    def _finish(self, partition: Partition, loop: Loop) -> Loop:
        body, trips, costs = loop.body, loop.trips, self.model.costs
        model = dataclasses.replace(self.model, runs=self.model.runs * trips, in_loop=True)
        loop.steps = plan_graph(body, model, self.reorder_sums, self.remarks)
        ops = [body.ops[node] for node in body.nodes]
        loop.batched = (
            not any(isinstance(given, Carried | History) for given in loop.inputs.values())
            and all(op.pure and not costs.too_big_to_batch(op.cost.largest, trips) for op in ops)
            and not partition.heavy
        )
        if not loop.batched:
            loop.unroll = unroll_factor(loop, self.model)
            loop.threaded = threaded_value(loop, costs)
        return loop

    def _outer_iterations(self, nodes: list[int]) -> list[list[int]]:
        """Cut an irregular outer loop at its rarest call site, so that its inner loops can be seen."""
        keys = [(self.graph.statements[node].site, self.graph.ops[node].operation) for node in nodes]
        repeated = {key: count for key, count in collections.Counter(keys).items() if count > 1}
        rarest = min(repeated, key=repeated.__getitem__, default=None)
        cuts = [0, *[at for at, key in enumerate(keys) if key == rarest], len(nodes)]
        if len(nodes) < _SMALLEST_PIECE * len(cuts):
            return []
        return [nodes[start:stop] for start, stop in itertools.pairwise(cuts)]


def _beats_period(table: np.ndarray, runs: PeriodicRuns | None) -> bool:
    """Whether one flat loop leaves far less to compile than a loop for each periodic stretch."""
    return runs is None or runs.size > 6 * table.shape[1] + 100


def _is_plain(draft: LoopDraft) -> bool:
    """Whether it is one recurrence, and not several that could run side by side."""
    has_history = any(isinstance(given, History) for given in draft.loop.inputs.values())
    return not has_history and draft.restarts < FEWEST_REPEATS and draft.shortest_lag <= 1


def _in_order(graph: Graph, steps: list[Step]) -> list[Step]:
    """Program order, except that a rolled step pulls ahead of it all that it needs."""
    step_of: dict[int, Step] = {
        node: step for step in steps if not isinstance(step, int) for node in step.nodes
    }
    if not step_of:
        return list(graph.nodes)
    args, producers = graph.args, graph.producers
    effectful = [node for node in graph.nodes if graph.ops[node].effectful]
    earlier_effect = dict(zip(effectful[1:], effectful))

    def needs(step: Step) -> list[Step]:
        nodes = [step] if isinstance(step, int) else step.nodes
        sources = {producers[arg] for node in nodes for arg in args[node]}
        sources.update(map(earlier_effect.__getitem__, earlier_effect.keys() & nodes))
        latest = sorted(sources, reverse=True)
        return list(dict.fromkeys(map(step_of.get, latest, latest)))

    ordered: list[Step] = []
    seen: set[Step] = {NOBODY}
    for root in dict.fromkeys(map(step_of.get, graph.nodes, graph.nodes)):
        path = [] if root in seen else [(root, needs(root))]
        seen.add(root)
        while path:
            pending = path[-1][1]
            if not pending:
                ordered.append(path.pop()[0])
            elif (needed := pending.pop()) not in seen:
                seen.add(needed)
                path.append((needed, needs(needed)))
    return ordered


# Accumulations that may become reductions: always for exact types, and the second set also for floats.
_REDUCIBLE = SUMS | P("mul max min and or xor")
_EXACT_FOR_FLOATS = P("max min")

# --- Recurrences that need no loop: exact accumulations, and fills of an array ---


def as_chain(graph: Graph, nodes: Sequence[int], reorder_sums: bool) -> Reduce | Fill | None:
    op = graph.ops[nodes[0]]
    if any(graph.ops[node] is not op for node in nodes) or (graph.uses[nodes[:-1]] != 1).any():
        return None
    if type(op) is Write:
        return _as_fill(graph, nodes, op)
    return _as_reduce(graph, nodes, op) if type(op) is PrimitiveOp and may_reorder(op, reorder_sums) else None


def may_reorder(op: PrimitiveOp, reorder_sums: bool) -> bool:
    """Whether a chain of `op` may become a reduction."""
    if not op.pure or op.primitive not in _REDUCIBLE:
        return False
    kind = op.results[0]
    exact = not kind.holds(jnp.inexact) or (op.primitive in _EXACT_FOR_FLOATS and kind.holds(jnp.floating))
    return exact or (reorder_sums and op.primitive in SUMS)


def _as_reduce(graph: Graph, nodes: Sequence[int], op: PrimitiveOp) -> Reduce | None:
    kind = op.results[0]
    if any(graph.types[arg] is not kind for arg in graph.args[nodes[0]]):
        return None
    side = 0 if op.primitive is P.sub or graph.args[nodes[1]][0] == nodes[0] else 1
    if any(graph.args[node][side] != previous for previous, node in itertools.pairwise(nodes)):
        return None
    return Reduce(list(nodes), graph.args[nodes[0]][side], [graph.args[node][1 - side] for node in nodes])


def _as_fill(graph: Graph, nodes: Sequence[int], op: Write) -> Fill | None:
    if not op.axes or any(graph.args[node][0] != previous for previous, node in itertools.pairwise(nodes)):
        return None
    starts = graph.table(start for node in nodes for start in graph.args[node][2:])
    return Fill(list(nodes)) if starts is not None and are_apart(starts.reshape(len(nodes), -1), op) else None


# --- Splitting batches ---

_MOST_PARTS = 32
_SMALLEST_ROW = 1024  # bytes; joining smaller rows costs less than compiling each part


class _BatchSplitter:
    """Splits a batch by the arrays that its operands are rows of, so that none need be joined.

    An optimizer applies one line to every leaf, and the leaves of one shape may be rows of several arrays.
    Batches must be given in an order in which they can run.
    """

    def __init__(self, graph: Graph, always: bool) -> None:
        self._graph, self._always = graph, always
        self._parts: dict[int, Hashable] = {}  # by node, where its statement was split
        self._sizes = collections.Counter(map(graph.statements.__getitem__, graph.nodes))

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
            holder = ("part", part[0]) if len(part) >= FEWEST_REPEATS else None
            self._parts.update(dict.fromkeys(part, holder))
        return list(parts.values())

    def _is_dear_to_join(self, column: tuple[int, ...]) -> bool:
        big = self._graph.types[column[0]].nbytes >= _SMALLEST_ROW
        return self._always or big or not self._parts.keys().isdisjoint(column)

    def _holders(self, values: list[int] | tuple[int, ...]) -> list[Hashable]:
        """For each value, what stands for the array that it will be a row of. None if there is none."""
        producers, statements = self._graph.producers, self._graph.statements
        parts, sizes = self._parts, self._sizes
        holders: list[Hashable] = []
        for value in values:
            node = producers[value]
            if node in parts:
                holders.append(parts[node])
            else:
                stacked = node != NOBODY and sizes[statements[node]] >= FEWEST_REPEATS
                holders.append((statements[node], value - node) if stacked else None)
        return holders
