"""Cutting a graph into groups that can each run as one piece: loop distribution, then loop fusion.

A family that does not depend on itself can be batched. Families that depend on each other form a
recurrence and need a loop. Work that is too big to batch joins the loop that it was traced in.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from reroll.loops.costs import Costs
from reroll.loops.dataflow import Graph
from reroll.loops.find.components import strong_components
from reroll.loops.ops import Read, Write

FEWEST_REPEATS = 3


@dataclass
class Group:
    nodes: list[int]  # in program order
    looped: bool = False  # must run an iteration at a time
    heavy: bool = False  # too big to hold for all iterations at once
    independent: int = 0  # how many of the nodes are outside every recurrence


@dataclass(eq=False)
class _Unit:
    """One family, or one recurrence."""

    families: list[list[int]]  # positions in the order of the nodes
    recurrent: bool
    before: set["_Unit"] = field(default_factory=set)
    after: list["_Unit"] = field(default_factory=list)
    large: bool = False  # better computed inside a loop, if there is one
    heavy: bool = False
    track: "_Track | None" = None
    level: float = 0

    def __post_init__(self) -> None:
        self.start = min(family[0] for family in self.families)
        self.end = max(family[-1] for family in self.families)
        sizes = [len(family) for family in self.families]
        self.count = sizes[0] if len(sizes) == 1 else collections.Counter(sizes).most_common(1)[0][0]


@dataclass(eq=False)
class _Track:
    """The units of one Python loop."""

    first: _Unit
    heavy: bool

    def spans(self, unit: _Unit) -> bool:
        own = self.first
        overlap = min(own.end, unit.end) - max(own.start, unit.start)
        return 2 * overlap >= max(own.end - own.start, unit.end - unit.start)

    def keeps_step_with(self, unit: _Unit) -> bool:
        return abs(self.first.count - unit.count) <= 2


def find_groups(graph: Graph, nodes: Sequence[int], costs: Costs, resident: int) -> Iterator[Group]:
    """Groups among which there is no cycle. `resident` is the bytes that the program holds anyway."""
    units = _units(graph, nodes)
    repeated = [unit for unit in units if unit.recurrent or unit.count >= FEWEST_REPEATS]
    for unit in repeated:
        _weigh(unit, graph, nodes, costs, resident)
    _assign_tracks(repeated, graph, nodes)
    _absorb_enclosed(units)
    _assign_levels(units)
    merged: dict[object, list[_Unit]] = collections.defaultdict(list)
    for unit in units:
        merged[(unit.track, unit.level) if unit.track else unit].append(unit)
    for members in merged.values():
        if members[0].track and any(_needs_loop(unit, graph, nodes) for unit in members):
            positions = sorted(at for unit in members for family in unit.families for at in family)
            independent = sum(len(unit.families[0]) for unit in members if not unit.recurrent)
            yield Group(
                [nodes[at] for at in positions], True, any(unit.large for unit in members), independent
            )
        else:
            yield from (Group([nodes[at] for at in unit.families[0]]) for unit in members)


def _units(graph: Graph, nodes: Sequence[int]) -> list[_Unit]:
    """In topological order."""
    numbers: dict[object, int] = {}
    labels = [numbers.setdefault(family, len(numbers)) for family in map(graph.families.__getitem__, nodes)]
    label_of, args, producers = dict(zip(nodes, labels)).get, graph.args, graph.producers
    edges = {(label_of(producers[arg]), label) for node, label in zip(nodes, labels) for arg in args[node]}
    effectful = [label for node, label in zip(nodes, labels) if graph.ops[node].effectful]
    edges.update(zip(effectful, effectful[1:]))
    members: list[list[int]] = [[] for _ in numbers]
    for at, label in enumerate(labels):
        members[label].append(at)
    sources: list[list[int]] = [[] for _ in numbers]
    for source, label in edges:
        if source is not None:
            sources[label].append(source)
    for row in sources:
        row.sort()  # the hash of None differs between processes, and so does the order of `edges`

    units, unit_of = [], {}
    for component in strong_components(sources):
        recurrent = len(component) > 1 or (component[0], component[0]) in edges
        units.append(unit := _Unit([members[label] for label in component], recurrent))
        unit_of.update(dict.fromkeys(component, unit))
        unit.before = {unit_of[source] for label in component for source in sources[label]} - {unit}
        for earlier in unit.before:
            earlier.after.append(unit)
    return units


def _weigh(unit: _Unit, graph: Graph, nodes: Sequence[int], costs: Costs, resident: int) -> None:
    for family in unit.families:
        first, last = nodes[family[0]], nodes[family[-1]]
        op = graph.ops[first]
        made = graph.types[first].nbytes if type(op) is Write and not unit.recurrent else op.load.largest
        varying = [a for a, b in zip(graph.args[first], graph.args[last]) if a != b]
        windowed = type(op) is Read or (type(op) is Write and unit.recurrent)
        read = 0 if windowed else max((graph.types[arg].nbytes for arg in varying), default=0)
        if costs.too_big_to_batch(max(made, read), len(family)):
            unit.large = True
            # Fused work on arrays that exist anyway needs no room of its own.
            unit.heavy |= len(family) * max(made, read) > resident or (
                op.load.kernels > 0 and costs.too_big_to_batch(made, len(family))
            )


def _needs_loop(unit: _Unit, graph: Graph, nodes: Sequence[int]) -> bool:
    return unit.recurrent or unit.heavy or not graph.ops[nodes[unit.start]].pure


def _assign_tracks(repeated: list[_Unit], graph: Graph, nodes: Sequence[int]) -> None:
    tracks: list[_Track] = []
    by_start = sorted(repeated, key=lambda unit: unit.start)
    looped = [unit for unit in by_start if _needs_loop(unit, graph, nodes)]
    waiting = collections.deque(
        unit for unit in by_start if unit.large and not _needs_loop(unit, graph, nodes)
    )
    every: list[_Track] = []
    for unit in looped:
        tracks = [track for track in tracks if track.first.end > unit.start]
        # A light fill becomes one array expression, which it could not inside a loop.
        alone = not unit.large and all(type(graph.ops[nodes[family[0]]]) is Write for family in unit.families)
        for track in () if alone else tracks:
            if track.spans(unit) and (track.keeps_step_with(unit) or (track.heavy and unit.large)):
                unit.track = track
                track.heavy |= unit.large
                break
        else:
            unit.track = _Track(unit, unit.large)
            if not alone:
                tracks.append(unit.track)
                every.append(unit.track)
    for unit in waiting:
        fitting = (
            track for track in every if track.spans(unit) and (track.heavy or track.keeps_step_with(unit))
        )
        unit.track = next(fitting, None)
        if unit.track:
            unit.track.heavy = True


def _absorb_enclosed(units: list[_Unit]) -> None:
    """Batching small work between two big parts of a loop would store all that crosses between them."""

    def reached(ordered: list[_Unit], neighbours: str) -> dict[_Unit, set[_Track]]:
        found: dict[_Unit, set[_Track]] = {}
        for unit in ordered:
            if unit.track is None and unit.count > 1:
                near = [
                    {other.track} if other.track else found.get(other, ())
                    for other in getattr(unit, neighbours)
                ]
                found[unit] = {
                    track for tracks in near for track in tracks if track.heavy and track.spans(unit)
                }
        return found

    if any(unit.large for unit in units):
        upstream, downstream = reached(units, "before"), reached(units[::-1], "after")
        for unit, tracks in upstream.items():
            unit.track = min(tracks & downstream[unit], key=lambda track: track.first.start, default=None)


def _assign_levels(units: list[_Unit]) -> None:
    """Levels rise wherever a value leaves a track, so merging a track's units of one level makes no cycle."""

    def rise(source: _Unit, target: _Unit) -> bool:
        return source.track is not None and source.track is not target.track

    highest: dict[_Track | None, float] = {}
    for unit in units:
        unit.level = max((source.level + rise(source, unit) for source in unit.before), default=0)
        highest[unit.track] = max(highest.get(unit.track, 0), unit.level)
    highest[None] = math.inf
    for unit in reversed(units):
        unit.level = min([highest[unit.track], *[target.level - rise(unit, target) for target in unit.after]])
