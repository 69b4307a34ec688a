"""What one step takes to compile and to run, as traced and rolled."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from reroll.ir.folding import Work
from reroll.loops.graph import FEWEST_REPEATS, NOBODY, Graph, Op, Read, Select
from reroll.loops.plan import JOINS, LONGEST_CARRY, Batch, Carried, History, Loop, Rolled, Step, is_join
from reroll.options import Optimize
from reroll.targets.costs import CALLS_TO_PAY_FOR, PASSES_TO_STORE, Costs, OpCost

_LARGEST_FUSION = 6000  # equations
_LONG_LOOP = 30  # iterations
_CHAIN_SLOWDOWN = 1.5  # fused into one kernel, each step of a recurrence waits for the one before


@dataclass(frozen=True)
class CostModel:
    """A backend's costs, and the circumstances in which one graph runs."""

    costs: Costs
    optimize: Optimize
    runs: int = 1  # how often the graph runs in one call
    in_loop: bool = False  # its inputs and outputs can then be rows of arrays at no cost
    sharded: bool = False  # XLA will spread it over devices in a way that its types do not show
    shares: Mapping[Var, float] = field(default_factory=dict)  # see `Demand`
    folded: Mapping[Var, Work] = field(default_factory=dict)  # see `Folding`


@dataclass(frozen=True)
class Seconds:
    compiling: float
    running: float


def _op_counts(graph: Graph, step: Rolled) -> dict[Op, int]:
    """How often each operation appears when `step` is unrolled."""
    if isinstance(step, Loop) and not step.nodes:
        return collections.Counter([step.body.ops[node] for node in step.body.nodes] * step.trips)
    return collections.Counter(map(graph.ops.__getitem__, step.nodes))


def as_traced(graph: Graph, step: Rolled, model: CostModel, cold: float) -> Seconds:
    return _unrolled(_op_counts(graph, step), model, cold, is_loop=isinstance(step, Loop))


def unrolled_seconds(counts: Mapping[Op, int], model: CostModel, is_cut: bool) -> Seconds:
    """As `as_traced`, for a loop that was never unrolled. `is_cut` if it has many results."""
    return _unrolled(counts, model, _cold_seconds(counts, model, lambda: is_cut), is_loop=True)


def _unrolled(counts: Mapping[Op, int], model: CostModel, cold: float, is_loop: bool) -> Seconds:
    costs = model.costs
    size = sum(op.cost.equations * count for op, count in counts.items())
    running = sum(costs.seconds(op.cost, looped=model.runs > 1) * count for op, count in counts.items())
    if cold:
        # A kernel that cannot be fused also cuts the work around it into another.
        generated = sum((op.cost.kernels - op.cost.calls) * n for op, n in counts.items())
        running += size * cold + (generated if is_loop else 0) * costs.kernel
    return Seconds(size * costs.compile_equation, running)


def batch_seconds(counts: Mapping[Op, int], model: CostModel) -> float:
    """To run each operation once, on all its operands at a time."""
    costs, looped = model.costs, model.runs > 1
    return sum(
        costs.seconds(op.cost, looped) + (n - 1) * op.cost.work * costs.work for op, n in counts.items()
    )


def as_rolled(graph: Graph, step: Rolled, model: CostModel) -> Seconds:
    costs = model.costs
    if isinstance(step, Loop) and not step.batched:
        work, traffic = iteration_seconds(step, costs)
        if 0 < traffic <= costs.cached_bytes * costs.copied_byte:
            work, traffic = work / _CHAIN_SLOWDOWN, 0
        running = step.trips * (
            work + step.moved * costs.equation + (costs.iteration + traffic) / step.unroll
        )
        running += _collecting_seconds(step, costs) + _recalling_seconds(step, costs)
    else:
        running = batch_seconds(_op_counts(graph, step), model)
        running += _gathering_seconds(graph, step, costs) if isinstance(step, Batch) else 0
    return Seconds(compile_seconds(graph, [step], costs), running)


