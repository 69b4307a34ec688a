"""Deciding which of the proposed steps pay for themselves."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from reroll.loops.costs import Costs
from reroll.loops.dataflow import NOBODY, Graph
from reroll.loops.ops import Load
from reroll.loops.plan import Carried, Invariant, Loop, Rolled, Step, columns, is_join, used_apart
from reroll.options import Optimize

CALLS_TO_PAY_FOR = 1000
SLOWEST = 1.25
LONG_COMPILE = 60.0  # seconds
_LARGEST_FUSION = 6000  # equations
_RETRACING = 4e-4  # seconds for each equation that stays, with a margin
_MANY = 12
_LEAST_SAVING = 0.35
_NOISE = 1.02  # the model cannot tell a smaller slowdown from none

TRADE = "may run"
TOO_SHORT = "too short for rolling to save compile time"
_MAY_BE_SHARDED = (
    "stacking arrays that may be sharded differently could add communication. Hold them with reroll.pack"
)


@dataclass(frozen=True)
class Setting:
    costs: Costs
    optimize: Optimize
    runs: int = 1  # how often the graph runs in one call
    in_loop: bool = False  # its inputs and outputs can then be rows of arrays at no cost
    sharded: bool = False  # XLA will spread it over devices in a way that its types do not show


@dataclass
class _Flow:
    count: int = 0
    nbytes: int = 0


@dataclass(eq=False)
class _Offer:
    """What rolling one step would change, and the values that it shares with the other steps."""

    step: Rolled
    traced: float  # compile seconds as traced
    saved: float
    base: float  # run seconds as traced
    extra: float  # run seconds more when rolled
    # Keyed by the other step, or by None for what stays unrolled.
    takes: dict["_Offer | None", _Flow] = field(default_factory=lambda: collections.defaultdict(_Flow))
    gives: dict["_Offer | None", _Flow] = field(default_factory=lambda: collections.defaultdict(_Flow))
    declined: bool = False

    def neighbours(self) -> list["_Offer"]:
        return [other for other in (*self.takes, *self.gives) if other and not other.declined]


@dataclass
class _Balance:
    traced: float = 0
    saved: float = 0
    base: float = 0
    extra: float = 0
    copied: int = 0  # bytes
    apart: int = 0  # arrays


def choose(
    graph: Graph, steps: list[Step], setting: Setting, note: Callable[[Sequence[int], str], None]
) -> list[Step]:
    """`steps`, with those that do not pay unrolled again. `note` is told why, and of any trade."""
    rolled = [step for step in steps if not isinstance(step, int)]
    if not rolled:
        return steps
    cold = _runs_cold(graph, setting)
    offers = [_offer(graph, step, setting, cold) for step in rolled]
    singles = [step for step in steps if isinstance(step, int)]
    _connect(graph, offers, singles, setting)

    def decline(offer: _Offer, reason: str) -> None:
        offer.declined = True
        note(offer.step.nodes, reason)

    # Steps that pass arrays to each other stand or fall together: alone, each would pay for the stacking.
    for calls in (CALLS_TO_PAY_FOR, 100 * CALLS_TO_PAY_FOR, None):
        for component in _components(offers):
            if calls is not None and (calls == CALLS_TO_PAY_FOR or _objection(component, setting)):
                _prune(component, setting, calls, decline)
            elif calls is None and (reason := _objection(component, setting)):
                for offer in component:
                    decline(offer, reason)
            elif calls is None and (trade := _trade(_balance(component, setting), setting)):
                for offer in component:
                    note(offer.step.nodes, trade)
    live = [offer for offer in offers if not offer.declined]
    if setting.optimize != "compile" and _balance(live, setting).saved < _RETRACING * len(singles):
        for offer in live:
            decline(offer, TOO_SHORT)
    kept = [offer.step for offer in offers if not offer.declined]
    return [*singles, *kept, *[node for offer in offers if offer.declined for node in offer.step.nodes]]


def compile_seconds(graph: Graph, step: Step, costs: Costs) -> float:
    if isinstance(step, int):
        return graph.ops[step].load.equations * costs.compile_equation
    if isinstance(step, Loop):
        moved = len(step.kept) + sum(not isinstance(feed, Invariant) for feed in step.feeds.values())
        inner = sum(compile_seconds(step.body, inner, costs) for inner in step.steps)
        return costs.compile_loop + inner + min(moved * costs.compile_equation, inner)
    return compile_seconds(graph, step.nodes[0], costs) + costs.compile_equation


def _runs_cold(graph: Graph, setting: Setting) -> bool:
    """Whether the unrolled graph would be many kernels, or too much code for the instruction cache."""
    ops = collections.Counter(map(graph.ops.__getitem__, graph.nodes))
    fused = not any(op.load.kernels for op in ops) and not any(is_join(graph, node) for node in graph.nodes)
    size = sum(op.load.equations * count for op, count in ops.items())
    return setting.runs == 1 and not (fused and len(graph.outputs) <= 2 and size < _LARGEST_FUSION)


def _offer(graph: Graph, step: Rolled, setting: Setting, cold: bool) -> _Offer:
    costs, nodes = setting.costs, step.nodes
    counts = collections.Counter(map(graph.ops.__getitem__, nodes))
    unrolled = sum(op.load.equations * count for op, count in counts.items()) * costs.compile_equation
    base = sum(costs.seconds(op.load) * count for op, count in counts.items())
    if cold:
        base += unrolled / costs.compile_equation * costs.unrolled_equation
    if isinstance(step, Loop) and not step.batched:
        rolled = _loop_seconds(step, costs)
    else:
        rolled = sum(
            costs.seconds(op.load) + (count - 1) * op.load.work * costs.work for op, count in counts.items()
        )
    return _Offer(step, unrolled, unrolled - compile_seconds(graph, step, costs), base, rolled - base)


def _loop_seconds(loop: Loop, costs: Costs) -> float:
    work, overhead = iteration_seconds(loop, costs)
    return len(loop.members) * (work + overhead / loop.unroll)


def iteration_seconds(loop: Loop, costs: Costs) -> tuple[float, float]:
    """The work of one iteration, and the overhead that partial unrolling would divide."""
    body = loop.body
    load = Load.total([body.ops[node].load for node in body.nodes])
    carried = sum(body.types[value].nbytes for value, feed in loop.feeds.items() if isinstance(feed, Carried))
    # Unrolled, a fully fusible body keeps its carry in registers.
    traffic = 0 if load.kernels else carried * costs.copied_byte
    return costs.seconds(load), costs.iteration + traffic


def _connect(graph: Graph, offers: list[_Offer], singles: list[int], setting: Setting) -> None:
    owner = np.full(len(graph.types) + 1, NOBODY)  # the last entry is for values that no node makes
    for number, offer in enumerate(offers):
        owner[offer.step.nodes] = number
    producers = np.array(graph.producers)
    free = np.zeros(len(graph.types), bool)
    free[[*graph.constants, *(graph.inputs if setting.in_loop else ())]] = True

    def flow(values: Iterable[int], taker: _Offer | None) -> None:
        array = np.unique(np.fromiter(values, np.int64))
        array = array[~free[array]]
        owners = owner[producers[array]]
        for number in np.unique(owners).tolist():
            giver, given = None if number == NOBODY else offers[number], array[owners == number]
            # One or two values at the ends of a loop are passed to it as they are.
            if giver is taker or (giver is None and len(given) <= 2):
                continue
            if taker and giver:
                shared = giver.gives[taker] = taker.takes[giver]
            else:
                shared = taker.takes[None] if taker else offers[number].gives[None]
            shared.count += len(given)
            shared.nbytes += sum(graph.types[value].nbytes for value in given.tolist())

    for offer in offers:
        for column in columns(graph, offer.step):
            flow(column, offer)
    flow([*used_apart(graph, singles), *(() if setting.in_loop else graph.outputs)], None)


def _balance(offers: Sequence[_Offer], setting: Setting, versus_neighbours: bool = False) -> _Balance:
    """What rolling `offers` changes. `versus_neighbours` credits what their neighbours are spared."""
    costs, balance = setting.costs, _Balance()
    for offer in offers:
        balance.traced += offer.traced
        balance.saved += offer.saved
        balance.base += offer.base
        balance.extra += offer.extra
        for flows, apart, spared in (
            (offer.takes, costs.compile_stacking, costs.compile_picking),
            (offer.gives, costs.compile_picking, costs.compile_stacking),
        ):
            for other, flow in flows.items():
                seconds = flow.nbytes * costs.copied_byte + flow.count * costs.equation
                if other is None or other.declined:
                    balance.saved -= flow.count * apart
                    balance.extra += seconds
                    balance.copied += flow.nbytes
                    balance.apart += flow.count
                    balance.base += flow.count * costs.leaf * (other is None and not setting.in_loop)
                elif versus_neighbours:
                    balance.saved += flow.count * spared
                    balance.extra -= seconds
    balance.base += costs.call / setting.runs
    return balance


def _prune(
    component: list[_Offer], setting: Setting, calls: int, decline: Callable[[_Offer, str], None]
) -> None:
    """Decline each step that costs more than it saves, given that its neighbours are rolled."""
    pending = collections.deque(component)
    while pending:
        offer = pending.popleft()
        if offer.declined:
            continue
        balance = _balance([offer], setting, versus_neighbours=True)
        slower = 0 if setting.optimize == "compile" else max(balance.extra, 0) * setting.runs
        if setting.sharded and any(other is None or other.declined for other in offer.takes):
            decline(offer, _MAY_BE_SHARDED)
        elif setting.optimize != "compile" and balance.copied > setting.costs.spare_bytes:
            decline(offer, _too_much_copied(balance))
        elif balance.saved <= 0:
            decline(offer, _no_saving(balance))
        elif (
            balance.saved < calls * slower
            and balance.extra > (_NOISE - 1) * balance.base
            and balance.saved < LONG_COMPILE
        ):
            decline(offer, _too_slow(balance))
        if offer.declined:
            pending += offer.neighbours()


def _objection(component: list[_Offer], setting: Setting) -> str | None:
    balance = _balance(component, setting)
    # Taking rows apart again breaks fusions, so a slight saving is not worth it.
    if balance.saved <= _LEAST_SAVING * balance.traced * (balance.apart >= _MANY):
        return _no_saving(balance)
    if setting.optimize == "compile":
        return None
    if balance.copied > setting.costs.spare_bytes:
        return _too_much_copied(balance)
    slowdown = 1 + balance.extra / balance.base
    if slowdown <= _NOISE:
        return None
    pays = slowdown <= SLOWEST and balance.saved >= CALLS_TO_PAY_FOR * balance.extra * setting.runs
    return (
        None
        if setting.optimize == "balanced" and (pays or balance.saved > LONG_COMPILE)
        else _too_slow(balance)
    )


def _trade(balance: _Balance, setting: Setting) -> str | None:
    slowdown = 1 + balance.extra / balance.base
    if slowdown <= _NOISE:
        return None
    return f"{TRADE} {slowdown:.2f}x as long, to save about {balance.saved:.2g} s of compiling"


def _no_saving(balance: _Balance) -> str:
    if balance.apart < _MANY:
        return TOO_SHORT
    return "stacking its separate arrays would take as long to compile as it does. Hold them with reroll.pack"


def _too_much_copied(balance: _Balance) -> str:
    return f"it would copy {balance.copied / 1e6:.0f} MB of separate arrays. Hold them with reroll.pack"


def _too_slow(balance: _Balance) -> str:
    remedy = (
        "Hold its separate arrays with reroll.pack"
        if balance.copied > 1 << 16
        else 'Use optimize="compile" to insist'
    )
    return f"rolled, it would run about {1 + balance.extra / balance.base:.2f}x as long. {remedy}"


def _components(offers: list[_Offer]) -> list[list[_Offer]]:
    seen, components = set(), []
    for offer in offers:
        if not offer.declined and offer not in seen:
            seen.add(offer)
            components.append(component := [offer])
            for member in component:
                fresh = [other for other in dict.fromkeys(member.neighbours()) if other not in seen]
                seen.update(fresh)
                component += fresh
    return components


def unroll_factor(loop: Loop, setting: Setting) -> int:
    """How many iterations to put in each trip of a scan, so that its overhead stays small."""
    if setting.optimize == "compile":
        return 1
    work, overhead = iteration_seconds(loop, setting.costs)
    tolerated, room = (0.02, 400) if setting.optimize == "run" else (0.2, 100)
    trips = len(loop.members)
    if trips * overhead * setting.runs < tolerated * setting.costs.call * 10:
        return 1
    size = sum(loop.body.ops[node].load.equations for node in loop.body.nodes)
    most = min(setting.costs.longest_unroll, room // size, trips // 4, int(overhead / (tolerated * work)))
    # A remainder would be compiled apart.
    return max(
        (factor for factor in range((most + 1) // 2, most + 1) if factor and trips % factor == 0),
        default=max(most, 1),
    )
