"""What became of each loop in the user's source, and why, as data. `report/loops.py` has the words."""

import dis
import enum
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from jax.extend.core import JaxprEqn

from reroll import _jax
from reroll.ir.primitives import FACTS, OPAQUE, P, outlined_p
from reroll.ir.source import UNKNOWN, Frame, Place, line_at, loops_at
from reroll.loops.graph import FEWEST_REPEATS, Graph, Statement, TraceSite, ValueType, Windowed
from reroll.loops.plan import Batch, Fill, Loop, Reduce, Step
from reroll.provenance import is_library_file, is_program_file

LoopForm = Literal["scan", "batch", "reduce", "unrolled"]


class Reason(enum.Enum):
    """The remarks that carry no figures."""

    TOO_SHORT = enum.auto()
    SMALL_PART = enum.auto()
    IRREGULAR = enum.auto()
    UNUSED = enum.auto()
    LOOP_INVARIANT = enum.auto()
    ALONG_SHARDS = enum.auto()
    MAY_BE_SHARDED = enum.auto()
    OPERANDS_DIFFER = enum.auto()
    FRAGMENTED = enum.auto()
    SLOW_TO_STACK = enum.auto()
    PARTLY_USED = enum.auto()
    FOLDS_AWAY = enum.auto()
    OVER_MEMORY_LIMIT = enum.auto()
    CONSTANTS_TOO_LARGE = enum.auto()


@dataclass(frozen=True)
class TooSlow:
    slowdown: float
    many_arrays: bool


@dataclass(frozen=True)
class CopiesTooMuch:
    nbytes: int
    leaves: bool  # whether they are mostly arguments or results, which the caller could hold stacked


@dataclass(frozen=True)
class NoPaddingRule:
    primitive: str


@dataclass(frozen=True)
class PaddingLoses:
    waste: float
    slowdown: float | None = None  # if it would roll, and run too slowly
    nbytes: int | None = None  # if it would roll, and hold this much more


@dataclass(frozen=True)
class Padded:
    waste: float  # the elements that it works on, for each one as traced
    buckets: int
    trade: "Trade | None" = None
    joined: bool = False  # its arrays lie end to end instead, and need no padding


@dataclass(frozen=True)
class ShapesDiffer:
    variable: str | None
    first: ValueType
    second: ValueType
    appends: bool  # whether the loop adds pieces to an array
    obstacle: "NoPaddingRule | PaddingLoses | None" = None  # why it was not padded to one shape


@dataclass(frozen=True)
class ParameterDiffers:
    primitive: str
    parameter: str


@dataclass(frozen=True)
class Trade:
    slowdown: float
    saved: float  # compile seconds


@dataclass(frozen=True)
class Rerolled:
    unroll: int
    partly_batched: bool
    trade: Trade | None
    rest: "Remark | None" = None  # why a good part of it stays unrolled
    padded: Padded | None = None


@dataclass(frozen=True)
class PassFailed:
    error: Exception


Remark = Reason | TooSlow | CopiesTooMuch | ShapesDiffer | ParameterDiffers | Trade | Rerolled | PassFailed
SiteRemarks = dict[TraceSite, Remark]


@dataclass(frozen=True)
class LoopOutcome:
    place: Place  # the `for` line
    trips: int
    form: LoopForm
    remark: Remark
    equations_before: int
    equations_after: int
    outer: Place | None = None  # a loop around it, whose iterations `trips` includes


@dataclass(frozen=True)
class PaddingOutcome:
    place: Place  # the `for` line
    remark: Padded | NoPaddingRule | PaddingLoses
    trips: int
    equations_before: int


def with_padding(remarks: Sequence[object]) -> list[object]:
    """`remarks`, with what the padding pass says of a loop worked into what the loop pass says of it."""
    padding = {one.place: one for one in remarks if isinstance(one, PaddingOutcome)}

    def completed(loop: LoopOutcome) -> LoopOutcome:
        own = padding[loop.place]
        if isinstance(own.remark, Padded):
            trips = own.trips if own.remark.buckets > 1 else loop.trips  # each bucket is a loop of its own
            loop = replace(loop, trips=trips, equations_before=own.equations_before)
        match loop.remark, own.remark:
            case Rerolled() as rolled, Padded() as padded:
                return replace(loop, remark=replace(rolled, padded=padded, trade=padded.trade))
            case ShapesDiffer() as shapes, (NoPaddingRule() | PaddingLoses()) as obstacle:
                return replace(loop, remark=replace(shapes, obstacle=obstacle))
            case Rerolled(rest=ShapesDiffer() as shapes) as rolled, (
                NoPaddingRule() | PaddingLoses()
            ) as obstacle:
                return replace(loop, remark=replace(rolled, rest=replace(shapes, obstacle=obstacle)))
        return loop

    others = [one for one in remarks if not isinstance(one, PaddingOutcome)]
    # The loop pass sees only what lies between the statements of a joined loop, which may be nothing.
    for place, own in padding.items():
        if isinstance(own.remark, Padded) and own.remark.joined:
            seen = [one for one in others if isinstance(one, LoopOutcome) and one.place == place]
            if all(one.form == "unrolled" for one in seen):
                size = own.equations_before // own.trips + sum(one.equations_after for one in seen)
                others = [one for one in others if one not in seen]
                others.append(LoopOutcome(place, own.trips, "batch", Rerolled(1, False, None), 0, size))
    return [
        completed(one) if isinstance(one, LoopOutcome) and one.place in padding else one for one in others
    ]


