"""An estimate of the scratch memory that XLA needs on one device, from the liveness of each array."""

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from reroll import _jax
from reroll.errors import MemoryLimitError
from reroll.ir.bodies import bodies_of
from reroll.ir.flat import (
    Flat,
    aval_of,
    bytes_of,
    earlier_equals,
    flat_bodies,
    flatten,
    is_symbolic,
    merged,
    variables,
)
from reroll.ir.primitives import CALLS, ELEMENTWISE, SCATTERS, P, call_of
from reroll.ir.source import Place, place_of
from reroll.ir.splice import avals_of
from reroll.ir.survey import calls_in, examples_in
from reroll.units import format_shape, format_size, round_up

# These cost so little that XLA repeats them in every consumer.
_REPEATED = P("broadcast_in_dim iota")
# Reductions are missing on purpose: on CPU they go to a library, which holds their whole operand.
_FUSING = ELEMENTWISE | _REPEATED | P("transpose slice rev pad bitcast_convert_type")
_VIEWS = P("reshape squeeze sharding_constraint")
_IN_PLACE = _VIEWS | SCATTERS | {P.dynamic_update_slice}
# Arrays that an operation allocates for itself, as a multiple of its largest operand or result.
_WORKSPACE = {P.top_k: 2, P.sort: 1, P.cumsum: 1, P.cumprod: 1, P.random_bits: 4}
_BUFFERS_TRACED = 1000  # finding a buffer's line is slow, so only the largest get one

# --- Liveness ---


@dataclass(eq=False)
class Lifetime:
    """A buffer, from the equation that fills it to the last that reads it."""

    var: Var
    first: int
    last: int
    is_result: bool = False


def lifetimes(flat: Flat, in_loop: bool = False) -> list[Lifetime]:
    """The buffers that the equations of `flat` allocate. Only a loop's body may overwrite its inputs."""
    last_read, fused = find_fusion(flat)
    owners = {var: Lifetime(var, -1, len(flat.eqns)) for var in (*flat.invars, *flat.consts)}
    if in_loop:
        owners |= {var: Lifetime(var, -1, last_read.get(var, -1)) for var in flat.invars}
    buffers = []
    for index, eqn in enumerate(flat.eqns):
        for var, source in zip(eqn.outvars, _reusable(eqn)):
            if var in fused:
                continue
            buffer = owners.get(source) if isinstance(source, Var) else None
            if buffer is None or (buffer.last > index and eqn.primitive not in _VIEWS):
                buffer = Lifetime(var, index, index)
                buffers.append(buffer)
            buffer.last = max(buffer.last, last_read.get(var, index))
            owners[var] = buffer
    for var in variables(flat.outvars):
        owners[var].is_result = True
    return buffers


def find_fusion(flat: Flat) -> tuple[dict[Var, int], set[Var]]:
    """When each value is last read, and the values that are computed inside their consumer, unstored."""
    end = len(flat.eqns)
    last_read = dict.fromkeys(variables(flat.outvars), end)
    stored, shared, fused = set(last_read), set(), set()
    for index in reversed(range(end)):
        eqn = flat.eqns[index]
        primitive, runs_at, repeats = eqn.primitive, index, False
        if primitive in _FUSING or primitive is P.gather:
            (var,) = eqn.outvars
            if var in last_read and var not in stored and (var not in shared or primitive in _REPEATED):
                fused.add(var)
                runs_at, repeats = last_read[var], var in shared
        for position, atom in enumerate(eqn.invars):
            if not isinstance(atom, Var):
                continue
            if primitive not in _FUSING and (primitive, position) != (P.gather, 1):
                stored.add(atom)
            if repeats or last_read.get(atom, runs_at) != runs_at:
                shared.add(atom)
            last_read[atom] = max(last_read.get(atom, runs_at), runs_at)
    return last_read, fused


def _reusable(eqn: JaxprEqn) -> list[Any]:
    """For each result of `eqn`, the operand whose buffer it may take over, or None."""
    sources: list[Any] = []
    if eqn.primitive in _IN_PLACE:
        sources = eqn.invars[:1]
    elif eqn.primitive is P.while_:
        sources = eqn.invars[len(eqn.invars) - len(eqn.outvars) :]
    elif eqn.primitive is P.scan:
        consts, carry = _jax.scan_arity(eqn)
        sources = eqn.invars[consts : consts + carry]
    return [*sources, *[None] * (len(eqn.outvars) - len(sources))]


# --- The estimate ---


@dataclass(frozen=True)
class Intermediate:
    """An intermediate array that is held in memory."""

    place: Place
    shape: tuple[int, ...]
    dtype: str
    size: int  # bytes on one device
    operation: str  # the primitive that fills it
    copies: int  # how many arrays of this size the line holds at once

    @property
    def type(self) -> str:
        return self.dtype + format_shape(self.shape)


@dataclass(frozen=True)
class Memory:
    """An estimate of scratch memory per device, without arguments and results."""

    peak: int  # bytes
    buffers: tuple[Intermediate, ...]  # the largest of each source line, largest first


class _Allocation(NamedTuple):
    size: int
    flat: Flat
    life: Lifetime


def estimate(jaxpr: ClosedJaxpr) -> Memory:
    """Estimate the memory of `jaxpr` without compiling or running it."""
    found: list[_Allocation] = []
    peak = _peak(flatten(_jax.in_basic_primitives(jaxpr)), found, in_loop=False)
    by_line: dict[Place, list[_Allocation]] = {}
    for entry in heapq.nlargest(_BUFFERS_TRACED, found, key=lambda entry: entry.size):
        by_line.setdefault(place_of(entry.flat.eqns[entry.life.first]), []).append(entry)
    return Memory(peak, tuple(itertools.starmap(_largest, by_line.items())))


