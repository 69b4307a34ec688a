"""One object for each distinct array, however its elements were moved to where they are.

An array is flat here, and stands for the polynomial `sum(element[i] * X**i)` over a prime field. An element
of a constant is its bits, and element `j` of anything computed is `seed * Y**j` with a random seed. Two
arrays that differ get the same fingerprint with a chance of about their size in 2**130. The sum over a
strided block has a closed form, so the work depends on how many blocks an array has and not on how large
they are.
"""

import bisect
import functools
import itertools
import math
import operator
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from reroll.verify import lattices
from reroll.verify.lattices import Lattice, LatticeDigits, StridedAxes

Shape = tuple[int, ...]
_PRIME = 2**130 - 5
_X, _Y = (random.Random(name).randrange(_PRIME) for name in "XY")
_DEEPEST = 12
_SHORT_BRANCH = 8


class Symbol:
    """`form` is None if it was computed, the bits of a constant's elements, or how it was put together."""

    __slots__ = ("depth", "form", "known", "seed", "size", "sums", "whole")

    def __init__(self, size: int, form: Any = None, depth: int = 0, known: bool = False) -> None:
        self.size, self.form, self.depth, self.known = size, form, depth, known
        self.seed = self.whole = 0  # set along with `sums`, when it is first moved
        self.sums: Any = None  # the fingerprints of the lattices that were read from it


@dataclass(slots=True)
class _View:
    source: Symbol
    offset: int
    axes: StridedAxes


@dataclass(slots=True)
class _Join:
    """Each of `rows` rows is a row of every part, side by side."""

    parts: Sequence[Symbol]
    rows: int
    bounds: list[int]


@dataclass(slots=True, eq=False)
class _Overwrite:
    before: Symbol
    update: Symbol
    starts: Shape
    sizes: Shape
    log: "_Log"
    position: int
    after: Any = None

    def touches(self, box: list[tuple[int, int]]) -> bool:
        return all(low - n < at < high for at, n, (low, high) in zip(self.starts, self.sizes, box))

    def is_logged(self) -> bool:
        return self.position < len(self.log.writes) and self.log.writes[self.position] is self


