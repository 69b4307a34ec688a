"""Writing the padded program. Each ragged equation becomes a few on whole frames, whose starts are literals.

Padding holds whatever lay beside the array's own elements, or was computed from that. It is replaced, with a
`select`, only where an operation would combine it with them.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from reroll.ir.flat import shape_of, size_of, variables
from reroll.ir.primitives import P
from reroll.loops.graph import FEWEST_REPEATS
from reroll.loops.ragged.axes import MOVES, RUNNING, SEARCHES, neutral
from reroll.loops.ragged.equations import Equations
from reroll.loops.ragged.frames import Framed, Frames, Spans, frame_of, parts_of
from reroll.verify.padding import Embedded, PaddedStep
from reroll.verify.pictures import select_box_p
from reroll.verify.values import Shape


def filler(dtype: Any) -> Any:
    """What an array is extended with. Any value would do."""
    return 0


@dataclass
class _Windows:
    """Those that one statement cuts."""

    array: Any  # None unless they are all cut from one
    margins: list[list[int]]  # before and after each axis


@dataclass
class _Shift:
    """`result[i] = array[i + by]`. It is written out once the margins of its whole statement are known."""

    array: Any
    by: Sequence[int]
    result: Var
    windows: _Windows
    beside: Any


def emit_padded(jaxpr: ClosedJaxpr, frames: Frames) -> tuple[list[PaddedStep | JaxprEqn], list[Any]]:
    """The steps of the padded program, and its results."""
    emitter = _PaddedEmitter(frames)
    emitter.join_inputs(jaxpr)
    for eqn in jaxpr.eqns:
        emitter.add(eqn)
    results = [emitter.exact(atom).array for atom in jaxpr.jaxpr.outvars]
    return emitter.finish(), results


class _PaddedEmitter:
    def __init__(self, frames: Frames) -> None:
        self.framed = frames.framed
        self.out = Equations()
        self.steps: list[PaddedStep | JaxprEqn] = []
        self.held: dict[Var, Embedded] = {}  # the values that are not held by their own variable
        self.joined: dict[Var, Embedded] = {}
        self.copies: dict[Hashable, Embedded] = {}  # by value and frame
        self.windows: dict[Hashable, _Windows] = {}
        self.role: Hashable = None  # what is being made for which statement

    def add(self, eqn: JaxprEqn) -> None:
        self.out.beside = eqn
        if (framed := self.framed.get(id(eqn))) is None:
            if self.held.keys().isdisjoint(variables(eqn.invars)):
                return self.steps.append(eqn)
            operands = list(map(self.exact, eqn.invars))
            self.out.eqns.append(eqn.replace(invars=[held.array for held in operands]))
            self._step(eqn, operands, [Embedded.exactly(var) for var in eqn.outvars])
            return
        operands = [self._operand(eqn, framed, at) for at in range(len(eqn.invars))]
        self.role = framed.statement
        emit = self._index if eqn.primitive is P.dynamic_slice else self._compute
        emit = self._move if eqn.primitive in MOVES else emit
        results = emit(eqn, operands, framed.spans)
        self.held.update((var, held) for var, held in zip(eqn.outvars, results) if held.array is not var)
        self._step(eqn, operands, results)

    def _step(self, traced: JaxprEqn | None, operands: list[Embedded], results: list[Embedded]) -> None:
        self.steps.append(PaddedStep(traced, operands, self.out.eqns, results))
        self.out.eqns = []

    # --- Operands ---

    def exact(self, atom: Any) -> Embedded:
        if type(atom) is Literal or atom not in self.held:
            return Embedded.exactly(atom)
        self.role = object()
        return self._in_frame(self.held[atom], (0,) * len(atom.aval.shape), atom.aval.shape)

    def _operand(self, eqn: JaxprEqn, framed: Framed, at: int) -> Embedded:
        atom, spans = eqn.invars[at], framed.spans[at]
        if not any(spans):
            return self.exact(atom)
        offsets, shape = frame_of(atom, spans)
        if eqn.primitive in SEARCHES:  # the first position is what they give if all elements are neutral
            offsets = tuple([0 if axis in eqn.params["axes"] else at for axis, at in enumerate(offsets)])
        given = None if type(atom) is Literal else self.held.get(atom) or self.joined.get(atom)
        self.role = framed.statement, at
        return self._in_frame(given or Embedded.exactly(atom), offsets, shape)

    def _in_frame(self, held: Embedded, offsets: Shape, shape: Shape) -> Embedded:
        if held.offsets == offsets and held.array.aval.shape == shape:
            return held
        if (key := (id(held.value), offsets, shape)) not in self.copies:
            by = [old - new for old, new in zip(held.offsets, offsets)]
            self.copies[key] = Embedded(held.value, self._shifted(held.array, by, shape), offsets)
            self._step(None, [held], [self.copies[key]])
        return self.copies[key]

    def join_inputs(self, jaxpr: ClosedJaxpr) -> None:
        """Put separate arrays of many lengths end to end. Each one's frame is then a window of the whole."""
        given = {*jaxpr.jaxpr.invars, *jaxpr.jaxpr.constvars}
        lists: dict[Hashable, tuple[JaxprEqn, int, list[Var]]] = {}
        for eqn in jaxpr.eqns:
            framed = self.framed.get(id(eqn))
            for at, (atom, spans) in enumerate(zip(eqn.invars, framed.spans if framed else ())):
                if type(atom) is Literal or atom not in given:
                    continue
                if framed and len(axes := [axis for axis, span in enumerate(spans) if span]) == 1:
                    given.remove(atom)
                    (axis,), shape = axes, shape_of(atom)
                    key = framed.statement, at, shape[:axis], shape[axis + 1 :]
                    lists.setdefault(key, (eqn, axis, []))[2].append(atom)
        for self.out.beside, axis, pieces in lists.values():
            if len(pieces) >= FEWEST_REPEATS:
                self._join(pieces, axis)

    def _join(self, pieces: list[Var], axis: int) -> None:
        # The last windows need room. XLA would fuse a `pad` into their gather, and test every element.
        parts = [*pieces, max(pieces, key=size_of)]
        shape = list(shape_of(pieces[0]))
        shape[axis] = sum(shape_of(piece)[axis] for piece in parts)
        whole = self.out.add(P.concatenate, parts, self.out.like(pieces[0], shape), dimension=axis)
        held = [Embedded(parts[at], whole, tuple(starts)) for at, starts in parts_of(self.out.eqns[0])[:-1]]
        self.joined.update(zip(pieces, held))
        self._step(None, list(map(Embedded.exactly, pieces)), held)

    # --- Arithmetic ---

    def _compute(self, eqn: JaxprEqn, operands: list[Embedded], spans: list[Spans]) -> list[Embedded]:
        primitive, params, made = eqn.primitive, eqn.params, spans[len(operands) :]
        arrays = []
        for at, (held, own) in enumerate(zip(operands, spans)):
            # An axis is combined if no result has it. Indices in the padding must be in range.
            axes = [
                axis
                for axis, span in enumerate(own)
                if span and (span not in made[0] or primitive is P.gather)
            ]
            if primitive in RUNNING and own[params["axis"]]:
                axes = [params["axis"]]
            fill = self.out.number(neutral(eqn, at), held.array.aval.dtype) if axes else None
            arrays.append(self._masked(held.array, fill, axes, held.offsets, shape_of(held.value)))
        results = []
        for var, own in zip(eqn.outvars, made):
            offsets, shape = frame_of(var, own)
            if primitive is P.iota:
                offsets = tuple([0 if axis == params["dimension"] else at for axis, at in enumerate(offsets)])
            elif primitive is P.rev:
                sides = enumerate(zip(offsets, shape_of(var), shape))
                offsets = tuple(
                    [
                        length - size - at if axis in params["dimensions"] else at
                        for axis, (at, size, length) in sides
                    ]
                )
            results.append(Embedded(var, self.out.like(var, shape) if any(own) else var, offsets))
        shape = shape_of(results[0].array)
        changed = {"shape": shape, "new_sizes": shape, "unique_indices": False, "indices_are_sorted": False}
        if not changed.keys().isdisjoint(params):
            params = {name: changed.get(name, value) for name, value in params.items()}
        self.out.eqns.append(
            eqn.replace(invars=arrays, outvars=[held.array for held in results], params=params)
        )
        return results

    def _masked(
        self, array: Any, other: Any, axes: Sequence[int], starts: Sequence[int], sizes: Shape
    ) -> Any:
        """`array` inside a box, and `other` outside it."""
        if not axes:
            return array
        bounds = self.out.indices(
            [end for axis in axes for end in (starts[axis], starts[axis] + sizes[axis])]
        )
        result = self.out.like(array, array.aval.shape)
        return self.out.add(select_box_p, [array, other, *bounds], result, axes=tuple(axes))

    # --- Data movement ---

    def _move(self, eqn: JaxprEqn, operands: list[Embedded], spans: list[Spans]) -> list[Embedded]:
        (var,), parts = eqn.outvars, parts_of(eqn)
        offsets, shape = frame_of(var, spans[-1])
        if eqn.primitive is P.slice:
            by = [old + start - new for old, start, new in zip(operands[0].offsets, parts[0][1], offsets)]
            return [Embedded(var, self._shifted(operands[0].array, by, shape), offsets)]
        array = operands[0].array
        for at, starts in parts:
            self.role = self.framed[id(eqn)].statement, "part", at
            target = [offset + start for offset, start in zip(offsets, starts)]
            if eqn.primitive is P.concatenate and at == 0:
                array = self._shifted(
                    array, [old - new for old, new in zip(operands[0].offsets, target)], shape
                )
            else:
                around = operands[1].array if eqn.primitive is P.pad else array
                array = self._placed(operands[at], spans[at], target, around, shape)
        return [Embedded(var, array, offsets)]

    def _index(self, eqn: JaxprEqn, operands: list[Embedded], spans: list[Spans]) -> list[Embedded]:
        """A traced start is clamped to the array's own elements, as it was before they were padded."""
        out, (whole, *given), (var,) = self.out, operands, eqn.outvars
        starts = [held.array for held in given]
        for axis, (span, kept, size) in enumerate(zip(spans[0], spans[-1], shape_of(var))):
            if span and not kept:
                start = starts[axis]
                low, high, offset = (
                    out.number(at, start.aval.dtype) for at in (0, span.size - size, span.offset)
                )
                inside = out.add(P.clamp, [low, start, high], out.like(low, ()))
                starts[axis] = out.add(P.add, [inside, offset], out.like(low, ()))
        offsets, shape = frame_of(var, spans[-1])
        block = out.like(var, shape) if any(spans[-1]) else var
        return [
            Embedded(var, out.add(P.dynamic_slice, [whole.array, *starts], block, slice_sizes=shape), offsets)
        ]

    def _placed(self, piece: Embedded, spans: Spans, target: list[int], around: Any, shape: Shape) -> Any:
        """`around`, a scalar or an array of this `shape`, with `piece` at `target`."""
        window = tuple(map(min, piece.array.aval.shape, shape))
        sides = zip(target, piece.offsets, shape, window)
        corner = [min(max(at - offset, 0), length - size) for at, offset, length, size in sides]
        inside = [at - start for at, start in zip(target, corner)]
        update = self._shifted(piece.array, [old - new for old, new in zip(piece.offsets, inside)], window)
        is_scalar = not around.aval.shape
        if axes := [axis for axis, span in enumerate(spans) if span]:
            old = around if is_scalar or window == shape else self.out.slice(around, corner, window)
            update = self._masked(update, old, axes, inside, shape_of(piece.value))
        if window == shape:
            return update
        return (
            self.out.pad(update, around, corner, shape)
            if is_scalar
            else self.out.write(around, update, corner)
        )

    def _shifted(self, array: Any, by: Sequence[int], shape: Shape) -> Any:
        if array.aval.shape == shape and not any(by):
            return array
        key = self.role, array.aval.shape, shape
        windows = self.windows.get(key) or self.windows.setdefault(
            key, _Windows(array, [[0, 0] for _ in shape])
        )
        if windows.array is not array:
            windows.array = None
        for margin, start, size, length in zip(windows.margins, by, shape, array.aval.shape):
            if -start > margin[0] or start + size - length > margin[1]:
                margin[:] = max(margin[0], -start), max(margin[1], start + size - length)
        self.out.eqns.append(
            shift := _Shift(array, by, self.out.like(array, shape), windows, self.out.beside)
        )
        return shift.result

    def finish(self) -> list[PaddedStep | JaxprEqn]:
        steps, self.steps = self.steps, []
        for step in steps:
            if isinstance(step, PaddedStep) and _Shift in map(type, step.eqns):
                if len(step.operands) == len(step.eqns) == 1:
                    self._extend_once(step)
                for eqn in step.eqns:
                    self._write_shift(eqn) if type(eqn) is _Shift else self.out.eqns.append(eqn)
                step.eqns[:], self.out.eqns = self.out.eqns, []
            self.steps.append(step)
        return self.steps

    def _extend_once(self, step: PaddedStep) -> None:
        """Let a window be cut from a copy with margins, which the statement's other windows share."""
        (held,), (shift,) = step.operands, step.eqns
        loose = list(map(any, shift.windows.margins))
        # Along an axis that needs no margins, a copy would keep more than the windows do.
        sides = zip(loose, (array := shift.array).aval.shape, shape_of(shift.result))
        if (
            array is not shift.windows.array
            or not any(loose)
            or not all(own or old == new for own, old, new in sides)
        ):
            return
        lows = [low for low, _ in shift.windows.margins]
        if (key := (id(held.value), id(shift.windows))) not in self.copies:
            self.out.beside = shift.beside
            copy = self._extended(array, shift.windows.margins)
            self.copies[key] = Embedded(held.value, copy, tuple(map(operator.add, held.offsets, lows)))
            self._step(None, [held], [self.copies[key]])
        step.operands[0] = self.copies[key]
        self.out.beside = shift.beside
        by = list(map(operator.add, shift.by, lows))
        self.out.slice(self.copies[key].array, by, shape_of(shift.result), shift.result)
        step.eqns.clear()

    def _extended(self, array: Any, margins: list[list[int]], result: Var | None = None) -> Var:
        shape = tuple([size + low + high for size, (low, high) in zip(array.aval.shape, margins)])
        fill = self.out.number(filler(array.aval.dtype), array.aval.dtype)
        result = result if result and shape_of(result) == shape else None
        return self.out.pad(array, fill, [low for low, _ in margins], shape, result)

    def _write_shift(self, shift: _Shift) -> None:
        """One slice, if every window of the statement is in range. If not, the array is extended first."""
        out, array, by, shape = self.out, shift.array, shift.by, shape_of(shift.result)
        out.beside, margins = shift.beside, shift.windows.margins
        loose = list(map(any, margins))
        if any(loose):
            sizes = tuple(
                [old if is_loose else new for is_loose, old, new in zip(loose, array.aval.shape, shape)]
            )
            if sizes != array.aval.shape:
                array = out.slice(array, [0 if is_loose else at for is_loose, at in zip(loose, by)], sizes)
            array = self._extended(array, margins, shift.result)
            by = [at + low if is_loose else 0 for is_loose, at, (low, _) in zip(loose, by, margins)]
        if array is not shift.result:
            out.slice(array, by, shape, shift.result)
