"""Cutting a graph into partitions that can each run as one piece: loop distribution, then loop fusion.

A statement that does not depend on itself can be batched. Statements that depend on each other form a
recurrence and need a loop. Work that is too big to batch joins the loop that it was traced in.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from reroll.loops.graph import FEWEST_REPEATS, NOBODY, SUMS, Graph, Read, Write, numbered
from reroll.targets.costs import PASSES_TO_STORE, Costs


def strong_components(sources: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """The components of a graph given as each vertex's sources. A component comes after its sources.

    This is Tarjan's algorithm. SciPy has it too, but takes longer to import than most first calls.
    """
    done = len(sources) + 1
    low, stack = [0] * len(sources), []
    for root in range(len(sources)):
        if low[root]:
            continue
        stack.append(root)
        low[root] = len(stack)
        path = [(root, len(stack), iter(sources[root]))]
        while path:
            vertex, height, pending = path[-1]
            for source in pending:
                if not low[source]:
                    stack.append(source)
                    low[source] = len(stack)
                    path.append((source, len(stack), iter(sources[source])))
                    break
                low[vertex] = min(low[vertex], low[source])
            else:
                path.pop()
                if low[vertex] < height:
                    low[path[-1][0]] = min(low[path[-1][0]], low[vertex])
                    continue
                component = stack[height - 1 :]
                del stack[height - 1 :]
                for member in component:
                    low[member] = done
                yield component


_BUSY = 0.5  # kernel launches


@dataclass(eq=False)
class SCC:
    """A strongly connected component of the statements: one statement, or one recurrence."""

    statements: list[list[int]]  # positions in the order of the nodes
    recurrent: bool
    before: set["SCC"] = field(default_factory=set)
    after: list["SCC"] = field(default_factory=list)
    large: bool = False  # better computed inside a loop, if there is one
    heavy: bool = False  # must be computed inside one
    busy: bool = False  # has enough work on each iteration that batching would save no overhead
    wide: bool = False  # fills the vector lanes and fuses, so it costs no more inside a loop
    bulky: bool = False  # storing its results for all iterations costs more than batching saves
    is_chain: bool = (
        False  # only accumulates or fills an array, so is best outside the loop that makes its terms
    )
    is_sum: bool = False
    picks: bool = False  # reads a small part of each of many arrays, which are dear to store
    needs_loop: bool = False
    group: "FusionGroup | None" = None
    level: float = 0

    def __post_init__(self) -> None:
        self.start = min(statement[0] for statement in self.statements)
        self.end = max(statement[-1] for statement in self.statements)
        sizes = [len(statement) for statement in self.statements]
        usual = max(collections.Counter(sizes).items(), key=math.prod)[0] if sizes[1:] else sizes[0]
        self.count = usual  # of iterations


@dataclass(eq=False)
class FusionGroup:
    """The SCCs that one Python loop traced, which can share a loop again."""

    first: SCC
    heavy: bool
    only_sums: bool = True

    def overlap(self, scc: SCC) -> float:
        own = self.first
        shared = min(own.end, scc.end) - max(own.start, scc.start)
        return shared / max(own.end - own.start, scc.end - scc.start, 1)

    def keeps_step_with(self, scc: SCC) -> bool:
        return abs(self.first.count - scc.count) <= 2 and self.overlap(scc) >= 0.5


def sccs_of(graph: Graph, nodes: Sequence[int]) -> list[SCC]:
    """In topological order."""
    labels = numbered(map(graph.statements.__getitem__, nodes))
    order, stops = labels.argsort(kind="stable").tolist(), np.bincount(labels).cumsum().tolist()
    members = [order[start:stop] for start, stop in itertools.pairwise([0, *stops])]
    producers, takers = graph.edges(nodes)
    pairs = (labels[takers] * len(members) + labels[producers])[producers != NOBODY]
    edges = {divmod(pair, len(members)) for pair in set(pairs.tolist())}  # from a statement to its source
    effectful = labels[[graph.ops[node].effectful for node in nodes]]
    edges.update(itertools.pairwise(effectful[::-1].tolist()))
    sources: list[list[int]] = [[] for _ in members]
    for label, source in sorted(edges):
        sources[label].append(source)

    sccs, scc_of = [], {}
    for component in strong_components(sources):
        recurrent = len(component) > 1 or (component[0], component[0]) in edges
        sccs.append(scc := SCC([members[label] for label in component], recurrent))
        scc_of.update(dict.fromkeys(component, scc))
        scc.before = {scc_of[source] for label in component for source in sources[label]} - {scc}
        for earlier in scc.before:
            earlier.after.append(scc)
    return sccs


def weigh(scc: SCC, graph: Graph, nodes: Sequence[int], costs: Costs, resident: int) -> None:
    """Set the flags of `scc`. `resident` is the bytes that the program holds anyway."""
    ops = [graph.ops[nodes[statement[0]]] for statement in scc.statements]
    sizes = [
        _bytes_moved(graph, nodes[statement[0]], nodes[statement[-1]], scc.recurrent)
        for statement in scc.statements
    ]
    for statement, op, (read, made) in zip(scc.statements, ops, sizes):
        if costs.too_big_to_batch(max(made, read), len(statement)):
            scc.large = True
            # Fused work on arrays that exist anyway needs no room of its own.
            scc.heavy |= len(statement) * max(made, read) > resident or (
                op.cost.kernels > 0 and costs.too_big_to_batch(made, len(statement))
            )
    scc.is_sum = all(op.primitive in SUMS for op in ops)
    scc.needs_loop = scc.recurrent or scc.heavy or not ops[0].pure
    cost, (read, made) = ops[0].cost, sizes[0]
    if type(ops[0]) is Read and not scc.recurrent:
        first, last = (graph.args[nodes[scc.statements[0][at]]][0] for at in (0, -1))
        whole = graph.types[first].nbytes
        scc.picks = first != last and 2 * made <= whole and scc.count * whole > costs.cached_bytes
    launch = _BUSY * costs.kernel if cost.calls else costs.looped_kernel
    if cost.products:
        # One big product is far faster than many small ones, unless it is mostly a matter of storing them.
        scc.bulky = made > PASSES_TO_STORE * read and PASSES_TO_STORE * made * costs.copied_byte > launch
    else:
        scc.busy = cost.kernels > 0 and cost.work * costs.work > launch
        scc.wide = not cost.kernels and cost.largest >= costs.vector_bytes
        scc.bulky = scc.wide and made * scc.count > PASSES_TO_STORE * costs.cached_bytes


def _bytes_moved(graph: Graph, first: int, last: int, recurrent: bool) -> tuple[int, int]:
    """The largest array that one member of a statement takes of its own, and the largest that it makes."""
    op = graph.ops[first]
    made = graph.types[first].nbytes if type(op) is Write and not recurrent else op.cost.largest
    if type(op) is Read or (type(op) is Write and recurrent):
        return 0, made
    varying = (one for one, other in zip(graph.args[first], graph.args[last]) if one != other)
    return max((graph.types[arg].nbytes for arg in varying), default=0), made


# --- Fusion ---

_MOST_IN_CHAIN = 4  # statements
_NEAREST = 16  # groups that are tried for an SCC, which keeps the search linear


@dataclass
class Partition:
    nodes: list[int]  # in program order
    looped: bool = False  # must run an iteration at a time
    heavy: bool = False  # too big to hold for all iterations at once
    independent: int = 0  # how many of the nodes are outside every recurrence


def find_partitions(
    graph: Graph, nodes: Sequence[int], costs: Costs, resident: int, is_chain: Callable[[list[int]], bool]
) -> Iterator[Partition]:
    """Partitions among which there is no cycle. `resident` is the bytes that the program holds anyway."""
    sccs = sccs_of(graph, nodes)
    repeated = [scc for scc in sccs if scc.recurrent or scc.count >= FEWEST_REPEATS]
    for scc in repeated:
        weigh(scc, graph, nodes, costs, resident)
        if scc.recurrent and not scc.large and len(scc.statements) <= _MOST_IN_CHAIN:
            chain = [nodes[at] for at in sorted(itertools.chain(*scc.statements))]
            scc.is_chain = all(type(graph.ops[node]) is Write for node in chain) or is_chain(chain)
    _assign_groups(repeated)
    _absorb_reads(repeated)
    _absorb_enclosed(sccs)
    _absorb_producers(sccs)
    _assign_levels(sccs)
    merged: dict[object, list[SCC]] = collections.defaultdict(list)
    for scc in sccs:
        merged[(scc.group, scc.level) if scc.group else scc].append(scc)
    for members in merged.values():
        if members[0].group and any(scc.needs_loop for scc in members):
            positions = sorted(
                itertools.chain(*(statement for scc in members for statement in scc.statements))
            )
            independent = sum(len(scc.statements[0]) for scc in members if not scc.recurrent)
            heavy = any(scc.large for scc in members)
            yield Partition(
                [nodes[at] for at in positions], looped=True, heavy=heavy, independent=independent
            )
        else:
            yield from (Partition([nodes[at] for at in scc.statements[0]]) for scc in members)


def _assign_groups(repeated: list[SCC]) -> None:
    by_start = sorted(repeated, key=lambda scc: scc.start)
    groups: list[FusionGroup] = []
    running: list[FusionGroup] = []
    for scc in by_start:
        if scc.needs_loop:
            running = [group for group in running if group.first.end > scc.start]
            scc.group = None if scc.is_chain else _join(running, scc)
            if scc.group is None:
                scc.group = FusionGroup(scc, scc.large)
                if not scc.is_chain:
                    groups.append(scc.group)
                    running.append(scc.group)
            scc.group.only_sums &= scc.is_sum
    starts = [group.first.start for group in groups]
    for scc in by_start:
        if not scc.needs_loop and (scc.large or scc.busy):
            near = bisect.bisect(starts, scc.start)
            # A batch is spread over the cores. Only a lack of room is a reason to give that up for a sum.
            nearest = groups[max(near - _NEAREST, 0) : near + _NEAREST]
            scc.group = _join([group for group in nearest if scc.large or not group.only_sums], scc)


def _join(groups: list[FusionGroup], scc: SCC) -> FusionGroup | None:
    for group in groups:
        if group.keeps_step_with(scc) or (group.heavy and scc.large and group.overlap(scc) >= 0.8):
            group.heavy |= scc.large
            return group
    return None


def _absorb_reads(repeated: list[SCC]) -> None:
    """Batching the reads of a loop's carry would store the whole carry of every iteration."""
    for scc in repeated:
        if scc.group is None and scc.picks:
            group, *others = {source.group for source in scc.before if source.recurrent} or {None}
            if group and not others and group.keeps_step_with(scc):
                scc.group = group


