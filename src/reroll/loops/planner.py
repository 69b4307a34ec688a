"""From a graph to a plan: find the groups, lay each out as a loop, choose, and put the steps in order."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from reroll.loops.choose import TOO_SHORT, TRADE, choose
from reroll.loops.dataflow import FEWEST_REPEATS, NOBODY, Graph, Site
from reroll.loops.estimate import Setting, compile_seconds
from reroll.loops.find import schedule
from reroll.loops.find.body import Draft, IrregularError, draft_loop
from reroll.loops.find.chains import as_chain
from reroll.loops.find.groups import Group, find_groups
from reroll.loops.find.parts import Splitter
from reroll.loops.plan import Batch, Carried, Loop, Recalled, Step
from reroll.loops.tuning import burden, threaded_output, unroll_factor

_DEEPEST = 4  # times that leftovers are searched again, which keeps the pass linear
_MOST_PEELED = 3
_MOST_IDLE_WORK = 0.2
_MOST_IDLE_IN_NEST = 3
_SMALLEST_BLOCK = 8
_SMALLEST_PIECE = 30  # nodes that are worth searching on their own


class Planner:
    def __init__(self, graph: Graph, setting: Setting, reorder_sums: bool, notes: dict[Site, str]) -> None:
        self.graph, self.setting, self.reorder_sums, self.notes = graph, setting, reorder_sums, notes
        held = (graph.types[value].nbytes for value in graph.inputs)
        self.splitter = Splitter(graph, always=setting.sharded)
        self.resident = 0 if setting.in_loop else sum(held)

    def plan(self) -> list[Step]:
        steps = choose(self.graph, self._propose(self.graph.nodes, 0), self.setting, self._note)
        return _in_order(self.graph, steps)

    def _note(self, nodes: Sequence[int], reason: str) -> None:
        """Keep a site's first objection: later ones often only follow from it."""
        for family in dict.fromkeys(map(self.graph.families.__getitem__, nodes)):
            earlier = self.notes.get(family.site, TOO_SHORT)
            if earlier == TOO_SHORT or earlier.startswith(TRADE) or reason.startswith(TRADE):
                self.notes[family.site] = reason

    def _propose(self, nodes: Sequence[int], depth: int) -> list[Step]:
        counts = collections.Counter(map(self.graph.families.__getitem__, nodes))
        if depth > _DEEPEST or max(counts.values(), default=0) < FEWEST_REPEATS:
            return list(nodes)
        steps: list[Step] = []
        for group in find_groups(self.graph, nodes, self.setting.costs, self.resident, self._is_chain):
            if len(group.nodes) < FEWEST_REPEATS:
                steps += group.nodes
            elif group.looped:
                steps += self._loops(group, depth)
            else:
                for part in self.splitter.split(group.nodes):
                    steps += [Batch(part)] if len(part) >= FEWEST_REPEATS else part
        return steps

    def _is_chain(self, nodes: list[int]) -> bool:
        return len(nodes) >= FEWEST_REPEATS and as_chain(self.graph, nodes, self.reorder_sums) is not None

    def _loops(self, group: Group, depth: int) -> list[Step]:
        graph, nodes = self.graph, group.nodes
        if chain := as_chain(graph, nodes, self.reorder_sums):
            return [chain]
        costs = self.setting.costs
        if (
            2 * sum(graph.ops[node].load.equations for node in nodes) * costs.compile_equation
            < costs.compile_loop
        ):
            self._note(nodes, TOO_SHORT)
            return list(nodes)
        table = self._table(group)
        idle = 0 if table is None else self._idle_work(table)
        flat = self._draft(table) if table is not None and idle <= _MOST_IDLE_WORK else None
        if flat and _is_plain(flat):
            return self._around(group, [self._in_blocks(group, flat)], depth)

        runs = schedule.by_period(graph, nodes)
        # Nests that are not rectangular have no period, and become one flat loop with idle slots.
        if (
            table is not None
            and idle <= _MOST_IDLE_IN_NEST
            and (runs is None or runs.size > 6 * table.shape[1] + 100)
        ):
            flat = flat or self._draft(table)
            if flat:
                return self._around(group, [flat], depth)
        if runs:
            tables = (np.reshape(nodes[at : at + n * runs.period], (n, -1)) for at, n in runs.spans)
            if drafts := list(filter(None, map(self._draft, tables))):
                return self._around(group, drafts, depth)
        if flat:
            return self._around(group, [flat], depth)
        pieces = self._outer_iterations(nodes)
        return (
            [step for piece in pieces for step in self._propose(piece, depth + 2)] if pieces else list(nodes)
        )

    def _table(self, group: Group) -> np.ndarray | None:
        """One slot for each family, less the first and last rows if those are unlike the rest."""
        table = schedule.by_family(self.graph, group.nodes)
        if table is None:
            return None
        active = table != NOBODY
        rare = active.sum(axis=0) < min(FEWEST_REPEATS, len(table) // 2)
        impure = np.array([not self.graph.ops[node].pure for node in table.max(axis=0).tolist()])
        odd = np.flatnonzero((active & rare).any(axis=1) | (~active & impure & ~rare).any(axis=1))
        reach = min(_MOST_PEELED, len(table) // 2)
        table = table[
            odd[odd < reach].max(initial=-1) + 1 : odd[odd >= len(table) - reach].min(initial=len(table))
        ]
        return table[:, (table != NOBODY).any(axis=0)] if len(table) >= FEWEST_REPEATS else None

    def _idle_work(self, table: np.ndarray) -> float:
        """What the idle slots and the choices that come with them add to the run time, as a fraction."""
        costs = self.setting.costs
        seconds = [
            costs.kernel / 2 + costs.seconds(self.graph.ops[node].load) for node in table.max(axis=0).tolist()
        ]
        idle = (table == NOBODY).mean(axis=0)
        return float(idle @ seconds / ((1 - idle) @ seconds))

    def _draft(self, table: np.ndarray) -> Draft | None:
        try:
            return draft_loop(self.graph, table)
        except IrregularError:
            return None

    def _in_blocks(self, group: Group, draft: Draft) -> Draft:
        """Where all iterations at once would be too big, put several in each row. They are then batched."""
        loop, costs = draft.loop, self.setting.costs
        largest = loop.load.largest
        most = min(costs.block_bytes // max(largest, 1), len(loop.members) // 4)
        worthwhile = group.heavy and 2 * group.independent >= len(group.nodes) and largest < costs.row_bytes
        if not worthwhile or most < _SMALLEST_BLOCK or self.setting.optimize == "compile":
            return draft
        rows = loop.members[int((loop.members[0] == NOBODY).any()) :]
        if (rows == NOBODY).any():
            return draft
        size = min(range(most, most // 2, -1), key=lambda size: len(rows) % size)
        return self._draft(rows[len(rows) % size :].reshape(len(rows) // size, -1)) or draft

    def _around(self, group: Group, drafts: list[Draft], depth: int) -> list[Step]:
        """The loops, what was peeled off them, and plans for what lies before, between and after them."""
        loops = [self._finish(group, self._peeled(draft)) for draft in drafts]
        inside = set(itertools.chain.from_iterable(draft.loop.nodes for draft in drafts))
        steps: list[Step] = [*loops, *sorted(inside.difference(*(loop.nodes for loop in loops)))]
        if len(inside) < len(group.nodes):
            for looped, piece in itertools.groupby(group.nodes, inside.__contains__):
                steps += () if looped else self._propose(list(piece), depth + 1)
        return steps

    def _peeled(self, draft: Draft) -> Loop:
        """The loop without its odd first and last iterations, if the simpler body is worth their code."""
        table, odd = draft.loop.members, draft.odd_rows
        early = 2 * odd < len(table)
        rows = table[odd[early].max(initial=-1) + 1 : odd[~early].min(initial=len(table))]
        if not odd.size or 4 * len(rows) < 3 * len(table) or self.setting.optimize == "compile":
            return draft.loop
        peeled = np.setdiff1d(table[table != NOBODY], rows).tolist()
        spare = burden(draft.loop, self.setting) - compile_seconds(self.graph, peeled, self.setting.costs)
        simpler = self._draft(rows[:, (rows != NOBODY).any(axis=0)]) if spare > 0 else None
        return simpler.loop if simpler and burden(simpler.loop, self.setting) < spare else draft.loop

    def _finish(self, group: Group, loop: Loop) -> Loop:
        body, trips, costs = loop.body, len(loop.members), self.setting.costs
        setting = dataclasses.replace(self.setting, runs=self.setting.runs * trips, in_loop=True)
        loop.steps = Planner(body, setting, self.reorder_sums, self.notes).plan()
        ops = [body.ops[node] for node in body.nodes]
        loop.batched = (
            not any(isinstance(feed, Carried | Recalled) for feed in loop.feeds.values())
            and all(op.pure and not costs.too_big_to_batch(op.load.largest, trips) for op in ops)
            and not group.heavy
        )
        if not loop.batched:
            loop.unroll = unroll_factor(loop, self.setting)
            loop.threaded = threaded_output(loop, costs)
        return loop

    def _outer_iterations(self, nodes: list[int]) -> list[list[int]]:
        """Cut an irregular outer loop at its rarest call site, so that its inner loops can be seen."""
        keys = [(self.graph.families[node].site, self.graph.ops[node].name) for node in nodes]
        repeated = {key: count for key, count in collections.Counter(keys).items() if count > 1}
        rarest = min(repeated, key=repeated.__getitem__, default=None)
        cuts = [0, *[at for at, key in enumerate(keys) if key == rarest], len(nodes)]
        if len(nodes) < _SMALLEST_PIECE * len(cuts):
            return []
        return [nodes[start:stop] for start, stop in itertools.pairwise(cuts)]


def _is_plain(draft: Draft) -> bool:
    """Whether it is one recurrence, and not several that could run side by side."""
    recalls = any(isinstance(feed, Recalled) for feed in draft.loop.feeds.values())
    return not recalls and draft.restarts < FEWEST_REPEATS and draft.shortest_lag <= 1


def _in_order(graph: Graph, steps: list[Step]) -> list[Step]:
    """Program order, except that a rolled step pulls ahead of it all that it needs."""
    step_of = {node: step for step in steps if not isinstance(step, int) for node in step.nodes}
    if not step_of:
        return list(graph.nodes)
    args, producers = graph.args, graph.producers
    effectful = [node for node in graph.nodes if graph.ops[node].effectful]
    earlier_effect = dict(zip(effectful[1:], effectful))

    def needs(step: Step) -> list[Step]:
        nodes = [step] if isinstance(step, int) else step.nodes
        sources = {producers[arg] for node in nodes for arg in args[node]}
        sources.update(map(earlier_effect.__getitem__, earlier_effect.keys() & nodes))
        return list(dict.fromkeys(step_of.get(source, source) for source in sorted(sources, reverse=True)))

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
