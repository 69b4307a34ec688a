"""Selecting the candidates that pay for themselves, counting the arrays that pass between them."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reroll.loops.cost.estimate import (
    CostModel,
    as_rolled,
    as_traced,
    cold_seconds,
    folded_seconds,
    unused_seconds,
)
from reroll.loops.graph import NOBODY, Graph
from reroll.loops.plan import Batch, Loop, Rolled, Step, columns, used_apart
from reroll.loops.remarks import CopiesTooMuch, Reason, Remark, SiteRemarks, TooSlow, Trade, add_remark
from reroll.targets.costs import CALLS_TO_PAY_FOR, NOISE, PASSES_TO_STORE, SLOWEST

_DEEPEST_RECIPE = 3  # operations
_SAMPLE = 32  # values at either end of a transfer. If they are made in a few ways, so are the others


@dataclass
class Transfer:
    """The values that pass from one step to another."""

    count: int = 0
    leaves: int = 0  # those of them that are arguments or results of the call
    nbytes: int = 0
    kernels: int = 0  # more to compile, since these values must be stored and no longer fuse
    from_shards: bool = False  # whether they are cut from an axis that may be sharded


def _no_transfers() -> dict[Any, Transfer]:
    return collections.defaultdict(Transfer)


@dataclass(eq=False)
class Candidate:
    """What rolling one step would change, and the values that it shares with the other steps."""

    step: Rolled
    traced: float  # compile seconds as traced
    saved: float
    base: float  # run seconds as traced
    extra: float  # run seconds more when rolled
    wasted: float  # those of them that go to elements which are never used
    folded: float  # and those that go to work which XLA folds away as traced
    fuses: bool  # whether XLA can fuse all of its operations
    # Keyed by the other step, or by None for what stays unrolled.
    takes: dict["Candidate | None", Transfer] = field(default_factory=_no_transfers)
    gives: dict["Candidate | None", Transfer] = field(default_factory=_no_transfers)
    declined: bool = False

    def neighbours(self) -> list["Candidate"]:
        return [other for other in (*self.takes, *self.gives) if other and not other.declined]


@dataclass
class Benefit:
    """What rolling some candidates changes. The first six fields are sums of theirs."""

    traced: float = 0
    saved: float = 0
    base: float = 0
    extra: float = 0
    wasted: float = 0
    folded: float = 0
    copied: int = 0  # bytes
    apart: int = 0  # arrays
    leaves: int = 0  # those of them that are arguments or results of the call
    unfused: float = 0  # compile seconds for kernels that only store operands

    @property
    def slowdown(self) -> float:
        return 1 + self.extra / self.base

    @property
    def mostly_leaves(self) -> bool:
        return 2 * self.leaves > self.apart


def _candidates(graph: Graph, steps: list[Rolled], singles: list[int], model: CostModel) -> list[Candidate]:
    candidates, cold = [], cold_seconds(graph, model)
    for step in steps:
        before, after = as_traced(graph, step, model, cold), as_rolled(graph, step, model)
        saved, extra = before.compiling - after.compiling, after.running - before.running
        skipped, still_skipped = unused_seconds(graph, step, model)
        wasted = skipped - still_skipped
        folded = max(folded_seconds(graph, step, model) - skipped, 0)
        base, extra = before.running - skipped - folded, extra + wasted + folded
        fuses = _fuses(graph, step)
        candidates.append(Candidate(step, before.compiling, saved, base, extra, wasted, folded, fuses))
    _connect(graph, candidates, singles, model)
    return candidates


def _connect(graph: Graph, candidates: list[Candidate], singles: list[int], model: CostModel) -> None:
    owner = np.full(len(graph.types) + 1, NOBODY)  # the last entry is for values that no node makes
    for number, candidate in enumerate(candidates):
        owner[candidate.step.nodes] = number
    producers = np.array(graph.producers)
    recipes: dict[Hashable, int] = {}
    free = np.zeros(len(graph.types), bool)
    free[[*graph.constants, *(graph.inputs if model.in_loop else ())]] = True
    is_leaf = np.zeros(len(graph.types), bool)
    is_leaf[[] if model.in_loop else [*graph.inputs, *graph.outputs]] = True

    @functools.cache
    def recipe(value: int, depth: int = _DEEPEST_RECIPE) -> int:
        """Equal for values that one compiled kernel can make, and 0 for one that is stored anyway."""
        node = graph.producers[value]
        if node == NOBODY or graph.ops[node].cost.kernels or not depth:
            return 0
        parts = graph.ops[node], *[recipe(arg, depth - 1) for arg in graph.args[node]]
        return recipes.setdefault(parts, len(recipes) + 1)

    def count_recipes(values: list[int]) -> int:
        sample = set(map(recipe, values[:_SAMPLE] + values[-_SAMPLE:]))
        return len(sample if 8 * len(sample) <= _SAMPLE else set(map(recipe, values)))

    def transfer(values: Iterable[int], taker: Candidate | None) -> None:
        array = np.unique(np.fromiter(values, np.int64))
        array = array[~free[array]]
        owners = owner[producers[array]]
        order = np.argsort(owners, kind="stable")
        numbers, starts = np.unique(owners[order], return_index=True)
        if taker and len(numbers) > 2:  # their rows are joined into one array first
            taker.extra += model.costs.rearranging(len(array) * graph.types[array[0]].nbytes)
            taker.saved -= model.costs.compile_kernel
        elif taker and len(numbers) == 1 and numbers[0] != NOBODY:
            taker.saved -= _is_gathered(array, candidates[numbers[0]].step) * model.costs.compile_kernel
        for number, given in zip(numbers.tolist(), np.split(array[order], starts[1:])):
            giver = None if number == NOBODY else candidates[number]
            # One or two values at the ends of a loop are passed to it as they are.
            if giver is taker or (giver is None and len(given) <= 2):
                continue
            if taker and giver:
                shared = giver.gives[taker] = taker.takes[giver]
            else:
                shared = taker.takes[None] if taker else candidates[number].gives[None]
            shared.count += len(given)
            shared.leaves += 0 if taker and giver else int(is_leaf[given].sum())
            if model.sharded:
                makers = (graph.ops[node] for node in producers[given].tolist() if node != NOBODY)
                shared.from_shards |= any(op.crosses_devices for op in makers)
            if taker and taker.fuses and (giver is None or giver.fuses):
                shared.kernels += count_recipes(given.tolist()) - 1
            shared.nbytes += sum(graph.types[value].nbytes for value in given.tolist())

    for candidate in candidates:
        for column in columns(graph, candidate.step):
            transfer(column, candidate)
    wanted = {*used_apart(graph, singles), *(() if model.in_loop else graph.outputs)}
    transfer(wanted.difference(*[_made_apart(candidate.step) for candidate in candidates]), None)


def _is_gathered(values: np.ndarray, giver: Rolled) -> bool:
    """Whether `values` are some of the rows of a batch, at uneven distances."""
    return isinstance(giver, Batch) and len(set(np.diff(np.searchsorted(sorted(giver.nodes), values)))) > 1


def _made_apart(step: Rolled) -> list[int]:
    """The results that are arrays of their own, and not rows. However big, they are never copied."""
    return step.final_values if isinstance(step, Loop) else [] if isinstance(step, Batch) else step.nodes[-1:]


def _fuses(graph: Graph, step: Rolled) -> bool:
    return not (step.cost if isinstance(step, Loop) else graph.ops[step.nodes[0]].cost).kernels


def _benefit_of(
    candidates: Sequence[Candidate], model: CostModel, versus_neighbours: bool = False
) -> Benefit:
    """What rolling `candidates` changes. `versus_neighbours` credits what their neighbours are spared."""
    costs, benefit = model.costs, Benefit()
    for candidate in candidates:
        benefit.traced += candidate.traced
        benefit.saved += candidate.saved
        benefit.base += candidate.base
        benefit.extra += candidate.extra
        benefit.wasted += candidate.wasted
        benefit.folded += candidate.folded
        for transfers, apart, spared in (
            (candidate.takes, costs.compile_stacking, costs.compile_picking),
            (candidate.gives, costs.compile_picking, costs.compile_stacking),
        ):
            for other, transfer in transfers.items():
                passes = PASSES_TO_STORE if transfer.nbytes > costs.batch_bytes else 1
                seconds = passes * transfer.nbytes * costs.copied_byte + transfer.count * costs.equation
                seconds += (transfer.count - transfer.leaves) * costs.looped_kernel  # these no longer fuse
                unfused = transfer.kernels * costs.compile_kernel
                if other is None or other.declined:
                    benefit.saved -= transfer.count * apart
                    benefit.unfused += unfused if transfers is candidate.takes else 0
                    benefit.extra += seconds
                    benefit.copied += transfer.nbytes
                    benefit.apart += transfer.count
                    benefit.leaves += transfer.leaves
                    benefit.base += transfer.leaves * costs.leaf
                elif versus_neighbours:
                    benefit.saved += transfer.count * spared + (
                        unfused if transfers is candidate.gives else 0
                    )
                    benefit.extra -= seconds
    benefit.saved -= benefit.unfused
    benefit.base += costs.call / model.runs
    return benefit


def _components_of(candidates: list[Candidate]) -> list[list[Candidate]]:
    seen, components = set(), []
    for candidate in candidates:
        if not candidate.declined and candidate not in seen:
            seen.add(candidate)
            components.append(component := [candidate])
            for member in component:
                fresh = [other for other in dict.fromkeys(member.neighbours()) if other not in seen]
                seen.update(fresh)
                component += fresh
    return components


# --- Selecting ---

LONG_COMPILE = 60.0  # seconds
_RETRACING = 4e-4  # seconds for each equation that stays, with a margin
_MANY = 12  # separate arrays
_LEAST_SAVING = 0.35  # of the compile time, where many arrays are stacked
# XLA may cut elementwise code into equal kernels, and then compiles it in a third of the estimate.
_LEAST_SAVING_IF_FUSED = 0.7


def select_steps(graph: Graph, steps: list[Step], model: CostModel, remarks: SiteRemarks) -> list[Step]:
    """`steps`, with those that do not pay unrolled again. `remarks` gets the reasons, and any trade."""
    rolled = [step for step in steps if not isinstance(step, int)]
    if not rolled:
        return steps
    singles = [step for step in steps if isinstance(step, int)]
    candidates = _candidates(graph, rolled, singles, model)

    def decline(candidate: Candidate, remark: Remark) -> None:
        candidate.declined = True
        add_remark(remarks, graph, candidate.step.nodes, remark)

    # Steps that pass arrays to each other are judged together: alone, each would pay for the stacking.
    for component in _components_of(candidates):
        _prune(component, model, CALLS_TO_PAY_FOR, decline)
    for component in _components_of(candidates):
        if _objection(component, model):  # perhaps only its slower steps are to blame
            _prune(component, model, 100 * CALLS_TO_PAY_FOR, decline)
    for component in _components_of(candidates):
        objection, trade = _objection(component, model), _trade(_benefit_of(component, model))
        for candidate in component:
            if objection:
                decline(candidate, objection)
            elif trade:
                add_remark(remarks, graph, candidate.step.nodes, trade)
    live = [candidate for candidate in candidates if not candidate.declined]
    unrolled = [*singles, *[node for one in candidates if one.declined for node in one.step.nodes]]
    if model.optimize != "compile" and _benefit_of(live, model).saved < _RETRACING * len(unrolled):
        is_minor = len(unrolled) > sum(len(candidate.step.nodes) for candidate in live)
        for candidate in live:
            decline(candidate, Reason.SMALL_PART if is_minor else Reason.TOO_SHORT)
    # A loop that was never unrolled has no nodes to fall back on.
    rolled = [candidate.step for candidate in candidates if not (candidate.declined and candidate.step.nodes)]
    return [
        *singles,
        *rolled,
        *[node for candidate in candidates if candidate.declined for node in candidate.step.nodes],
    ]


def _prune(
    component: list[Candidate], model: CostModel, calls: int, decline: Callable[[Candidate, Remark], None]
) -> None:
    """Decline each step that costs more than it saves, given that its neighbours are rolled."""
    pending = collections.OrderedDict.fromkeys(component)
    while pending:
        candidate, _ = pending.popitem(last=False)
        benefit = _benefit_of([candidate], model, versus_neighbours=True)
        slower = 0 if model.optimize == "compile" else max(benefit.extra, 0) * model.runs
        stacked = [transfer for other, transfer in candidate.takes.items() if other is None or other.declined]
        if model.sharded and stacked:
            along = any(transfer.from_shards for transfer in stacked)
            decline(candidate, Reason.ALONG_SHARDS if along else Reason.MAY_BE_SHARDED)
        elif model.optimize != "compile" and benefit.copied > model.costs.spare_bytes:
            decline(candidate, CopiesTooMuch(benefit.copied, benefit.mostly_leaves))
        elif benefit.saved <= 0:
            decline(candidate, _no_saving(benefit))
        elif (
            benefit.saved < calls * slower
            and benefit.extra > (NOISE - 1) * benefit.base
            and benefit.saved < LONG_COMPILE
        ):
            decline(candidate, _too_slow(benefit))
        if candidate.declined:
            pending.update(dict.fromkeys(candidate.neighbours()))


def _objection(component: list[Candidate], model: CostModel) -> Remark | None:
    benefit = _benefit_of(component, model)
    # Taking rows apart again breaks fusions, so a slight saving is not worth it.
    least = _LEAST_SAVING * benefit.traced if benefit.apart >= _MANY else 0
    if model.optimize != "compile" and benefit.apart - benefit.leaves >= _MANY:
        fuses = all(candidate.fuses for candidate in component)
        least = _LEAST_SAVING_IF_FUSED * benefit.traced if fuses else least
    if benefit.saved <= least:
        return _no_saving(benefit)
    if model.optimize == "compile":
        return None
    if benefit.copied > model.costs.spare_bytes:
        return CopiesTooMuch(benefit.copied, benefit.mostly_leaves)
    return None if is_fair_trade(benefit.base, benefit.extra, benefit.saved, model) else _too_slow(benefit)


def is_fair_trade(base: float, extra: float, saved: float, model: CostModel) -> bool:
    """Whether `extra` seconds on each run of `base` seconds are a fair price for the compile time `saved`."""
    if model.optimize == "compile" or extra <= (NOISE - 1) * base:
        return True
    # The estimates cannot resolve a part of a call's own overhead.
    is_slight = extra <= (SLOWEST - 1) * base or 2 * extra * model.runs <= model.costs.call
    pays = is_slight and saved >= CALLS_TO_PAY_FOR * extra * model.runs
    return model.optimize == "balanced" and (pays or saved > LONG_COMPILE)


def judged(component: list[Candidate], model: CostModel) -> Remark | None:
    """Why steps that are rolled all together or not at all should not be, or else their `Trade`, if any."""
    return _objection(component, model) or _trade(_benefit_of(component, model))


def _trade(benefit: Benefit) -> Trade | None:
    return Trade(benefit.slowdown, benefit.saved) if benefit.slowdown > NOISE else None


def _no_saving(benefit: Benefit) -> Remark:
    if benefit.apart < _MANY:
        return Reason.TOO_SHORT
    if benefit.unfused > abs(benefit.saved):
        return Reason.OPERANDS_DIFFER
    return Reason.SLOW_TO_STACK if benefit.mostly_leaves else Reason.FRAGMENTED


def _too_slow(benefit: Benefit) -> Remark:
    if 2 * benefit.wasted > benefit.extra:
        return Reason.PARTLY_USED
    if 2 * benefit.folded > benefit.extra:
        return Reason.FOLDS_AWAY
    return TooSlow(benefit.slowdown, many_arrays=benefit.leaves >= _MANY)
