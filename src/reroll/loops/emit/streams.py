"""Getting a value of its own to each iteration of a loop, without copying arrays to line them up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from reroll.loops.dataflow import NOBODY
from reroll.loops.emit.store import Rows, Store, gather_rows, row_at

# Given the iteration's number and its rows of the scanned arrays, its value.
Stream = Callable[[Any, list[Any]], Any]


@dataclass
class Streams:
    store: Store
    trips: int
    batched: bool
    scanned: list[Any] = field(default_factory=list)
    _tables: dict[bytes, Stream] = field(default_factory=dict)

    def scan(self, array: Any) -> Stream:
        self.scanned.append(array)
        position = len(self.scanned) - 1
        return lambda _, rows: rows[position]

    def numbers(self, numbers: np.ndarray, needed: np.ndarray) -> Stream:
        """The integers `numbers`, one for each iteration that is `needed`; by a formula where one fits."""
        at = np.flatnonzero(needed)
        step = int(numbers[1] - numbers[0]) // int(at[1] - at[0]) if len(at) > 1 else 0
        offset = int(numbers[0]) - step * int(at[0])
        if (numbers == offset + step * at).all() and max(
            abs(offset), abs(offset + step * self.trips)
        ) < 2**31:
            return lambda count, _: _affine(count, step, offset)
        table = np.zeros(self.trips, np.int32)
        table[at] = numbers
        if (key := table.tobytes()) not in self._tables:
            self._tables[key] = self.scan(table)
        return self._tables[key]

    def values(self, values: np.ndarray) -> Stream:
        """`values[t]` on iteration t."""
        needed = values != NOBODY
        filled = np.where(needed, values, values[needed][0])
        graph = self.store.graph
        if graph.types[filled[0]].nbytes <= 64 and (table := graph.table(filled.tolist())) is not None:
            if table.ndim == 1 and table.dtype == np.int32 and not self.batched:
                return self.numbers(table[needed].astype(np.int64), needed)
            return self.scan(table)
        if self.batched:
            return self.scan(self.store.stacked(filled))
        pieces = self.store.pieces(values[needed])
        if len(pieces) != 2:
            return self._rows(self.store.locate(values[needed]), needed)
        # Typically a loop's start and the results of another loop. Choosing is cheaper than joining them.
        masks = [np.zeros(self.trips, bool), np.zeros(self.trips, bool)]
        masks[0][needed], masks[1][needed] = pieces[0][0], pieces[1][0]
        options = [self._rows(rows, mask) for (_, rows), mask in zip(pieces, masks)]
        choice = self.numbers(masks[1][needed].astype(np.int64), needed)
        return lambda *at: select(choice(*at), *[option(*at) for option in options])

    def bundles(self, values: np.ndarray) -> Stream:
        """The stacked `values[t]` on iteration t."""
        width, needed = values.shape[1], values != NOBODY
        rows = self.store.locate(np.where(needed, values, values[needed][0]).ravel())
        index = rows.index.reshape(self.trips, width)
        if self.batched or isinstance(rows.array, np.ndarray) or self._is_whole(rows):
            taken = rows.array[rows.index] if isinstance(rows.array, np.ndarray) else rows.take()
            return self.scan(taken.reshape(self.trips, width, *taken.shape[1:]))
        low = index.min(axis=1)
        if (index - low[:, None] == index[0] - low[0]).all() and (
            span := int(np.ptp(index[0])) + 1
        ) <= 2 * width:
            start = self.numbers(low, np.ones(self.trips, bool))

            def block(*at: Any) -> Any:
                near = lax.dynamic_slice_in_dim(rows.array, start(*at), span, allow_negative_indices=False)
                return Rows(near, index[0] - low[0]).take()

            return block
        table = self.scan(index.astype(np.int32))
        return lambda *at: gather_rows(rows.array, table(*at))

    def _rows(self, rows: Rows, needed: np.ndarray) -> Stream:
        if needed.all() and self._is_whole(rows):
            return self.scan(rows.array)
        index = self.numbers(rows.index, needed)
        return lambda *at: row_at(rows.array, index(*at))

    @staticmethod
    def _is_whole(rows: Rows) -> bool:
        return np.array_equal(rows.index, np.arange(rows.array.shape[0]))


def select(choice: Any, *options: Any) -> Any:
    if isinstance(choice, np.ndarray):
        return options[int(choice)]
    # For an iteration that needs no value a formula may give any number, which `select_n` leaves undefined.
    return lax.select_n(lax.clamp(np.int32(0), choice, np.int32(len(options) - 1)), *options)


def _affine(count: Any, step: int, offset: int) -> Any:
    if step == 0:
        return jnp.int32(offset)
    scaled = count if step == 1 else lax.mul(count, np.int32(step))
    return lax.add(scaled, np.int32(offset)) if offset else scaled