def _largest(place: Place, entries: list[_Allocation]) -> Intermediate:
    size, flat, life = entries[0]
    equals = [entry.life for entry in entries if entry.size == size and entry.flat is flat]
    copies = max(_held([(1, each) for each in equals]).values())
    aval, operation = aval_of(life.var), flat.eqns[life.first].primitive.name
    return Intermediate(place, aval.shape, str(aval.dtype), size, operation, copies)


def _peak(flat: Flat, found: list[_Allocation], in_loop: bool) -> int:
    flat = merged(flat, earlier_equals(flat))  # XLA does this too, which keeps results alive for longer
    # A loop's body builds its results beside the loop's own; other bodies write them in place.
    counted = (life for life in lifetimes(flat, in_loop) if in_loop or not life.is_result)
    sized = [(size, life) for life in counted if (size := bytes_of(life.var.aval))]
    found += (_Allocation(size, flat, life) for size, life in sized)
    held, now, peak = _held(sized), 0, 0
    for index, eqn in enumerate(flat.eqns):
        now = held.get(index, now)
        peak = max(peak, now + _workspace(eqn, found))
    return peak


def _held(weighted: list[tuple[int, Lifetime]]) -> dict[int, int]:
    """The total weight alive, from each equation at which it changes."""
    changes: Counter[int] = Counter()
    for weight, life in weighted:
        changes[life.first] += weight
        changes[life.last + 1] -= weight
    times = sorted(changes)
    return dict(zip(times, itertools.accumulate(changes[time] for time in times)))


def _workspace(eqn: JaxprEqn, found: list[_Allocation]) -> int:
    """The bytes that `eqn` needs only while it runs."""
    if eqn.primitive is P.conv_general_dilated:  # a kernel's gradient transposes both operands
        image, kernel, result = map(bytes_of, avals_of(eqn))
        return max(image + kernel, result)
    if eqn.primitive is P.select_and_scatter_add:
        return _unpooling_workspace(eqn)
    if copies := _WORKSPACE.get(eqn.primitive):
        return copies * max(map(bytes_of, avals_of(eqn)))
    return max((_peak(body, found, call_of(eqn).repeats) for body in flat_bodies(eqn)), default=0)


def _unpooling_workspace(eqn: JaxprEqn) -> int:
    """For a max pool's gradient, XLA stores each element's index along each axis, and pools those too."""
    pooled, image = map(aval_of, eqn.invars)
    padded = math.prod(length + sum(padding) for length, padding in zip(image.shape, eqn.params["padding"]))
    width, copies = image.dtype.itemsize, 2 if padded > image.size else 0
    indices = 4 * image.ndim
    elements = padded * (indices + copies * width) + pooled.size * (indices + 2 * width)
    return elements * bytes_of(image) // max(image.size * width, 1)  # one device's share


def largest_array(jaxpr: Any) -> int:
    """The bytes of the largest value that `jaxpr` computes, stored or not. Far quicker than an estimate."""
    return max(map(bytes_of, makers_by_type(jaxpr)), default=0)


def total_bytes(jaxpr: Any) -> int:
    """The bytes of all the values that `jaxpr` computes: no order of its equations can hold more."""
    made = sum(bytes_of(var.aval) for eqn in jaxpr.eqns for var in eqn.outvars)
    return made + sum(total_bytes(body) for eqn in jaxpr.eqns for body in bodies_of(eqn))


def makers_by_type(jaxpr: Any) -> dict[Any, JaxprEqn]:
    """The types of the values that `jaxpr` computes, each with an equation that makes one."""
    makers: dict[Any, JaxprEqn] = {}
    seen, pending = {id(jaxpr)}, [jaxpr]
    while pending:
        body = pending.pop()
        makers |= {var.aval: eqn for eqn in examples_in(body) for var in eqn.outvars}
        for eqn in calls_in(body):
            if eqn.primitive in CALLS:
                bodies = [inner for inner in bodies_of(eqn) if id(inner) not in seen]
                seen.update(map(id, bodies))
                pending += bodies
    return makers


# --- Limits that cannot be met ---


def require_known_sizes(jaxpr: ClosedJaxpr, limit: int) -> None:
    for aval, eqn in makers_by_type(jaxpr).items():
        if is_symbolic(aval):
            raise MemoryLimitError(
                f"{place_of(eqn)}: memory_limit={format_size(limit)!r} cannot be met: `{eqn.primitive.name}` "
                f"makes a {aval.str_short()} array, whose size is symbolic. "
                "Export the function for fixed shapes, or leave the limit out."
            )


def require_fit(jaxpr: ClosedJaxpr, limit: int | None, obstacle: str) -> None:
    """Refuse a program that cannot be tiled, unless it fits as it is."""
    if limit is not None and (memory := estimate(jaxpr)).peak > limit:
        raise refusal(limit, memory, round_up(memory.peak), obstacle)


def refusal(limit: int, memory: Memory, needed: int, obstacle: str) -> MemoryLimitError:
    """The error for a limit. It names the largest array in `memory`, and `obstacle` says why that stays."""
    where, cause = "", "its operations need more than that for themselves"
    if memory.buffers:
        buffer = memory.buffers[0]
        where = f"{buffer.place}: "
        count, noun = ("a", "array") if buffer.copies == 1 else (buffer.copies, "arrays")
        array = f"{count} {buffer.type} {noun} of {format_size(buffer.size)}"
        cause = f"`{buffer.operation}` makes {array}, which {obstacle}"
    return MemoryLimitError(
        f"{where}memory_limit={format_size(limit)!r} cannot be met: {cause}. "
        f"Use memory_limit={format_size(needed)!r} or more, or have only reductions read the array.",
        needed,
    )