def is_about_stacking(remark: Remark) -> bool:
    """Whether a loop stays unrolled only because of its separate arrays."""
    return isinstance(remark, CopiesTooMuch) or remark in (Reason.MAY_BE_SHARDED, Reason.SLOW_TO_STACK)


def undone(loop: LoopOutcome, reason: Reason) -> LoopOutcome:
    if loop.form == "unrolled":
        return loop
    return replace(loop, form="unrolled", remark=reason, equations_after=loop.equations_before, outer=None)


def add_remark(remarks: SiteRemarks, graph: Graph, nodes: Sequence[int], remark: Remark) -> None:
    """Keep each site's first objection, since later ones often only follow from it."""
    for statement in dict.fromkeys(map(graph.statements.__getitem__, nodes)):
        if not _is_objection(remarks.get(statement.site, Reason.TOO_SHORT)) or isinstance(remark, Trade):
            remarks[statement.site] = remark


def _is_objection(remark: Remark) -> bool:
    return remark is not Reason.TOO_SHORT and not isinstance(remark, Trade)


# --- Source loops ---


@dataclass(frozen=True)
class _SourceLoop:
    place: Place  # the user's innermost `for` line; if there is none, the line that led to the repeats
    outer: Place | None = None  # the user's loop around that one
    is_loop: bool = True  # False for the likes of `tree.map`, `sum` and a library's own loop


def _source_loop(site: TraceSite) -> tuple[_SourceLoop, bool]:
    """The loop that a site is in, and whether no library's loop lies in between."""
    frames = [frame for frame in site.frames if is_program_file(frame[0].co_filename)]
    own = [frame for frame in frames if not is_library_file(frame[0].co_filename)] or frames
    loops = [(frame, Place(frame[0].co_filename, line)) for frame in own for line in loops_at(*frame)]
    if not loops:
        callers = [frame for frame in own if frame in _outside_recursion(site.frames)] or own
        return _SourceLoop(_place(callers[0]) if callers else UNKNOWN, is_loop=False), True
    within = site.frames[: site.frames.index(loops[0][0])]
    direct = not any(loops_at(*frame) for frame in within)
    return _SourceLoop(loops[0][1], loops[1][1] if loops[1:] else None), direct


def place_of_loop(site: TraceSite) -> Place:
    return _source_loop(site)[0].place


def _outside_recursion(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Those outside a function that is calling itself, as `lax.associative_scan` does on each level."""
    for at, ((code, _), (caller, _)) in enumerate(itertools.pairwise(frames)):
        if code is caller and code.co_name in (*code.co_freevars, *code.co_names):
            return frames[at:]
    return frames


def _assigned_name(site: TraceSite) -> str | None:
    """The variable that the user's innermost line stores the result in, if it does so at once."""
    for code, offset in site.frames:
        if is_program_file(code.co_filename):
            following = next((step for step in dis.get_instructions(code) if step.offset > offset), None)
            if following and following.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_NAME")):
                return following.argval if isinstance(following.argval, str) else following.argval[0]
            return None
    return None


def _place(frame: Frame) -> Place:
    return Place(frame[0].co_filename, line_at(*frame))


# --- One outcome for each source loop ---

_LONG = 40  # equations
_NOTABLE = 0.15  # of its equations
_ROLLED_FORMS: tuple[LoopForm, ...] = "scan", "reduce", "batch"


@dataclass
class _LoopTotals:
    """What the statements of one source loop add up to."""

    before: int = 0
    after: int = 0
    computes: bool = False
    unroll: int = 1
    remarks: list[Remark] = field(default_factory=list)  # the planner's, earliest first
    forms: Counter[LoopForm] = field(default_factory=Counter)  # equations before, by what became of them
    sizes: dict[bool, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))  # of its statements
    # A node of each statement, by its site and operation.
    variants: dict[tuple[TraceSite, Hashable], list[int]] = field(default_factory=lambda: defaultdict(list))
    left: Counter[Statement] = field(default_factory=Counter)  # the equations of each that stay unrolled

    @property
    def trips(self) -> int:
        """The most times that a good part of its body ran. A library's loops count as a last resort."""
        sizes = self.sizes[True] or self.sizes[False]
        usual = [size for size, statements in sizes.items() if 4 * statements >= sizes.total()]
        return max(usual or sizes, default=0)


