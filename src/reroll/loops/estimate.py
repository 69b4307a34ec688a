"""What one step takes to compile and to run, as traced and rolled."""

import collections
import math
from dataclasses import dataclass

from reroll.loops.costs import Costs
from reroll.loops.dataflow import Graph
from reroll.loops.ops import Load
from reroll.loops.plan import Carried, Invariant, Loop, Rolled, Step, is_join
from reroll.options import Optimize

CALLS_TO_PAY_FOR = 1000  # a slower loop must save the compile time that this many calls lose
_LARGEST_FUSION = 6000  # equations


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


def as_traced(graph: Graph, step: Rolled, costs: Costs, cold: bool) -> Seconds:
    counts = collections.Counter(map(graph.ops.__getitem__, step.nodes))
    size = sum(op.load.equations * count for op, count in counts.items())
    running = sum(costs.seconds(op.load) * count for op, count in counts.items())
    return Seconds(size * costs.compile_equation, running + cold * size * costs.unrolled_equation)


def as_rolled(graph: Graph, step: Rolled, costs: Costs) -> Seconds:
    if isinstance(step, Loop) and not step.batched:
        work, overhead = _iteration_seconds(step, costs)
        running = len(step.members) * (work + overhead / step.unroll)
    else:
        counts = collections.Counter(map(graph.ops.__getitem__, step.nodes))
        running = sum(
            costs.seconds(op.load) + (n - 1) * op.load.work * costs.work for op, n in counts.items()
        )
    return Seconds(_compile_seconds(graph, step, costs), running)


def runs_cold(graph: Graph, setting: Setting) -> bool:
    """Whether the unrolled graph would be many kernels, or too much code for the instruction cache."""
    ops = collections.Counter(map(graph.ops.__getitem__, graph.nodes))
    fused = not any(op.load.kernels for op in ops) and not any(is_join(graph, node) for node in graph.nodes)
    size = sum(op.load.equations * count for op, count in ops.items())
    return setting.runs == 1 and not (fused and len(graph.outputs) <= 2 and size < _LARGEST_FUSION)


def _compile_seconds(graph: Graph, step: Step, costs: Costs) -> float:
    if isinstance(step, int):
        return graph.ops[step].load.equations * costs.compile_equation
    if isinstance(step, Loop):
        moved = len(step.kept) + sum(not isinstance(feed, Invariant) for feed in step.feeds.values())
        inner = sum(_compile_seconds(step.body, inner, costs) for inner in step.steps)
        return costs.compile_loop + inner + min(moved * costs.compile_equation, inner)
    return _compile_seconds(graph, step.nodes[0], costs) + costs.compile_equation


def _iteration_seconds(loop: Loop, costs: Costs) -> tuple[float, float]:
    """The work of one iteration, and the overhead that partial unrolling would divide."""
    body = loop.body
    load = Load.total([body.ops[node].load for node in body.nodes])
    carried = sum(body.types[value].nbytes for value, feed in loop.feeds.items() if isinstance(feed, Carried))
    # Unrolled, a fully fusible body keeps its carry in registers.
    traffic = 0 if load.kernels else carried * costs.copied_byte
    return costs.seconds(load), costs.iteration + traffic


def unroll_factor(loop: Loop, setting: Setting) -> int:
    """How many iterations to put in each trip of a scan, so that its overhead stays small."""
    if setting.optimize == "compile":
        return 1
    costs, trips = setting.costs, len(loop.members)
    work, overhead = (trips * setting.runs * seconds for seconds in _iteration_seconds(loop, costs))
    size = sum(loop.body.ops[node].load.equations for node in loop.body.nodes)
    tolerated, room = (0.015, 400) if setting.optimize == "run" else (0.2, 100)
    allowed = min(
        tolerated * (work + costs.call), trips * size * costs.compile_equation / (2 * CALLS_TO_PAY_FOR)
    )
    most = max(min(costs.longest_unroll, room // size, trips // 4), 1)
    least = min(math.ceil(overhead / allowed), most)
    # A remainder would be compiled apart.
    return next((factor for factor in range(least, min(2 * least, most + 1)) if trips % factor == 0), least)