def unused_seconds(graph: Graph, step: Rolled, model: CostModel) -> tuple[float, float]:
    """The work that XLA skips since only a part of a result is used: as traced, and rolled."""
    if not model.shares:
        return 0, 0

    def share(graph: Graph, node: int) -> float:
        fuses = node != NOBODY and not graph.ops[node].cost.kernels and graph.eqns[node].outvars
        return model.shares.get(graph.eqns[node].outvars[0], 1) if fuses else 1

    # A scan too skips work whose result is sliced off within the iteration, so neither side counts that.
    least = 0.0
    if isinstance(step, Loop) and not step.batched:
        least = min((share(step.body, step.body.producers[value]) for value in step.body.outputs), default=1)
    work = sum(graph.ops[node].cost.work * (1 - max(share(graph, node), least)) for node in step.nodes)
    is_batch = isinstance(step, Batch) or (isinstance(step, Loop) and step.batched)
    seconds = work * model.costs.work
    return seconds, seconds if is_batch else 0


def folded_seconds(graph: Graph, step: Rolled, model: CostModel) -> float:
    """The work that XLA folds away as traced, and cannot once `step` is rolled."""
    rejected = repeated = 0.0
    for node in step.nodes if model.folded else ():
        if graph.eqns[node].outvars and (work := model.folded.get(graph.eqns[node].outvars[0])):
            scale = graph.ops[node].cost.work / work.total
            rejected, repeated = rejected + scale * work.rejected, repeated + scale * work.repeated
    if isinstance(step, Loop):
        written = step.trips * step.cost.largest
    else:
        written = len(step.nodes) * graph.ops[step.nodes[0]].cost.largest
    # An addition for each byte hides behind the writing, and a batch of broadcasts is a broadcast too.
    is_batch = isinstance(step, Batch) or (isinstance(step, Loop) and step.batched)
    return ((rejected if rejected > written else 0) + (0 if is_batch else repeated)) * model.costs.work


def cold_seconds(graph: Graph, model: CostModel) -> float:
    """What each equation takes on top, if the unrolled graph is many kernels or too much code to cache."""
    ops = collections.Counter(map(graph.ops.__getitem__, graph.nodes))

    def is_cut() -> bool:
        may_join = any(op.primitive in JOINS for op in ops)
        return len(graph.outputs) > 2 or (may_join and any(is_join(graph, node) for node in graph.nodes))

    return _cold_seconds(ops, model, is_cut)


def _cold_seconds(ops: Mapping[Op, int], model: CostModel, is_cut: Callable[[], bool]) -> float:
    size = sum(op.cost.equations * count for op, count in ops.items())
    if model.runs > 1:
        return 0
    if size >= _LARGEST_FUSION or any(op.cost.kernels and n >= FEWEST_REPEATS for op, n in ops.items()):
        return model.costs.unrolled_equation
    return model.costs.fused_equation if any(op.cost.kernels for op in ops) or is_cut() else 0


def compile_seconds(graph: Graph, steps: Sequence[Step], costs: Costs) -> float:
    seconds = 0.0
    for step in steps:
        if isinstance(step, int):
            seconds += graph.ops[step].cost.equations * costs.compile_equation
        elif isinstance(step, Loop):
            inner = compile_seconds(step.body, step.steps, costs)
            seconds += costs.compile_loop + inner + min(step.moved * costs.compile_equation, inner)
        else:
            seconds += compile_seconds(graph, step.nodes[:1], costs) + costs.compile_equation
    return seconds


def iteration_seconds(loop: Loop, costs: Costs) -> tuple[float, float]:
    """The work of one iteration, and the traffic of its carry, which partial unrolling would divide."""
    traffic = loop.carried_bytes * costs.copied_byte if _is_pointwise(loop) else 0
    return costs.seconds(loop.cost, looped=True), traffic


def _collecting_seconds(loop: Loop, costs: Costs) -> float:
    """The time to clear, write and copy out the big rows of a stacked result.

    A long loop does no better unrolled, where XLA recomputes them or they leave the cache too.
    """
    if loop.cost.calls or loop.trips >= _LONG_LOOP:
        return 0
    rows = [
        (loop.body.types[value].nbytes, len(live_out.values) - 1)
        for value, live_out in loop.live_outs.items()
    ]
    big = sum(nbytes * count for nbytes, count in rows if 2 * nbytes >= costs.block_bytes)
    return PASSES_TO_STORE * big * costs.copied_byte


def _gathering_seconds(graph: Graph, batch: Batch, costs: Costs) -> float:
    """Reads in no order need a gather, where as traced each was a slice that fused for free."""
    if type(op := graph.ops[batch.nodes[0]]) is not Read:
        return 0
    for column in list(zip(*map(graph.args.__getitem__, batch.nodes)))[1:]:
        starts = graph.table(column)
        # A nest takes a few different steps.
        if starts is not None and len(np.unique(np.diff(starts))) > max(math.isqrt(len(starts)), 2):
            return costs.rearranging(len(starts) * op.cost.largest)
    return 0