def outcomes(graph: Graph, steps: Sequence[Step], remarks: SiteRemarks) -> list[LoopOutcome]:
    examples = {statement: node for node, statement in enumerate(graph.statements) if statement}
    sizes = Counter(graph.statements)
    calls = Counter[tuple[TraceSite, Hashable]]()
    for statement, node in examples.items():
        calls[statement.site, graph.ops[node].operation] += statement.traced
    repeated = dict.fromkeys(site for (site, _), count in calls.items() if count >= FEWEST_REPEATS)
    places = {site: _source_loop(site) for site in repeated}
    all_totals: dict[_SourceLoop, _LoopTotals] = defaultdict(_LoopTotals)
    for statement, node in examples.items():
        if statement.site in places and graph.eqns[node].primitive not in (P.unstack, P.split, outlined_p):
            place, direct = places[statement.site]
            totals, op = all_totals[place], graph.ops[node]
            totals.variants[statement.site, op.operation].append(node)
            totals.before += sizes[statement] * op.cost.equations + statement.absorbed
            totals.sizes[direct][statement.traced] += statement.traced > 1
            totals.computes |= FACTS.get(op.primitive, OPAQUE).work >= 1 and not isinstance(op, Windowed)
    _count_steps(graph, steps, {site: all_totals[place] for site, (place, _) in places.items()})
    for site, remark in remarks.items():
        if site in places:
            all_totals[places[site][0]].remarks.append(remark)
    made = ((place, _outcome(graph, place, sums), sums) for place, sums in all_totals.items() if sums.before)
    reported = (outcome for place, outcome, totals in made if _is_worth_reporting(place, outcome, totals))
    return sorted(reported, key=lambda outcome: outcome.place)


def _is_worth_reporting(where: _SourceLoop, outcome: LoopOutcome, totals: _LoopTotals) -> bool:
    """Repeats that the user wrote no loop for matter only if they were rolled, or are long."""
    own = where.place != UNKNOWN and not is_library_file(where.place.file)
    notable = outcome.form != "unrolled" or (own and outcome.equations_after >= _LONG)
    return outcome.trips >= FEWEST_REPEATS and ((own and where.is_loop) or (totals.computes and notable))


def _count_steps(
    graph: Graph,
    steps: Sequence[Step],
    all_totals: dict[TraceSite, _LoopTotals],
    outer: LoopForm = "unrolled",
    times: int = 1,
) -> None:
    def count(statement: Statement, form: LoopForm, before: int, after: int) -> None:
        if totals := all_totals.get(statement.site):
            totals.forms[form] += before * times
            totals.after += after
            totals.left[statement] += after if form == "unrolled" else 0

    for step in steps:
        if isinstance(step, Loop):
            inner: LoopForm = "batch" if step.batched else "scan"
            _count_steps(step.body, step.steps, all_totals, inner, times * step.trips)
            if totals := all_totals.get(step.body.statements[step.body.nodes[0]].site):
                totals.unroll = max(totals.unroll, step.unroll)
                totals.after += 0 if step.batched else 1
            continue
        nodes = [step] if isinstance(step, int) else step.nodes
        form: LoopForm = (
            "batch" if isinstance(step, Batch | Fill) else "reduce" if isinstance(step, Reduce) else outer
        )
        size = graph.ops[nodes[0]].cost.equations
        count(graph.statements[nodes[0]], form, size * len(nodes), size)


def _outcome(graph: Graph, where: _SourceLoop, totals: _LoopTotals) -> LoopOutcome:
    rolled, left = [form for form in _ROLLED_FORMS if totals.forms[form]], totals.forms["unrolled"]
    trips, difference = totals.trips, _difference(graph, where, totals)
    objection = next(filter(_is_objection, totals.remarks), None)
    ops = ({graph.ops[node] for node in nodes} for nodes in totals.variants.values())
    cuts = max((sum(op.crosses_devices for op in variants) for variants in ops), default=0)
    form: LoopForm = "unrolled"
    remark: Remark
    if rolled and 2 * left <= totals.forms.total():
        trade = next((remark for remark in totals.remarks if isinstance(remark, Trade)), None)
        rest = None
        if left >= max(_LONG, _NOTABLE * totals.forms.total()):
            rest = difference.remark if difference else objection
            trips = max(trips, difference.trips if difference else 0)
        form, remark = rolled[0], Rerolled(totals.unroll, "batch" in rolled[1:], trade, rest)
    elif cuts >= FEWEST_REPEATS:
        trips, remark = max(trips, cuts), Reason.ALONG_SHARDS
    elif difference:
        trips, remark = max(trips, difference.trips), difference.remark
    elif not totals.after:
        remark = Reason.UNUSED
    elif totals.after * trips <= 2 * totals.before and trips > FEWEST_REPEATS:
        form, remark = "batch", Reason.LOOP_INVARIANT
    elif totals.remarks or totals.before < _LONG:
        remark = objection or Reason.TOO_SHORT
    else:
        trips, remark = max(trips, *(_visits(site) for site, _ in totals.variants)), Reason.IRREGULAR
    return LoopOutcome(where.place, trips, form, remark, totals.before, totals.after, where.outer)


