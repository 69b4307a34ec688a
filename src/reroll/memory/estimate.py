"""The scratch memory that a program needs on one device, and the lines that need it."""

import heapq
import itertools
from dataclasses import dataclass
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll.graph.source import Place, place_of
from reroll.memory.buffers import bytes_of, lifetimes
from reroll.memory.flat import Flat, flat_bodies, flatten

# Arrays that an operation allocates for itself, as a multiple of its largest operand or result.
_WORKSPACE = {"top_k": 2, "sort": 1, "cumsum": 1, "cumprod": 1, "random_bits": 4, "call_hi_primitive": 4}
_BUFFERS_TRACED = 1000  # finding a buffer's line is slow, so only the largest get one


@dataclass(frozen=True)
class Buffer:
    """An intermediate array that is held in memory."""

    place: Place
    shape: tuple[int, ...]
    dtype: str
    size: int  # bytes on one device
    operation: str  # the primitive that fills it

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Memory:
    """An estimate of scratch memory per device, without arguments and results."""

    peak: int  # bytes
    buffers: tuple[Buffer, ...]  # the largest of each source line, largest first


def estimate(jaxpr: ClosedJaxpr) -> Memory:
    """Estimate the memory of `jaxpr` without compiling or running it."""
    found: list[tuple[int, JaxprEqn, Any]] = []
    peak = _peak(flatten(jaxpr), found, in_loop=False)
    by_line: dict[Place, Buffer] = {}
    for size, eqn, aval in heapq.nlargest(_BUFFERS_TRACED, found, key=lambda entry: entry[0]):
        place = place_of(eqn)
        by_line.setdefault(place, Buffer(place, aval.shape, aval.dtype.name, size, eqn.primitive.name))
    return Memory(peak, tuple(by_line.values()))


def _peak(flat: Flat, found: list[tuple[int, JaxprEqn, Any]], in_loop: bool) -> int:
    changes = [0] * (len(flat.eqns) + 2)
    for buffer in lifetimes(flat, in_loop):
        size = bytes_of(buffer.var.aval)
        # A loop's body builds its results beside the loop's own; other bodies write them in place.
        if size and (in_loop or not buffer.is_result):
            changes[buffer.first] += size
            changes[buffer.last + 1] -= size
            found.append((size, flat.eqns[buffer.first], buffer.var.aval))
    held = itertools.accumulate(changes)
    return max((size + _workspace(eqn, found) for eqn, size in zip(flat.eqns, held)), default=0)


def _workspace(eqn: JaxprEqn, found: list[tuple[int, JaxprEqn, Any]]) -> int:
    """The bytes that `eqn` needs only while it runs."""
    if copies := _WORKSPACE.get(eqn.primitive.name):
        return copies * max(bytes_of(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    is_loop = eqn.primitive.name in ("scan", "while")
    return max((_peak(body, found, in_loop=is_loop) for body in flat_bodies(eqn)), default=0)
