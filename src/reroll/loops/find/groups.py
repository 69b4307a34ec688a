"""Cutting a graph into groups that can each run as one piece: loop distribution, then loop fusion.

A family that does not depend on itself can be batched. Families that depend on each other form a
recurrence and need a loop. Work that is too big to batch joins the loop that it was traced in.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from reroll.loops.costs import PASSES_TO_STORE, Costs
from reroll.loops.dataflow import FEWEST_REPEATS, Graph
from reroll.loops.find.components import strong_components
from reroll.loops.ops import Read, Write
from reroll.loops.rules import SUMS

_MOST_IN_CHAIN = 4  # families
_BUSY = 0.5  # kernel launches
_NEAREST = 16  # tracks that are tried for a unit, which keeps the search linear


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
    heavy: bool = False  # must be computed inside one
    busy: bool = False  # has enough work on each iteration that batching would save no overhead
    wide: bool = False  # fills the vector lanes and fuses, so it costs no more inside a loop
    bulky: bool = False  # storing its results for all iterations costs more than batching saves
    is_chain: bool = False  # only accumulates, or fills an array: better outside the loop that feeds it
    is_sum: bool = False
    needs_loop: bool = False
    track: "_Track | None" = None
    level: float = 0

    def __post_init__(self) -> None:
        self.start = min(family[0] for family in self.families)
        self.end = max(family[-1] for family in self.families)
        sizes = [len(family) for family in self.families]
        self.count = (
            sizes[0] if len(sizes) == 1 else max(collections.Counter(sizes).items(), key=math.prod)[0]
        )


@dataclass(eq=False)
class _Track:
    """The units of one Python loop."""

    first: _Unit
    heavy: bool
    only_sums: bool = True

    def overlap(self, unit: _Unit) -> float:
        own = self.first
        shared = min(own.end, unit.end) - max(own.start, unit.start)
        return shared / max(own.end - own.start, unit.end - unit.start, 1)

    def keeps_step_with(self, unit: _Unit) -> bool:
        return abs(self.first.count - unit.count) <= 2 and self.overlap(unit) >= 0.5


def find_groups(
    graph: Graph, nodes: Sequence[int], costs: Costs, resident: int, is_chain: Callable[[list[int]], bool]
) -> Iterator[Group]:
    """Groups among which there is no cycle. `resident` is the bytes that the program holds anyway."""
    units = _units(graph, nodes)
    repeated = [unit for unit in units if unit.recurrent or unit.count >= FEWEST_REPEATS]
    for unit in repeated:
        _weigh(unit, graph, nodes, costs, resident)
        if unit.recurrent and not unit.large and len(unit.families) <= _MOST_IN_CHAIN:
            chain = [nodes[at] for at in sorted(itertools.chain(*unit.families))]
            unit.is_chain = all(type(graph.ops[node]) is Write for node in chain) or is_chain(chain)
    _assign_tracks(repeated)
    _absorb_enclosed(units)
    _absorb_feeders(units)
    _assign_levels(units)
    merged: dict[object, list[_Unit]] = collections.defaultdict(list)
    for unit in units:
        merged[(unit.track, unit.level) if unit.track else unit].append(unit)
    for members in merged.values():
        if members[0].track and any(unit.needs_loop for unit in members):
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
    edges.update(itertools.pairwise(effectful))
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
    for family in reversed(unit.families):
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
    load = op.load
    unit.is_sum = all(graph.ops[nodes[family[0]]].name in SUMS for family in unit.families)
    unit.needs_loop = unit.recurrent or unit.heavy or not op.pure
    launch = _BUSY * costs.kernel if load.calls else costs.looped_kernel
    if load.products:
        # One big product is far faster than many small ones, unless it is mostly a matter of storing them.
        stored = PASSES_TO_STORE * made * costs.copied_byte
        unit.bulky = made > PASSES_TO_STORE * read and stored > launch
    else:
        unit.busy = load.kernels > 0 and load.work * costs.work > launch
        unit.wide = not load.kernels and load.largest >= costs.vector_bytes
        unit.bulky = unit.wide and made * unit.count > PASSES_TO_STORE * costs.cached_bytes


def _assign_tracks(repeated: list[_Unit]) -> None:
    by_start = sorted(repeated, key=lambda unit: unit.start)
    tracks: list[_Track] = []
    running: list[_Track] = []
    for unit in by_start:
        if unit.needs_loop:
            running = [track for track in running if track.first.end > unit.start]
            unit.track = None if unit.is_chain else _join(running, unit)
            if unit.track is None:
                unit.track = _Track(unit, unit.large)
                for listed in () if unit.is_chain else (tracks, running):
                    listed.append(unit.track)
            unit.track.only_sums &= unit.is_sum
    starts = [track.first.start for track in tracks]
    for unit in by_start:
        if not unit.needs_loop and (unit.large or unit.busy):
            near = bisect.bisect(starts, unit.start)
            # A batch is spread over the cores. Only a lack of room is a reason to give that up for a sum.
            nearest = tracks[max(near - _NEAREST, 0) : near + _NEAREST]
            unit.track = _join([track for track in nearest if unit.large or not track.only_sums], unit)


def _join(tracks: list[_Track], unit: _Unit) -> _Track | None:
    for track in tracks:
        if track.keeps_step_with(unit) or (track.heavy and unit.large and track.overlap(unit) >= 0.8):
            track.heavy |= unit.large
            return track
    return None


def _absorb_enclosed(units: list[_Unit]) -> None:
    """Batching work between two parts of a loop splits it, and stores all that crosses between them."""

    any_large = any(unit.large for unit in units)

    def takes(track: _Track, unit: _Unit) -> bool:
        if unit.count == 1:  # such as the first step of a sum, which differs from the others
            return track.heavy and track.first.start <= unit.start <= track.first.end
        return (track.heavy and track.overlap(unit) >= 0.5) or (unit.wide and track.keeps_step_with(unit))

    def reached(
        ordered: list[_Unit], neighbours: Callable[[_Unit], Iterable[_Unit]]
    ) -> dict[_Unit, set[_Track]]:
        found: dict[_Unit, set[_Track]] = {}
        for unit in ordered:
            if unit.track is None and (unit.count > 1 or any_large):
                near = ({other.track} if other.track else found.get(other, ()) for other in neighbours(unit))
                found[unit] = {track for tracks in near for track in tracks if takes(track, unit)}
        return found

    upstream, downstream = (
        reached(units, lambda unit: unit.before),
        reached(units[::-1], lambda unit: unit.after),
    )
    for unit, tracks in upstream.items():
        unit.track = min(tracks & downstream[unit], key=lambda track: track.first.start, default=None)


def _absorb_feeders(units: list[_Unit]) -> None:
    """Batching bulky work that only one loop uses would send its results through memory for nothing."""
    for unit in reversed(units):
        if unit.track is None and unit.bulky:
            # The first step of a sum differs from the others, and goes into the loop along with its term.
            firsts = [
                other for other in unit.after if other.count == 1 and other.track is None and other.after
            ]
            takers = {last for other in unit.after for last in (other.after if other in firsts else [other])}
            track, *others = {taker.track for taker in takers} or {None}
            if track and not others and track.keeps_step_with(unit) and not track.first.is_chain:
                for member in (unit, *firsts):
                    member.track = track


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