def _absorb_enclosed(sccs: list[SCC]) -> None:
    """Batching work between two parts of a loop splits it, and stores all that crosses between them."""

    any_large = any(scc.large for scc in sccs)

    def takes(group: FusionGroup, scc: SCC) -> bool:
        if scc.count == 1:  # such as the first step of a sum, which differs from the others
            return group.heavy and group.first.start <= scc.start <= group.first.end
        return (group.heavy and group.overlap(scc) >= 0.5) or (scc.wide and group.keeps_step_with(scc))

    def reached(
        ordered: list[SCC], neighbours: Callable[[SCC], Iterable[SCC]]
    ) -> dict[SCC, set[FusionGroup]]:
        found: dict[SCC, set[FusionGroup]] = {}
        for scc in ordered:
            if scc.group is None and (scc.count > 1 or any_large):
                near = ({other.group} if other.group else found.get(other, ()) for other in neighbours(scc))
                found[scc] = {group for groups in near for group in groups if takes(group, scc)}
        return found

    upstream = reached(sccs, lambda scc: scc.before)
    downstream = reached(sccs[::-1], lambda scc: scc.after)
    for scc, groups in upstream.items():
        scc.group = min(groups & downstream[scc], key=lambda group: group.first.start, default=None)


def _absorb_producers(sccs: list[SCC]) -> None:
    """Batching bulky work that only one loop uses would send its results through memory for nothing."""
    for scc in reversed(sccs):
        if scc.group is None and scc.bulky:
            # The first step of a sum differs from the others, and goes into the loop along with its term.
            firsts = [
                other for other in scc.after if other.count == 1 and other.group is None and other.after
            ]
            takers = {last for other in scc.after for last in (other.after if other in firsts else [other])}
            group, *others = {taker.group for taker in takers} or {None}
            if group and not others and group.keeps_step_with(scc) and not group.first.is_chain:
                for member in (scc, *firsts):
                    member.group = group


def _assign_levels(sccs: list[SCC]) -> None:
    """Number the SCCs so that those of one group and one level can be merged without making a cycle."""

    def rise(source: SCC, target: SCC) -> bool:
        return source.group is not None and source.group is not target.group

    highest: dict[FusionGroup | None, float] = {}
    for scc in sccs:
        scc.level = max((source.level + rise(source, scc) for source in scc.before), default=0)
        highest[scc.group] = max(highest.get(scc.group, 0), scc.level)
    highest[None] = math.inf
    for scc in reversed(sccs):
        scc.level = min([highest[scc.group], *[target.level - rise(scc, target) for target in scc.after]])
