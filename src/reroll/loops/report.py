"""Telling, for each loop in the user's source, what the plan did with it."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from reroll.loops.choose import TOO_SHORT
from reroll.loops.dataflow import Family, Graph, Site
from reroll.loops.decision import Form, LoopDecision
from reroll.loops.find.groups import FEWEST_REPEATS
from reroll.loops.ops import Op, Primitive
from reroll.loops.places import LoopPlace, assigned_name, loop_of
from reroll.loops.plan import Batch, Fill, Loop, Reduce, Step
from reroll.loops.rules import OPAQUE, RULES

_IRREGULAR = "its iterations differ in their operations or in static parameters. Pass what varies as an array"
_DONE: dict[Form, str] = {
    "scan": "a scan",
    "reduce": "a reduction",
    "batch": "one batched operation",
}


@dataclass
class _Tally:
    trips: int = 0
    before: int = 0
    after: int = 0
    computes: bool = False
    forms: dict[Form, int] = field(
        default_factory=collections.Counter
    )  # equations before, by what became of them
    unroll: int = 1
    sites: dict[Site, None] = field(default_factory=dict)
    variants: dict[tuple[Site, str], list[Op]] = field(default_factory=lambda: collections.defaultdict(list))


def decisions(graph: Graph, steps: Sequence[Step], notes: dict[Site, str]) -> list[LoopDecision]:
    examples = {family: node for node, family in enumerate(graph.families) if family}
    sizes = collections.Counter(graph.families)
    calls = collections.Counter[tuple[Site, str]]()
    for family, node in examples.items():
        calls[family.site, graph.ops[node].name] += family.traced
    repeated = {site for (site, _), count in calls.items() if count >= FEWEST_REPEATS}
    places = {site: loop_of(site) for site in repeated}
    tallies: dict[LoopPlace, _Tally] = collections.defaultdict(_Tally)
    for family, node in examples.items():
        if family.site in places:
            tally, op = tallies[places[family.site]], graph.ops[node]
            tally.sites[family.site] = None
            tally.variants[family.site, op.name].append(op)
            if graph.eqns[node].primitive.name != "unstack":
                tally.before += sizes[family] * op.load.equations + family.absorbed
                tally.trips = max(tally.trips, family.traced)
            tally.computes |= type(op) is Primitive and RULES.get(op.name, OPAQUE).work >= 1
    _count_steps(graph, steps, {site: tallies[place] for site, place in places.items()})
    made = (
        _decision(place, tally, notes) for place, tally in tallies.items() if place.is_loop or tally.computes
    )
    return sorted((decision for decision in made if decision.trips >= FEWEST_REPEATS), key=lambda d: d.place)


def _count_steps(
    graph: Graph, steps: Sequence[Step], tallies: dict[Site, _Tally], outer: Form = "unrolled", times: int = 1
) -> None:
    def count(family: Family, form: Form, before: int, after: int) -> None:
        if tally := tallies.get(family.site):
            tally.forms[form] += before * times
            tally.after += after

    for step in steps:
        if isinstance(step, Loop):
            _count_steps(
                step.body, step.steps, tallies, "batch" if step.batched else "scan", times * len(step.members)
            )
            if tally := tallies.get(step.body.families[step.slots[0]].site):
                tally.unroll = max(tally.unroll, step.unroll)
                tally.after += not step.batched
            continue
        nodes = [step] if isinstance(step, int) else step.nodes
        form: Form = (
            "batch" if isinstance(step, Batch | Fill) else "reduce" if isinstance(step, Reduce) else outer
        )
        size = graph.ops[nodes[0]].load.equations
        count(graph.families[nodes[0]], form, size * len(nodes), size)


def _decision(where: LoopPlace, tally: _Tally, notes: dict[Site, str]) -> LoopDecision:
    note = next((notes[site] for site in tally.sites if notes.get(site, TOO_SHORT) != TOO_SHORT), None)
    rolled = [form for form in _DONE if tally.forms[form]]
    trips = tally.trips
    ragged, variants = _changing_shape(tally)
    form: Form = "unrolled"
    if rolled and tally.forms["unrolled"] <= sum(tally.forms.values()) / 2:
        form, reason = rolled[0], _DONE[rolled[0]]
        reason += f", unrolled {tally.unroll} times" if tally.unroll > 1 else ""
        reason += ", with its independent part batched" if form != "batch" and "batch" in rolled else ""
        reason += f"; {note}" if note and note.startswith("may run") else ""
    elif ragged:
        trips, reason = max(trips, variants), ragged
    elif not tally.after:
        reason = "dropped, since nothing uses its results"
    elif tally.after <= tally.before / trips * 2 if trips else False:
        form, reason = "batch", "computed once, since every iteration does the same"
    elif note or tally.before < 40 or any(site in notes for site in tally.sites):
        reason = note or TOO_SHORT
    else:
        trips, reason = max(trips, variants), _IRREGULAR
    reason += f" (the loop is at {where.inside})" if where.inside else ""
    reason += f" (trips count the loop at {where.outer} too)" if where.outer else ""
    return LoopDecision(where.place, trips, form, reason, tally.before, tally.after)


def _changing_shape(tally: _Tally) -> tuple[str | None, int]:
    """A message about a value whose shape changes on most iterations, and how many variants there are."""
    most = max(map(len, tally.variants.values()), default=0)
    changing = []
    for (site, _), ops in tally.variants.items():
        kinds = list(dict.fromkeys(op.results[0] for op in ops if op.results))
        if len(kinds) >= max(FEWEST_REPEATS, tally.trips // 2):
            changing.append((assigned_name(site), kinds))
    if not changing:
        return None, most
    name, kinds = next((item for item in reversed(changing) if item[0]), changing[0])
    verb = (
        "grows"
        if kinds[1].nbytes > kinds[0].nbytes
        else "shrinks"
        if kinds[1].nbytes < kinds[0].nbytes
        else "changes"
    )
    first, second = (kind.aval.str_short(short_dtypes=True) for kind in kinds[:2])
    what = f"`{name}`" if name else "a value"
    return f"{what} {verb} from {first} to {second}. Allocate it whole and fill it with .at[i].set", len(
        kinds
    )
