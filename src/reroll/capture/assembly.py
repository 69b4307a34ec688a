"""From the recorded segments to a tape and its operands."""

import collections
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from reroll import _jax
from reroll._jax.transforming import is_plain
from reroll.capture.carrier import Growing, Tail
from reroll.capture.recorder import PathRecorder, Register, Segment, StreamedValue, Window
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.values import is_array
from reroll.ir.bodies import count_equations
from reroll.ir.flat import aval_of
from reroll.ir.primitives import P
from reroll.ir.source import Place, frames_of
from reroll.tape.model import Body, Queue, Tape
from reroll.tape.primitive import run

_MOST_COPIED = 256 << 20  # bytes in one queue, beyond twice those of the array that it is cut from
_MOST_STACKED = 16 << 20  # bytes of separate constants


class Sink(NamedTuple):
    """Takes one array of each entry of a list that has such an array."""

    growing: Growing
    leaf: int
    aval: Any


@dataclass
class _NamedSegment:
    """A segment, with each value that enters or leaves it named."""

    segment: Segment
    reads: dict[Register, Var]
    writes: dict[Register, Any]
    pushes: list[tuple[Sink, Any]]
    used: set[Var] = field(default_factory=set)

    def mark_used(self, live: Collection[Register]) -> None:
        """An equation counts even if its results do not, since `checkify` reports its errors too."""
        operands = [atom for eqn in self.segment.eqns for atom in eqn.invars]
        results = [atom for register, atom in self.writes.items() if register in live]
        self.used = set(_variables([*operands, *results, *(atom for _, atom in self.pushes)]))


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def equations_run(rec: PathRecorder) -> int:
    """How many the loop would have traced."""
    order, counts = np.array(rec.steps[2:], np.int64).reshape(-1, 2).T
    known: dict[int, int] = {}
    sizes = [count_equations(segment, known) for segment in rec.segments]
    return int(np.take(sizes, order) @ counts)