def _recalling_seconds(loop: Loop, costs: Costs) -> float:
    """The time to clear, write and read the histories, and to keep a value from the middle of the loop."""
    read = [given.source for given in loop.inputs.values() if isinstance(given, History)]
    kept = [
        value
        for value, live_out in loop.live_outs.items()
        if len(live_out.values) == 1 and live_out.iterations[0] < loop.trips - LONGEST_CARRY
    ]
    copied = [*read, *set(read), *set(read), *kept]
    return loop.trips * sum(loop.body.types[value].nbytes for value in copied) * costs.copied_byte


def _is_pointwise(loop: Loop) -> bool:
    """Whether, unrolled, its carry would stay in registers.

    Where elements move, fused iterations recompute each other's results, which grows exponentially.
    """
    body = loop.body
    outer = {value for value, given in loop.inputs.items() if not isinstance(given, Carried)}
    return not any(
        body.ops[node].cost.kernels
        or (body.ops[node].cost.shuffles and not outer.issuperset(body.args[node]))
        for node in body.nodes
    )


_EQUATIONS_TO_MOVE = 3  # a value in or out of an iteration
_WORTH_THREADS = 1e-4  # seconds of work in one iteration
_MOST_FOR_THREADS = 0.05  # of that work


# --- Tuning a scan: how much to peel, how far to unroll, and whether to use threads ---


def overhead_seconds(loop: Loop, model: CostModel) -> float:
    """The seconds that a loop's selects and carries take, to compile and over `CALLS_TO_PAY_FOR` calls."""
    costs, body = model.costs, loop.body
    choices = [body.ops[node].cost for node in body.nodes if type(body.ops[node]) is Select]
    copying = loop.carried_bytes * costs.copied_byte + loop.moved * costs.equation
    running = model.runs * loop.trips * (costs.seconds(OpCost.total(choices)) + copying)
    size = len(choices) + _EQUATIONS_TO_MOVE * loop.moved
    return size * costs.compile_equation + CALLS_TO_PAY_FOR * running


def unroll_factor(loop: Loop, model: CostModel) -> int:
    """How many iterations to put in each trip of a scan, so that its overhead stays small."""
    if model.optimize == "compile":
        return 1
    costs, trips = model.costs, loop.trips
    work, traffic = iteration_seconds(loop, costs)
    work, overhead = (trips * model.runs * seconds for seconds in (work, costs.iteration + traffic))
    size = loop.cost.equations
    tolerated, room = (0.015, 400) if model.optimize == "run" else (0.2, 100)
    allowed = min(
        tolerated * (work + costs.call), trips * size * costs.compile_equation / (2 * CALLS_TO_PAY_FOR)
    )
    most = max(min(costs.longest_unroll, room // size, trips // 4), 1)
    if model.optimize == "balanced":
        # XLA fuses the whole unrolled body into each of its results, and compiles every one.
        copy_seconds = size * max(len(loop.body.outputs), 1) * costs.compile_equation
        most = min(most, math.ceil(math.sqrt(CALLS_TO_PAY_FOR * overhead / copy_seconds)))
    least = min(math.ceil(overhead / allowed), most)
    # A remainder would be compiled apart.
    return next((factor for factor in range(least, min(2 * least, most + 1)) if trips % factor == 0), least)


def threaded_value(loop: Loop, costs: Costs) -> int | None:
    """The value to put a barrier on, if XLA would otherwise run a busy scan on a single thread."""
    body, cost = loop.body, loop.cost
    moved = sum(body.ops[node].cost.largest for node in body.nodes if body.ops[node].cost.shuffles)
    seconds = cost.work * costs.work + moved * costs.copied_byte
    if cost.largest < costs.threaded_bytes or seconds < _WORTH_THREADS or cost.calls:
        return None
    # The barrier is a pass over the value, unless it fuses. That would undo an update in place.
    made = [value for value in body.outputs if body.producers[value] != NOBODY]
    fused = [value for value in made if not body.ops[body.producers[value]].cost.kernels]
    given = [value for value in body.inputs if value not in body.constants and body.uses[value]]
    most = _MOST_FOR_THREADS * seconds / costs.copied_byte
    small = [value for value in (*made, *given) if body.types[value].nbytes <= most]
    return next((value for value in (*fused, *small) if body.types[value].holds(jnp.number)), None)
