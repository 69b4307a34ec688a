"""Choosing how hard to tile: where it is a gain, and further until the program fits."""

import math
from dataclasses import dataclass

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import Sharding

from reroll import _jax
from reroll.errors import MemoryLimitError
from reroll.graph.bodies import bodies_of
from reroll.memory.decision import TileDecision
from reroll.memory.estimate import Memory, estimate
from reroll.memory.gain import WORTH_TILING
from reroll.memory.rewrite import Attempt
from reroll.memory.sizes import format_size
from reroll.options import Options

_RUNG = 4  # each try calls arrays big that are this many times smaller
_NEGLIGIBLE = 1024  # arrays this many times smaller than the peak are not worth another try


@dataclass(frozen=True)
class Fit:
    jaxpr: ClosedJaxpr
    decisions: list[TileDecision]


def fit(jaxpr: ClosedJaxpr, options: Options) -> Fit:
    """The tiled program, or `jaxpr` itself. Raises `MemoryLimitError` if a stated limit is out of reach."""
    limit = options.memory_limit
    basic = _jax.in_basic_primitives(jaxpr)
    devices = max(options.devices, _automatic_devices(basic))
    best = Fit(basic, [])
    # The gain was measured on a CPU, and for arrays whose size on each device is known.
    if jax.default_backend() == "cpu" and devices == 1 and options.optimize != "compile":
        best = _attempt(basic, Attempt(WORTH_TILING, devices, "tiled: faster and smaller", only_gains=True))
    memory = estimate(best.jaxpr)
    if limit is not None and memory.peak > limit:
        best, memory = _shrink(basic, best, memory, limit, devices, "tiled to meet memory_limit")
        # How the compiler will spread the arrays is not known yet, so refuse only what cannot fit at all.
        if memory.peak > limit * devices:
            raise _refusal(limit, memory, devices)
    elif limit is None and memory.peak > (capacity := device_capacity()) * devices:
        best, _ = _shrink(basic, best, memory, int(capacity) // 4, devices, "tiled to fit the device")
    return Fit(jaxpr, best.decisions) if best.jaxpr is basic else best


def _attempt(jaxpr: ClosedJaxpr, attempt: Attempt) -> Fit:
    return Fit(attempt.tile(jaxpr), attempt.decisions)


def _shrink(
    jaxpr: ClosedJaxpr, best: Fit, memory: Memory, limit: int, devices: int, reason: str
) -> tuple[Fit, Memory]:
    """The first try that meets `limit`, or else the smallest.

    The tries are powers of four whatever the limit, so the limit that a refusal names does work.
    """
    big = _RUNG ** int(math.log(max(limit / 2, 1), _RUNG))
    while memory.peak > limit and big >= 1:
        tried = _attempt(jaxpr, Attempt(big, devices, reason))
        if (its := estimate(tried.jaxpr)).peak < memory.peak:
            best, memory = tried, its
        if big * _NEGLIGIBLE < memory.peak:
            break
        big //= _RUNG
    return best, memory


def _refusal(limit: int, memory: Memory, devices: int) -> MemoryLimitError:
    step = 10 ** max(len(str(memory.peak)) - 2, 0)
    needed = -(-memory.peak // step) * step
    where, cause = "", "the workspace of its operations cannot be made smaller"
    if memory.buffers:
        buffer = memory.buffers[0]
        where = f"{buffer.place}: "
        cause = (
            f"`{buffer.operation}` makes a {buffer.type} array of {format_size(buffer.size)}, "
            "which cannot be computed in smaller blocks"
        )
    return MemoryLimitError(
        f"{where}memory_limit={format_size(limit)!r} cannot be met: {cause}. "
        f"Use memory_limit={format_size(needed)!r} or more, or have only reductions read the array.",
        needed,
    )


def device_capacity() -> float:
    """The total memory of a device, never what is free, so that every run and process decides alike."""
    if jax.default_backend() != "cpu":
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if jax.process_count() > 1:  # hosts may differ, and they must all build the same program
        return math.inf
    import psutil

    return psutil.virtual_memory().total


def _automatic_devices(jaxpr: ClosedJaxpr) -> int:
    """Over how many devices the compiler may spread the arrays of `jaxpr`, unseen by their types."""
    meshes, pending, count = (
        {getattr(getattr(a, "sharding", None), "mesh", None) for a in jaxpr.in_avals},
        [jaxpr],
        1,
    )
    while pending:
        for eqn in pending.pop().eqns:
            if eqn.primitive.name == "shard_map":
                continue
            pending += bodies_of(eqn)
            params = eqn.params
            for sharding in (
                params.get("sharding"),
                *params.get("in_shardings", ()),
                *params.get("out_shardings", ()),
            ):
                if isinstance(sharding, Sharding):
                    meshes.add(getattr(sharding, "mesh", None))
    sizes = (
        math.prod(mesh.shape[name] for name in mesh.abstract_mesh.auto_axes)
        for mesh in meshes
        if mesh is not None
    )
    return max(sizes, default=count)