# --- How the iterations of a loop differ ---


class _Difference(NamedTuple):
    remark: Remark
    trips: int


def _visits(site: TraceSite) -> int:
    return max(site.visits.values(), default=0)


def _difference(graph: Graph, where: _SourceLoop, totals: _LoopTotals) -> _Difference | None:
    """What changes between iterations, if that is what keeps most of the unrolled equations as they are."""
    found: list[tuple[int, TraceSite, Remark]] = []
    joins = (nodes for (_, operation), nodes in totals.variants.items() if operation is P.concatenate)
    appends = where.is_loop and any(_extends_itself(graph, nodes) for nodes in joins)
    for (site, _), nodes in totals.variants.items():
        # One line may apply an operation in several roles. Those that every iteration has do not vary.
        rare = [node for node in nodes if graph.statements[node].traced < _visits(site)]
        if len(variants := list({graph.ops[node]: node for node in rare}.values())) >= FEWEST_REPEATS:
            weight = sum(totals.left[graph.statements[node]] for node in rare)
            found.append((weight, site, _what_varies(graph, site, variants, appends)))
    # The parts that do repeat are often declined only for passing values to those that do not.
    objection = next(filter(_is_objection, totals.remarks), None)
    follows = objection in (None, Reason.FRAGMENTED, Reason.SMALL_PART)
    least = (_NOTABLE if follows else 0.5) * totals.left.total()
    if not found or sum(weight for weight, _, _ in found) < least:
        return None
    weights = Counter[type]()
    for weight, _, remark in found:
        weights[type(remark)] += 0 if remark is Reason.IRREGULAR else weight + 1
    found = [item for item in found if type(item[2]) is weights.most_common(1)[0][0]]
    named = [item for item in found if isinstance(item[2], ShapesDiffer) and item[2].variable]
    _, site, remark = max(named[::-1] or found, key=lambda item: _visits(item[1]) if named else item[0])
    return _Difference(remark, _visits(site))


def _extends_itself(graph: Graph, joins: list[int]) -> bool:
    """Whether each has an operand of the shape that the one before it made."""
    made = {graph.types[node] for node in joins}
    return 2 * sum(any(graph.types[arg] in made for arg in graph.args[node]) for node in joins) > len(joins)


def _what_varies(graph: Graph, site: TraceSite, nodes: list[int], appends: bool) -> Remark:
    """The result, operand or static parameter that differs the most among `nodes`."""
    # A gradient's backward run has the same source lines, but not the values that they name.
    nodes = [node for node in nodes if not _is_backward(graph.eqns[node])] or nodes
    typed = ([graph.types[value] for value in (node, *graph.args[node])] for node in nodes)
    options: list[tuple[int, Remark]] = []
    for position, column in enumerate(zip(*typed)):
        kinds = [kind for kind in dict.fromkeys(column) if kind and kind.stackable]
        alike = [kind for kind in kinds if _rank_and_dtype(kind) == _rank_and_dtype(kinds[0])]
        if len(alike) > 1:
            name = None if position or _is_backward(graph.eqns[nodes[0]]) else _assigned_name(site)
            options.append((len(kinds), ShapesDiffer(name, alike[0], alike[1], appends)))
    eqns = [graph.eqns[node] for node in nodes]
    for name in eqns[0].params:
        values = {repr(value) for eqn in eqns if isinstance(value := eqn.params.get(name), int | tuple)}
        if len(values) > 1 and eqns[0].primitive in FACTS:
            options.append((len(values), ParameterDiffers(eqns[0].primitive.name, name)))
    return max(options, key=lambda option: option[0], default=(0, Reason.IRREGULAR))[1]


def _rank_and_dtype(kind: ValueType) -> Hashable:
    return len(kind.shape), kind.aval.dtype


def _is_backward(eqn: JaxprEqn) -> bool:
    return "transpose" in _jax.transforms_in(eqn.source_info.name_stack.stack)
