"""Whether padding pays: the loop pass's plan for the padded program, against the traced equations."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll.ir.flat import bytes_of
from reroll.ir.primitives import P
from reroll.ir.splice import avals_of
from reroll.loops import Planned
from reroll.loops.cost import LONG_COMPILE, is_fair_trade
from reroll.loops.cost.estimate import CostModel, as_rolled
from reroll.loops.find import plan_graph
from reroll.loops.graph import Graph, Read
from reroll.loops.plan import Batch, Loop, Step
from reroll.loops.ragged.axes import MOVES
from reroll.loops.ragged.groups import JoinedGroups
from reroll.loops.read import read_graph
from reroll.loops.read.interning import Interner
from reroll.loops.remarks import Padded, PaddingLoses, SiteRemarks, Trade
from reroll.options import Job
from reroll.targets.costs import NOISE, SLOWEST, OpCost, cost_of
from reroll.verify.segments import EACH, JoinedStep, over_groups_p, over_rows_p

_LEAST_SAVING = 0.35  # of the compile time. The estimate for equations of many shapes is rough
_COPIES = MOVES | P("broadcast_in_dim reshape squeeze")
_LAUNCHES_IN_A_CALL = 5  # to a library, which hands its work to other threads
_INDEXED_ROW, _INDEXED_ELEMENT = 50, 3  # the work of a gather or a segment reduction


@dataclass(frozen=True)
class PaddingEstimate:
    """For the part of a program that padding changes. Times are in seconds."""

    traced: float  # to compile
    saved: float
    base: float  # to run as traced
    extra: float
    held: int  # bytes, in the arrays that have a row for each iteration


def plan_padded(padded: ClosedJaxpr, baseline: "Baseline", job: Job) -> Planned:
    interner, remarks, model = Interner(), SiteRemarks(), baseline.model
    if baseline.only_copies:
        # A gather that fills a table fuses with the filling, and needs no room of its own.
        # The loop pass would charge for storing it, so the run time is left to `judge`.
        table, costs = max(_sized(eqn.outvars[0]).nbytes for eqn in baseline.eqns), model.costs
        room = {"batch_bytes": max(costs.batch_bytes, table), "block_bytes": max(costs.block_bytes, table)}
        model = replace(model, costs=replace(costs, **room), optimize="compile")
    graph, constants = read_graph(padded, interner)
    steps = plan_graph(graph, model, job.options.reorder_sums, remarks)
    return Planned(graph, constants, steps, remarks, interner)


@dataclass(slots=True)
class _Footprint:
    shape: tuple[int, ...]
    nbytes: int


def _sized(atom: Any) -> _Footprint:
    return _Footprint(atom.aval.shape, math.prod(atom.aval.shape) * atom.aval.dtype.itemsize)


def _running(cost: OpCost, model: CostModel) -> float:
    return model.costs.seconds(cost, looped=model.runs > 1) + cost.equations * model.costs.unrolled_equation


def _launching(cost: OpCost, model: CostModel) -> float:
    """What independent kernels take on top. Each cuts the work around it into another."""
    launch = model.costs.looped_kernel if model.runs > 1 else model.costs.kernel
    return cost.kernels * launch + cost.calls * _LAUNCHES_IN_A_CALL * model.costs.kernel


class Baseline:
    """The ragged equations as traced."""

    def __init__(self, eqns: Sequence[JaxprEqn], others: Sequence[JaxprEqn], model: CostModel) -> None:
        """`others` are those that may share a loop with them."""
        self.eqns, self.others, self.model = eqns, others, model
        self.parts: dict[int, OpCost] = {}
        known: dict[Hashable, OpCost] = {}  # a nest has each shape many times
        for eqn in eqns:
            key = eqn.primitive, eqn.params.get("dimension_numbers"), *map(id, avals_of(eqn))
            self.parts[id(eqn)] = known.get(key) or known.setdefault(key, self._cost(eqn))
        self.total = OpCost.total(list(self.parts.values()))
        self.only_copies = all(eqn.primitive in _COPIES for eqn in itertools.chain(eqns, others))
        self.writes = sum(eqn.primitive is P.dynamic_update_slice for eqn in eqns)

    def _cost(self, eqn: JaxprEqn) -> OpCost:
        operands, results = list(map(_sized, eqn.invars)), list(map(_sized, eqn.outvars))
        # A write is done in place, and a pad is mostly fused into a sum that is.
        touched = {P.dynamic_update_slice: operands[1:2], P.pad: operands[:1]}.get(eqn.primitive)
        return cost_of(eqn, touched or operands, touched or results)

    def running(self, beside: Sequence[OpCost] = ()) -> float:
        costs, runs = self.model.costs, self.model.runs
        seconds = _running(OpCost.total([self.total, *beside]), self.model)
        # XLA launches writes quickly.
        return seconds - (runs == 1) * self.writes * (costs.kernel - costs.looped_kernel) / 2

    def compiling(self, beside: Sequence[OpCost] = ()) -> float:
        """Kernels of different shapes share no code, and each cuts the work around it into another."""
        costs, equations = self.model.costs, sum(cost.equations for cost in (self.total, *beside))
        return equations * costs.compile_equation + 2 * self.total.kernels * costs.compile_kernel

    @functools.cached_property
    def _other_parts(self) -> list[OpCost]:
        interner = Interner()
        type_of, describe = interner.type_of, interner.describe
        return [describe(eqn, [type_of(atom.aval) for atom in eqn.invars])[0].cost for eqn in self.others]

    def hopeless_slowdown(self, growths: Sequence[float], counted: Callable[[], list[bool]]) -> float | None:
        """If the work of the `counted` equations alone rules padding out. `growths` are their factors."""
        costs, runs = self.model.costs, self.model.runs
        seconds = [costs.work * cost.work * growth for cost, growth in zip(self.parts.values(), growths)]
        launching = _launching(self.total, self.model)
        if self.model.optimize == "compile" or sum(seconds) <= SLOWEST * (self.running() + launching):
            return None
        extra = sum(itertools.compress(seconds, counted())) - self.running() - launching
        slowdown = 1 + extra / (self.running(self._other_parts) + launching + costs.call / runs)
        return slowdown if slowdown > SLOWEST and self.compiling(self._other_parts) <= LONG_COMPILE else None


def estimate_padding(
    planned: Planned, baseline: Baseline, unchanged: set[int], buckets: int
) -> PaddingEstimate:
    """`unchanged` has the ids of the equations that are as they were."""
    graph, model = planned.graph, baseline.model
    costs, runs, beside = model.costs, model.runs, list[OpCost]()
    compiling = running = launching = 0.0
    held = unrolled = rolled = 0
    for step in planned.steps:
        nodes = [step] if isinstance(step, int) else step.nodes
        same = [node for node in nodes if id(graph.eqns[node]) in unchanged]
        if len(same) == len(nodes):
            continue
        beside += [graph.ops[node].cost for node in same]
        if isinstance(step, int):
            unrolled += 1
            compiling += graph.ops[step].cost.equations * costs.compile_equation
            compiling += 2 * graph.ops[step].cost.kernels * costs.compile_kernel
            running += costs.seconds(graph.ops[step].cost, looped=runs > 1) + costs.unrolled_equation
            continue
        seconds, ops = as_rolled(graph, step, model), [graph.ops[node] for node in nodes]
        held, rolled = held + _bytes_stacked(graph, step), rolled + len(nodes)
        compiling += seconds.compiling
        is_batch = isinstance(step, Batch) or (isinstance(step, Loop) and step.batched)
        if baseline.only_copies and (is_batch or not isinstance(step, Loop)):
            # XLA fuses them all, so a window is read and never stored: half of a copy.
            running += sum(op.cost.largest for op in ops if type(op) is Read) * costs.copied_byte / 2
            continue
        running += seconds.running
        if is_batch:  # it spares the launches of its members, but each further bucket has kernels of its own
            once = OpCost.total([op.cost for op in dict.fromkeys(ops)])
            launching += _launching(OpCost.total([op.cost for op in ops]), model)
            running += _launching(once, model)
            compiling += 2 * once.kernels * costs.compile_kernel * (buckets - 1) / buckets
    traced, base = baseline.compiling(beside), baseline.running(beside) + launching
    saved = traced - compiling if rolled > unrolled else 0  # equal shapes alone spare XLA nothing
    return PaddingEstimate(traced, saved, base + costs.call / runs, running - base, held)


def _bytes_stacked(graph: Graph, step: Step) -> int:
    if isinstance(step, Loop):
        return sum(step.body.types[value].nbytes * len(out.values) for value, out in step.live_outs.items())
    return 0


def estimate_joining(joined: JoinedGroups, ragged: Baseline) -> PaddingEstimate:
    """The regular statements between the joined ones are left out on both sides."""
    costs, runs = ragged.model.costs, ragged.model.runs
    parts, compiling = list[OpCost](), 0.0
    for members, eqn in [step for step in joined.steps if isinstance(step, JoinedStep)]:
        operands, results = list(map(_sized, eqn.invars)), list(map(_sized, eqn.outvars))
        if eqn.primitive is over_rows_p:
            parts.append(_over_rows_cost(eqn, OpCost.total([ragged.parts[id(one)] for one in members])))
        elif eqn.primitive is over_groups_p:
            continue
        elif members:
            parts.append(cost_of(eqn, operands, results))
        else:
            nbytes = sum(kind.nbytes for kind in results)
            parts.append(OpCost(kernels=len(results) == 1, work=nbytes * costs.copied_byte / costs.work))
            compiling += max(len(operands), len(results)) * costs.compile_stacking
    total = OpCost.total(parts)
    compiling += total.equations * costs.compile_equation + 2 * total.kernels * costs.compile_kernel
    traced, base = ragged.compiling(), ragged.running() + _launching(ragged.total, ragged.model)
    extra = _running(total, ragged.model) + _launching(total, ragged.model) - base
    return PaddingEstimate(traced, traced - compiling, base + costs.call / runs, extra, total.largest)


def _over_rows_cost(eqn: JaxprEqn, members: OpCost) -> OpCost:
    (owners, *arrays), is_reduction = avals_of(eqn), eqn.params["axes"][-1] == EACH
    indexed = [aval for aval, axis in zip(arrays, eqn.params["axes"]) if axis == EACH]
    work = sum(_INDEXED_ROW + _INDEXED_ELEMENT * aval.size / aval.shape[0] for aval in indexed) * owners.size
    largest = max(bytes_of(aval) // aval.shape[0] for aval in indexed) * owners.size
    return OpCost(kernels=is_reduction, work=members.work + work, largest=largest)


def judge(estimate: PaddingEstimate, form: Padded, model: CostModel) -> Padded | PaddingLoses:
    slowdown = 1 + estimate.extra / estimate.base
    if estimate.saved <= _LEAST_SAVING * estimate.traced:
        return PaddingLoses(form.waste)
    wasted = int(estimate.held * (1 - 1 / form.waste))
    if model.optimize != "compile" and wasted > model.costs.spare_bytes:
        return PaddingLoses(form.waste, nbytes=wasted)
    if not is_fair_trade(estimate.base, estimate.extra, estimate.saved, model):
        return PaddingLoses(form.waste, slowdown)
    return replace(form, trade=Trade(slowdown, estimate.saved)) if slowdown > NOISE else form
