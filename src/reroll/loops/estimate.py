"""What one step takes to compile and to run, as traced and rolled."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from reroll.loops.costs import PASSES_TO_STORE, Costs
from reroll.loops.dataflow import Graph
from reroll.loops.ops import Load, Select
from reroll.loops.plan import Carried, Invariant, Loop, Rolled, Step, is_join
from reroll.options import Optimize

CALLS_TO_PAY_FOR = 1000  # a slower loop must save the compile time that this many calls lose
_LARGEST_FUSION = 6000  # equations
_EQUATIONS_TO_MOVE = 3  # a value in or out of an iteration
_WORTH_THREADS = 1e-4  # seconds of work in one iteration
_CHAIN_SLOWDOWN = 1.5  # fused into one kernel, each step of a recurrence waits for the one before


@dataclass(frozen=True)
class Setting:
    costs: Costs
    optimize: Optimize
    runs: int = 1  # how often the graph runs in one call
    in_loop: bool = False  # its inputs and outputs can then be rows of arrays at no cost
    sharded: bool = False  # XLA will spread it over devices in a way that its types do not show


@dataclass(frozen=True)
class Seconds:
    compiling: float
    running: float


def as_traced(graph: Graph, step: Rolled, setting: Setting, cold: bool) -> Seconds:
    costs, counts = setting.costs, collections.Counter(map(graph.ops.__getitem__, step.nodes))
    load = Load.total([Load.total([op.load], count) for op, count in counts.items()])
    size = sum(op.load.equations * count for op, count in counts.items())
    running = costs.seconds(dataclasses.replace(load, equations=size), looped=setting.runs > 1)
    if cold:
        # A kernel that cannot be fused also cuts the work around it into another.
        cuts = load.kernels - load.calls if isinstance(step, Loop) else 0
        running += size * costs.unrolled_equation + cuts * costs.kernel
    return Seconds(size * costs.compile_equation, running)


def as_rolled(graph: Graph, step: Rolled, setting: Setting) -> Seconds:
    costs = setting.costs
    if isinstance(step, Loop) and not step.batched:
        work, traffic = _iteration_seconds(step, costs)
        if 0 < traffic <= costs.cached_bytes * costs.copied_byte:
            work, traffic = work / _CHAIN_SLOWDOWN, 0
        running = len(step.members) * (
            work + _moved(step) * costs.equation + (costs.iteration + traffic) / step.unroll
        )
        running += _collecting_seconds(step, costs)
    else:
        counts = collections.Counter(map(graph.ops.__getitem__, step.nodes))
        running = sum(
            costs.seconds(op.load, looped=setting.runs > 1) + (n - 1) * op.load.work * costs.work
            for op, n in counts.items()
        )
    return Seconds(compile_seconds(graph, [step], costs), running)


def runs_cold(graph: Graph, setting: Setting) -> bool:
    """Whether the unrolled graph would be many kernels, or too much code for the instruction cache."""
    ops = collections.Counter(map(graph.ops.__getitem__, graph.nodes))
    fused = not any(op.load.kernels for op in ops) and not any(is_join(graph, node) for node in graph.nodes)
    size = sum(op.load.equations * count for op, count in ops.items())
    return setting.runs == 1 and not (fused and len(graph.outputs) <= 2 and size < _LARGEST_FUSION)


def compile_seconds(graph: Graph, steps: Sequence[Step], costs: Costs) -> float:
    seconds = 0.0
    for step in steps:
        if isinstance(step, int):
            seconds += graph.ops[step].load.equations * costs.compile_equation
        elif isinstance(step, Loop):
            inner = compile_seconds(step.body, step.steps, costs)
            seconds += costs.compile_loop + inner + min(_moved(step) * costs.compile_equation, inner)
        else:
            seconds += compile_seconds(graph, step.nodes[:1], costs) + costs.compile_equation
    return seconds


def burden(loop: Loop, setting: Setting) -> float:
    """What the choices and carries of a draft cost, to compile and in the calls that must be paid for."""
    costs, body = setting.costs, loop.body
    choices = [body.ops[node].load for node in body.nodes if type(body.ops[node]) is Select]
    copying = _carried_bytes(loop) * costs.copied_byte + _moved(loop) * costs.equation
    running = setting.runs * len(loop.members) * (costs.seconds(Load.total(choices)) + copying)
    size = len(choices) + _EQUATIONS_TO_MOVE * _moved(loop)
    return size * costs.compile_equation + CALLS_TO_PAY_FOR * running


def _moved(loop: Loop) -> int:
    """How many values enter or leave on each iteration."""
    return len(loop.kept) + sum(not isinstance(feed, Invariant) for feed in loop.feeds.values())


def _carried_bytes(loop: Loop) -> int:
    return sum(
        loop.body.types[value].nbytes for value, feed in loop.feeds.items() if isinstance(feed, Carried)
    )


def _iteration_seconds(loop: Loop, costs: Costs) -> tuple[float, float]:
    """The work of one iteration, and the traffic of its carry, which partial unrolling would divide."""
    body = loop.body
    load = Load.total([body.ops[node].load for node in body.nodes])
    return costs.seconds(load, looped=True), _is_pointwise(loop) * _carried_bytes(loop) * costs.copied_byte


def _collecting_seconds(loop: Loop, costs: Costs) -> float:
    """Rows of a big result are cleared, written and copied out again, which cheap work does not hide."""
    body = loop.body
    nbytes = sum(body.types[value].nbytes * (len(kept.values) - 1) for value, kept in loop.kept.items())
    hidden = nbytes <= costs.batch_bytes or any(body.ops[node].load.calls for node in body.nodes)
    return 0 if hidden else PASSES_TO_STORE * nbytes * costs.copied_byte


def _is_pointwise(loop: Loop) -> bool:
    """Whether, unrolled, its carry would stay in registers.

    Where elements move, fused iterations recompute each other's results, which grows exponentially.
    """
    body = loop.body
    given = {value for value, feed in loop.feeds.items() if not isinstance(feed, Carried)}
    return not any(
        body.ops[node].load.kernels
        or (body.ops[node].load.shuffles and not given.issuperset(body.args[node]))
        for node in body.nodes
    )


def unroll_factor(loop: Loop, setting: Setting) -> int:
    """How many iterations to put in each trip of a scan, so that its overhead stays small."""
    if setting.optimize == "compile":
        return 1
    costs, trips = setting.costs, len(loop.members)
    work, traffic = _iteration_seconds(loop, costs)
    work, overhead = (trips * setting.runs * seconds for seconds in (work, costs.iteration + traffic))
    size = sum(loop.body.ops[node].load.equations for node in loop.body.nodes)
    tolerated, room = (0.015, 400) if setting.optimize == "run" else (0.2, 100)
    allowed = min(
        tolerated * (work + costs.call), trips * size * costs.compile_equation / (2 * CALLS_TO_PAY_FOR)
    )
    most = max(min(costs.longest_unroll, room // size, trips // 4), 1)
    if setting.optimize == "balanced":
        # XLA fuses the whole unrolled body into each of its results, and compiles every one.
        dearness = size * max(len(loop.body.outputs), 1) * costs.compile_equation
        most = min(most, math.ceil(math.sqrt(CALLS_TO_PAY_FOR * overhead / dearness)))
    least = min(math.ceil(overhead / allowed), most)
    # A remainder would be compiled apart.
    return next((factor for factor in range(least, min(2 * least, most + 1)) if trips % factor == 0), least)


def needs_threads(loop: Loop, costs: Costs) -> bool:
    """Whether XLA would wrongly compile a scan as one single-threaded kernel."""
    loads = [loop.body.ops[node].load for node in loop.body.nodes]
    load, moved = Load.total(loads), sum(load.largest for load in loads if load.shuffles)
    seconds = load.work * costs.work + moved * costs.copied_byte
    return load.largest >= costs.threaded_bytes and seconds >= _WORTH_THREADS and not load.calls