@dataclass(eq=False)
class _Log:
    """A chain of writes to one array, indexed so that a read need not walk past those that it misses."""

    shape: Shape
    units: Shape
    writes: list[_Overwrite] = field(default_factory=list)
    cells: dict[Shape, dict[Shape, dict[Shape, list[int]]]] = field(default_factory=dict)

    def positions(self, write: _Overwrite) -> list[int]:
        cell = tuple(map(operator.floordiv, write.starts, write.sizes))
        return self.cells.setdefault(write.sizes, {}).setdefault(cell, {}).setdefault(write.starts, [])

    def last_change(self, write: _Overwrite, part: Lattice) -> Symbol:
        """The array after the last write up to `write` that may touch `part`, or else before them all."""
        box = [lattices.extent(part, length, unit) for length, unit in zip(self.shape, self.units)]
        if write.touches(box):
            return write.after
        if not write.is_logged():
            return write.before
        near = {
            sizes: [
                range(max(low - n + 1, 0) // n, (high - 1) // n + 1) for n, (low, high) in zip(sizes, box)
            ]
            for sizes in self.cells
        }
        # Walking back is quicker than the index until it has taken as many steps as there are cells.
        unseen = max(write.position - sum(math.prod(map(len, ranges)) for ranges in near.values()), 0)
        for position in range(write.position - 1, unseen - 1, -1):
            if self.writes[position].touches(box):
                return self.writes[position].after
        if not unseen:
            return self.writes[0].before
        last = -1
        for sizes, ranges in near.items():
            for cell in itertools.product(*ranges):
                for positions in self.cells[sizes].get(cell, {}).values():
                    count = bisect.bisect_left(positions, unseen)
                    if count and self.writes[positions[0]].touches(box):
                        last = max(last, positions[count - 1])
        return self.writes[last].after if last >= 0 else self.writes[0].before


@functools.lru_cache(1 << 14)
def _power(base: int, exponent: int) -> int:
    if exponent < 64 or not exponent & 63:
        return pow(base, exponent, _PRIME)
    return _power(base, exponent & ~63) * _power(base, exponent & 63) % _PRIME  # neighbours share both


@functools.lru_cache(1 << 12)
def _series(digits: LatticeDigits) -> int:
    total = 1
    for step, count, stride in digits:
        ratio = _power(_Y, step) * _power(_X, stride) % _PRIME
        total = total * (pow(ratio, count, _PRIME) - 1) * pow(ratio - 1, -1, _PRIME) % _PRIME
    return total


def _sum_of_bits(bits: list[int], source: int, digits: LatticeDigits) -> int:
    if not digits or not digits[0][0]:
        return bits[source] * _series(digits)
    (step, count, stride), rest = digits[0], digits[1:]
    total, ratio = 0, _power(_X, stride)
    for at in range(source + step * (count - 1), source - 1, -step):
        total = (total * ratio + (_sum_of_bits(bits, at, rest) if rest else bits[at])) % _PRIME
    return total


@functools.lru_cache(1 << 10)
def _block_digits(shape: Shape, sizes: Shape) -> tuple[LatticeDigits, LatticeDigits]:
    """To a block's place in an array: from that same place, and from the block on its own."""
    units = lattices.strides_of(shape)
    steps = units, lattices.strides_of(sizes)
    old, new = (lattices.lattice(0, 0, zip(own, sizes, units))[2] for own in steps)
    return old, new


def _all_of(size: int) -> LatticeDigits:
    return ((1, size, 1),) if size > 1 else ()


class SymbolTable:
    def __init__(self) -> None:
        self._random = random.Random(0)
        self._distinct: dict[tuple[int, int], Symbol] = {}
        self._made: dict[Any, Any] = {}
        self._newest: Symbol | None = None
        self.empty = Symbol(0)

    def constant(self, bits: list[int]) -> Symbol:
        if not bits:
            return self.empty
        value = Symbol(len(bits), bits, known=True)
        return self._intern(value, _sum_of_bits(bits, 0, _all_of(len(bits))))

    def filled(self, bits: int, size: int) -> Symbol:
        if (value := self._made.get((bits, size))) is None:
            scalar = self._intern(Symbol(1, [bits], known=True), bits)
            value = self._made[bits, size] = self.spread(scalar, size)
        return value

    def spread(self, scalar: Symbol, size: int) -> Symbol:
        return scalar if size == 1 else self.view(scalar, 0, ((size, 0),))

    def bits(self, value: Symbol) -> list[int]:
        """The elements of a value that is `known`."""
        if type(value.form) is not list:
            value.form = [self._sum(value, (at, 0, ())) for at in range(value.size)]
        return value.form

    def view(self, source: Symbol, offset: int, axes: StridedAxes) -> Symbol:
        size = math.prod([length for length, _ in axes])
        if not size:
            return self.empty
        part = lattices.of_axes(offset, axes)
        if size == source.size and part == (0, 0, _all_of(size)):
            return source
        while type(form := source.form) is _View:
            if len(parts := lattices.through(part, form.offset, form.axes)) > 1:
                break
            source, part = form.source, parts[0]
        return self._copied(source, part, size)

    def _copied(self, source: Symbol, part: Lattice, size: int) -> Symbol:
        fingerprint = self._sum(source, part)
        if (same := self._distinct.get((fingerprint, size))) and same.known >= source.known:
            return same
        form = _View(source, *lattices.to_axes(part))
        return self._intern(Symbol(size, form, source.depth + 1, source.known), fingerprint)

    def run(self, source: Symbol, start: int, size: int) -> Symbol:
        """`size` consecutive elements. Most are a value that was put there whole, and is quick to find."""
        while 0 < size < source.size:
            if type(form := source.form) is _Join:
                row, column = divmod(start, form.bounds[-1])
                at = bisect.bisect_right(form.bounds, column)
                low, high = form.bounds[at - 1], form.bounds[at]
                if column + size <= high:
                    source, start = form.parts[at - 1], row * (high - low) + column - low
                    continue
            elif type(form) is _View:
                width, step = form.axes[-1]
                if size == 1 or (step == 1 and start % width + size <= width):
                    source, rest, start = form.source, start, form.offset
                    for length, unit in reversed(form.axes):
                        rest, start = rest // length, start + rest % length * unit
                    continue
            if (key := (source, start, size)) not in self._made:
                self._made[key] = self._copied(source, (start, 0, _all_of(size)), size)
            return self._made[key]
        return source if size else self.empty

    def rows(self, array: Symbol, count: int) -> Sequence[Symbol]:
        if (key := (array, "rows", count)) not in self._made:
            size = array.size // max(count, 1)
            if size == 1 and type(array.form) is list:  # a column of literals, as most loops have
                self._made[key] = [self.filled(bits, 1) for bits in array.form]
            else:
                self._made[key] = [self.run(array, row * size, size) for row in range(count)]
        return self._made[key]

    def block(self, source: Symbol, shape: Shape, starts: Shape, sizes: Shape) -> Symbol:
        units = lattices.strides_of(shape)
        offset = sum(map(operator.mul, starts, units))
        if sizes[1:] == shape[1:] or math.prod(sizes[:-1]) == 1:
            return self.run(source, offset, math.prod(sizes))
        if (key := (source, shape, starts, sizes)) not in self._made:
            self._made[key] = self.view(source, offset, list(zip(sizes, units)))
        return self._made[key]

    def join(self, parts: Sequence[Symbol], rows: int = 1) -> Symbol:
        parts = [part for part in parts if part.size]
        if len(parts) < 2:
            return parts[0] if parts else self.empty
        bounds = [0, *itertools.accumulate([part.size // rows for part in parts])]
        fingerprint = 0
        for part in reversed(parts):
            own, width = self._fingerprint(part), part.size // rows
            if rows > 1:
                own = self._sum(part, lattices.lattice(0, 0, [(width, rows, bounds[-1]), (1, width, 1)]))
            fingerprint = (fingerprint * _power(_X, width) + own) % _PRIME
        depth, known = 1 + max([part.depth for part in parts]), all(part.known for part in parts)
        return self._intern(Symbol(rows * bounds[-1], _Join(parts, rows, bounds), depth, known), fingerprint)

    def write(self, before: Symbol, shape: Shape, starts: Shape, sizes: Shape, update: Symbol) -> Symbol:
        if update.size in (0, before.size):
            return update if update.size else before
        if (key := (before, shape, starts, sizes, update)) in self._made:
            return self._made[key]
        units = lattices.strides_of(shape)
        offset = sum(map(operator.mul, starts, units))
        old, new = _block_digits(shape, sizes)
        placed = self._sum(update, (0, 0, new))
        change = (placed - self._sum(before, (offset, 0, old))) * _power(_X, offset)
        fingerprint = (self._fingerprint(before) + change) % _PRIME
        after = Symbol(before.size, None, max(before.depth, update.depth + 1))
        self._made[key] = self._intern(after, fingerprint)
        if self._made[key] is after:
            after.sums[offset, old] = placed
            log = self._log_ending_with(before, shape) or _Log(shape, units)
            after.depth += not log.writes
            after.form = _Overwrite(before, update, starts, sizes, log, len(log.writes), after)
            log.positions(after.form).append(len(log.writes))
            log.writes.append(after.form)
        return self._made[key]

    @staticmethod
    def _log_ending_with(value: Symbol, shape: Shape) -> _Log | None:
        last = value.form
        if type(last) is not _Overwrite or last.log.shape != shape or not last.is_logged():
            return None
        if len(last.log.writes) > last.position + _SHORT_BRANCH:
            return None
        while last.log.writes[-1] is not last:
            last.log.positions(last.log.writes.pop()).pop()
        return last.log

    def seal(self, value: Symbol) -> None:
        """Forget how a new value was put together if that took many moves, as in a shift register.

        Putting it together in the same way still gives the same object.
        """
        if value is self._newest and value.depth > _DEEPEST:
            value.form, value.sums, value.depth, value.known = None, None, 0, False

    def _intern(self, value: Symbol, fingerprint: int) -> Symbol:
        same = self._distinct.setdefault((fingerprint, value.size), value)
        if same is value:
            self._newest, value.whole, value.sums = (
                value,
                fingerprint,
                {(0, _all_of(value.size)): fingerprint},
            )
        if value.size == 1 and fingerprint < 1 << 64:
            same.form, same.depth, same.known = [fingerprint], 0, True
        elif value.known and not same.known:
            same.form, same.known = value.form, True
        return same

    def _fingerprint(self, value: Symbol) -> int:
        if value.sums is None:
            value.seed = self._random.getrandbits(130)
            value.whole, value.sums = value.seed * _series(_all_of(value.size)) % _PRIME, {}
            self._distinct[value.whole, value.size] = value
        return value.whole

    def _sum(self, root: Symbol, whole: Lattice) -> int:
        """The fingerprint of what `whole` copies out of `root`."""
        self._fingerprint(root)
        if root.form is None:
            return root.seed * _power(_Y, whole[0]) * _series(whole[2]) * _power(_X, whole[1]) % _PRIME
        if type(root.form) is _Overwrite and (whole[0], whole[2]) not in root.sums:
            root = root.form.log.last_change(root.form, whole)
        total, pending = 0, [(root, whole, 1)]
        while pending:
            value, part, sign = pending.pop()
            (source, target, digits), form = part, value.form
            if (own := value.sums.get((source, digits))) is not None:
                pass
            elif form is None:
                own = value.seed * _power(_Y, source) * _series(digits)
            elif type(form) is list:
                own = _sum_of_bits(form, source, digits)
            else:
                pending += [(under, piece, sign * flip) for under, piece, flip in _under(value, part)]
                continue
            total += sign * own * _power(_X, target)
        if type(root.form) is _Overwrite and not whole[1]:
            root.sums[whole[0], whole[2]] = total % _PRIME
        return total % _PRIME


def _under(value: Symbol, whole: Lattice) -> Iterator[tuple[Symbol, Lattice, int]]:
    """The parts of other values, added or taken away, that make up a part of `value`."""
    form = value.form
    if type(form) is _View:
        yield from [(form.source, part, 1) for part in lattices.through(whole, form.offset, form.axes)]
    elif type(form) is _Join:
        width = form.bounds[-1]
        for past, piece in lattices.by_column(whole, width, form.bounds):
            under, start = form.parts[past - 1], form.bounds[past - 1]
            if form.rows == 1:
                yield under, (piece[0] - start, piece[1], piece[2]), 1
            else:
                axes = (form.rows, under.size // form.rows), (width, 1)
                yield from [(under, part, 1) for part in lattices.through(piece, -start, axes)]
    elif (last := form.log.last_change(form, whole)) is not value:
        yield last, whole, 1
    else:
        yield from _under_write(form, whole)


def _under_write(write: _Overwrite, whole: Lattice) -> Iterator[tuple[Symbol, Lattice, int]]:
    log, inside, outside = write.log, [whole], list[Lattice]()
    for length, unit, start, size in zip(log.shape, log.units, write.starts, write.sizes):
        if size < length:
            bounds = start * unit, (start + size) * unit
            parts = [found for part in inside for found in lattices.by_column(part, length * unit, bounds)]
            inside = [part for past, part in parts if past == 1]
            outside += [part for past, part in parts if past != 1]
    units = lattices.strides_of(write.sizes)
    offset, axes = -sum(map(operator.mul, write.starts, units)), list(zip(log.shape, units))
    for piece in inside:
        yield from [(write.update, part, 1) for part in lattices.through(piece, offset, axes)]
    before = write.before
    if outside and type(before.form) is _Overwrite:
        before = before.form.log.last_change(before.form, whole)
    if outside and (whole[0], whole[2]) in before.sums:  # the same was read before this write
        yield from [(before, whole, 1), *[(before, part, -1) for part in inside]]
    else:
        yield from [(before, part, 1) for part in outside]