class Assembly:
    def __init__(self, rec: PathRecorder, kept: Sequence[Register]) -> None:
        self._rec, self._kept = rec, list(dict.fromkeys(kept))
        self._order, self._counts = np.array(rec.steps[2:], np.int64).reshape(-1, 2).T
        self._given: dict[Register, Any] = {}
        self._drafts = list(map(self._draft, rec.segments))
        self._add_tails()
        self._add_crossings()
        self._live = self._liveness()
        self._literals: dict[Var, Literal] = {}
        self._sources: dict[Hashable, tuple[Queue, Any]] = {}
        self._add_sources()

    def _draft(self, segment: Segment) -> _NamedSegment:
        atom = self._rec.sandbox.atom
        reads = {register: atom(tracer) for register, tracer in segment.reads.items()}
        writes = {register: new for register, new in segment.writes.items() if new is not reads.get(register)}
        pushes = [
            (Sink(growing, leaf, aval), atom(array))
            for growing, entries in segment.appended.items()
            for entry in entries
            for leaf, (aval, array) in enumerate(zip(entry.shape.avals, entry.arrays))
        ]
        return _NamedSegment(segment, reads, writes, pushes if segment.path.parent else [])

    def _add_tails(self) -> None:
        """Shift the last entries of a list through registers, as far back as anything reads."""
        depths: dict[Sink, int] = collections.defaultdict(int)
        for name, aval in [*self._kept, *(register for draft in self._drafts for register in draft.reads)]:
            if isinstance(name, Tail):
                sink = Sink(name.growing, name.leaf, aval)
                depths[sink] = max(depths[sink], name.back)
        for draft, ((growing, leaf, aval), depth) in itertools.product(self._drafts, depths.items()):
            entries = draft.segment.appended.get(growing, [])
            for back in range(1, depth + 1) if entries else ():
                register = Register(Tail(growing, back, leaf), aval)
                if back <= len(entries):
                    if entries[-back].shape.avals[leaf : leaf + 1] == (aval,):
                        draft.writes[register] = self._rec.sandbox.atom(entries[-back].arrays[leaf])
                elif draft.segment.path.parent:
                    older = Register(Tail(growing, back - len(entries), leaf), aval)
                    draft.writes[register] = draft.reads.setdefault(older, Var(aval))

    def _add_crossings(self) -> None:
        """Give a register to each value that a segment takes from another, or from outside the loop."""
        rec, constants = self._rec, self._rec.sandbox.constants
        drafts = {draft.segment: draft for draft in self._drafts}
        registers: dict[Var, Register] = {}
        made = collections.Counter[Segment]()
        root, *others = self._drafts
        for register, atom in root.writes.items():
            self._given[register] = atom.val if isinstance(atom, Literal) else constants[atom]
        for draft in others:
            operands = [atom for eqn in draft.segment.eqns for atom in eqn.invars]
            operands += [*draft.writes.values(), *(atom for _, atom in draft.pushes)]
            for var in _variables(operands):
                definer = rec.definers.get(var, draft.segment)
                if var in constants:
                    self._given[registers.setdefault(var, Register(var, var.aval))] = constants[var]
                elif definer is draft.segment:
                    continue
                elif var not in registers:
                    made[definer] += 1
                    registers[var] = Register((definer.key, made[definer]), var.aval)
                    drafts[definer].writes[registers[var]] = var
                draft.reads[registers[var]] = var

    def _liveness(self) -> dict[Register, int]:
        """The registers that matter, numbered."""
        live, count = dict.fromkeys(self._kept), -1
        while count < len(live):
            count = len(live)
            for draft in self._drafts[1:]:
                draft.mark_used(live)
                live |= dict.fromkeys(register for register, var in draft.reads.items() if var in draft.used)
        return {register: number for number, register in enumerate(live)}

    # --- Sources ---

    def _add_sources(self) -> None:
        groups: dict[Hashable, list[tuple[int, StreamedValue]]] = collections.defaultdict(list)
        for number, draft in enumerate(self._drafts):
            for stream in draft.segment.streams:
                if stream.var in draft.used:
                    groups[stream.key].append((number, stream))
        for key, members in groups.items():
            aval, window = aval_of(members[0][1].var), members[0][1].window
            column = self._column(members)
            if not window and column.dtype.kind in "iuf":
                self._check_range(column, members)
            if window:
                self._sources[key] = Queue(aval, len(column)), _blocks(window, column, aval)
            elif column.dtype == object:
                if any(map(self._rec.sandbox.may_be_dead, column)):
                    raise Refusal(Obstacle.OBJECT)
                self._sources[key] = _separate(column.tolist(), aval)
            elif aval.shape or np.ptp(column.view(np.uint8).reshape(len(column), -1), axis=0).any():
                self._sources[key] = Queue(aval, len(column)), column
            else:  # XLA has special cases for a literal
                literal = Literal(_jax.typed_copy(column[0], aval), aval)
                self._literals |= {stream.var: literal for _, stream in members}

    def _check_range(self, column: np.ndarray, members: list[tuple[int, StreamedValue]]) -> None:
        """JAX casts a known number with NumPy, which warns if it overflows a narrow float."""
        streams = {stream.var for _, stream in members}
        eqns = (eqn for number, _ in members for eqn in self._drafts[number].segment.eqns)
        casts = (eqn for eqn in eqns if eqn.primitive is P.convert_element_type)
        for dtype in {eqn.params["new_dtype"] for eqn in casts if streams & set(_variables(eqn.invars))}:
            if jnp.issubdtype(dtype, jnp.floating):
                column.astype(dtype)  # a warning ends the attempt

    def _column(self, members: list[tuple[int, StreamedValue]]) -> np.ndarray:
        """What the streams take, in the order in which their segments run."""
        parts = [_fields(self._drafts[number].segment.rows, stream) for number, stream in members]
        if len(parts) == 1:
            return parts[0]
        takes = np.isin(self._order, [number for number, _ in members])
        takers = np.repeat(self._order[takes], self._counts[takes])
        column = np.concatenate(parts)
        column[np.argsort(takers, kind="stable")] = column.copy()
        return column

    # --- The tape ---

    def _body(self, draft: _NamedSegment, sinks: dict[Sink, int]) -> tuple[Hashable, Body]:
        """Also a key that is equal for bodies which do the same."""
        live, sources = self._live, {key: number for number, key in enumerate(self._sources)}
        reads = sorted((live[register], var) for register, var in draft.reads.items() if var in draft.used)
        streams = (each for each in draft.segment.streams if each.var in draft.used and each.key in sources)
        pops = [(sources[stream.key], stream.var) for stream in streams]
        writes = sorted((live[register], atom) for register, atom in draft.writes.items() if register in live)
        pushes = [(sinks.setdefault(sink, len(sinks)), atom) for sink, atom in draft.pushes]

        def settled(atoms: Iterable[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else self._literals.get(atom, atom) for atom in atoms]

        eqns = [eqn.replace(invars=settled(eqn.invars)) for eqn in draft.segment.eqns]
        inputs, outputs = [var for _, var in reads + pops], settled(atom for _, atom in writes + pushes)
        if not all(is_plain(atom.aval) for atom in (*inputs, *(var for eqn in eqns for var in eqn.outvars))):
            raise Refusal(Obstacle.SHARDED)
        ends = [tuple(number for number, _ in each) for each in (reads, pops, writes, pushes)]
        return (*ends, _structure(inputs, eqns, outputs)), Body(
            _jax.new_jaxpr("loop", inputs, eqns, outputs, is_high=self._rec.sandbox.is_high), *ends
        )

    def bind(
        self, dense: Collection[Sink], place: Place, trips: int
    ) -> tuple[dict[Register, Any], dict[Sink, Any]]:
        """The last values of the registers that are kept, and the rows of each sink."""
        sinks, bodies = dict[Sink, int](), dict[Hashable, tuple[int, Body]]()
        numbers = np.full(len(self._drafts), -1)
        for at, draft in enumerate(self._drafts[1:], 1):
            key, body = self._body(draft, sinks)
            if body.writes or body.pushes or body.jaxpr.eqns:
                numbers[at] = bodies.setdefault(key, (len(bodies), body))[0]
        order, counts = numbers[self._order], self._counts
        order, counts = order[order >= 0], counts[order >= 0]
        starts = np.flatnonzero(np.diff(order, prepend=-1))
        order, counts = order[starts], np.add.reduceat(counts, starts)
        rows = collections.Counter[int]()
        for (_, body), visits in zip(bodies.values(), np.bincount(order, counts).astype(np.int64).tolist()):
            for sink in body.pushes:
                rows[sink] += visits
        given = {register: self._start(register) for register in self._live}
        given = {register: value for register, value in given.items() if value is not None}
        tape = Tape(
            bodies=tuple(body for _, body in bodies.values()),
            order=order,
            counts=counts,
            registers=tuple(register.aval for register in self._live),
            given=tuple(map(self._live.__getitem__, given)),
            kept=tuple(map(self._live.__getitem__, self._kept)),
            sources=tuple(queue for queue, _ in self._sources.values()),
            sinks=tuple(Queue(sink.aval, rows[number], sink not in dense) for sink, number in sinks.items()),
            place=place,
            trips=trips,
        )
        sources = [rows() if callable(rows) else rows for _, rows in self._sources.values()]
        kept, pushed = run(tape, list(given.values()), sources)
        return dict(zip(self._kept, kept)), dict(zip(sinks, pushed))

    def _start(self, register: Register) -> Any:
        if register in self._given:
            return self._given[register]
        if isinstance(register.name, Tail):  # it is shifted before its list is that long
            return _jax.as_weak_as(jnp.zeros(register.aval.shape, register.aval.dtype), register.aval)
        return None


def _fields(rows: list[Any], stream: StreamedValue) -> np.ndarray:
    if stream.window:
        columns = (map(operator.itemgetter(at), rows) for at in stream.fields)
        return np.stack([np.fromiter(column, np.int32, len(rows)) for column in columns], 1)
    (at,) = stream.fields
    values = list(map(operator.itemgetter(at), rows))
    return (
        np.fromiter(values, object, len(values))
        if is_array(values[0])
        else _table(values, aval_of(stream.var))
    )


def _table(values: list[Any], aval: Any) -> np.ndarray:
    """JAX would hold an array only once, however many iterations use it."""
    repeats = len(values) - len(set(map(id, values))) if aval.shape else 0
    if repeats * aval.size * aval.dtype.itemsize > _MOST_STACKED:
        raise Refusal(Obstacle.TOO_BIG)
    return np.array(values, aval.dtype)


def _separate(arrays: list[Any], aval: Any) -> tuple[Queue, Any]:
    is_known = isinstance(aval.dtype, np.dtype) and not any(
        isinstance(each, jax.core.Tracer) for each in arrays
    )
    if is_known and len(arrays) * aval.size * aval.dtype.itemsize <= _MOST_STACKED:
        return Queue(aval, len(arrays)), np.stack(arrays)
    return Queue(aval, len(arrays), apart=True), arrays


def _blocks(window: Window, starts: np.ndarray, aval: Any) -> Any:
    """A function that cuts them all out, one for each row of `starts`."""
    array, (axis, *others) = window
    if (len(starts) * aval.size - 2 * array.size) * _jax.item_size(aval.dtype) > _MOST_COPIED:
        raise Refusal(Obstacle.TOO_BIG)
    first, last, steps = int(starts[0, 0]), int(starts[-1, 0]), np.diff(starts[:, 0])
    step = int(steps[0]) if len(steps) else 1

    def sliced() -> Any:
        rows = lax.slice_in_dim(array, min(first, last), max(first, last) + 1, abs(step), axis)
        return lax.expand_dims(jnp.moveaxis(lax.rev(rows, [axis]) if step < 0 else rows, axis, 0), [axis + 1])

    def gathered() -> Any:
        numbers = lax.GatherDimensionNumbers(tuple(range(1, aval.ndim + 1)), (), window.axes)
        return lax.gather(array, starts, numbers, aval.shape, mode="promise_in_bounds")

    is_regular = not others and aval.shape[axis] == 1 and step and (steps == step).all()
    return sliced if is_regular else gathered


def _structure(inputs: list[Var], eqns: list[JaxprEqn], outputs: list[Any]) -> Hashable:
    numbers = {var: number for number, var in enumerate(inputs)}

    def atom(each: Any) -> Hashable:
        return (each.aval, np.asarray(each.val).tobytes()) if isinstance(each, Literal) else numbers[each]

    tokens: list[Hashable] = []
    for eqn in eqns:
        parameters = tuple((name, _parameter(value)) for name, value in eqn.params.items())
        tokens.append((eqn.primitive, parameters, eqn.ctx, *map(atom, eqn.invars), *frames_of(eqn)[:1]))
        numbers |= zip(eqn.outvars, itertools.count(len(numbers)))
    return *tokens, *map(atom, outputs)


def _parameter(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_parameter, value))
    if isinstance(value, float | complex | np.generic):
        return repr(value)
    return (type(value), value) if isinstance(value, Hashable) else id(value)
