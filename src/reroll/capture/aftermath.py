"""The variables and lists as Python would have left them, made from the results of the tape."""

import ast
import functools
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from jax import lax

from reroll.capture.assembly import Assembly, Sink
from reroll.capture.carrier import (
    ANONYMOUS,
    ArrayPart,
    ContainerPart,
    Growing,
    InnerList,
    Structure,
    built,
    is_lost,
    tail_registers,
)
from reroll.capture.hooks import CHANGED, LoopSyntax
from reroll.capture.joins import Stacked
from reroll.capture.loops import LoopRunner, Shapes
from reroll.capture.recorder import Register
from reroll.capture.remarks import Obstacle, Refusal

_MOST_ODD = 8  # first entries of a list, whose types differ from the others'


def _sinks(growing: Growing, shape: Structure) -> list[Sink]:
    return [Sink(growing, leaf, aval) for leaf, aval in enumerate(shape.avals)]


def _holds(node: Any, kind: type) -> bool:
    return type(node) is kind or (
        type(node) is ContainerPart and any(_holds(item, kind) for item in node.items)
    )


def _holds_list(node: Any) -> bool:
    if type(node) is ContainerPart:
        return node.kind is list or any(map(_holds_list, node.items))
    return type(node) is InnerList


def _is_only_arrays(node: Any) -> bool:
    is_sequence = type(node) is ContainerPart and node.kind in (list, tuple) and node.items
    return type(node) is ArrayPart or bool(is_sequence and all(map(_is_only_arrays, node.items)))


@dataclass
class _EqualEntries:
    """The last entries of a list, which are all alike."""

    sizes: tuple[int, ...]
    owner: Growing  # the list that their arrays were appended to
    shape: Structure
    depth: int = 0  # how many are read from the end

    @staticmethod
    def of(growing: Growing, lists: list[list[Any]]) -> "_EqualEntries | None":
        """If these are all its lists, and all their entries are alike."""
        entries = list(itertools.chain.from_iterable(lists))
        if len(set(map(len, lists))) > 1 or len({entry[0] for entry in entries}) != 1:
            return None
        shape, size = entries[0][0], len(lists[0])
        if type(shape.root) is not InnerList:
            return _EqualEntries((size,), growing, shape) if _is_only_arrays(shape.root) else None
        inner = shape.root.growing
        is_whole = [id(entry[1]) for entry in entries] == list(map(id, inner.instances))
        block = _EqualEntries.of(inner, inner.instances) if is_whole else None
        return block and _EqualEntries((size, *block.sizes), block.owner, block.shape)


class _Builder:
    """Values from one binding of the tape. Pieces that were one object are one again."""

    def __init__(self, rows: dict[Sink, Any]) -> None:
        self._rows = {sink: iter(each) for sink, each in rows.items() if isinstance(each, list)}
        self._made: dict[int, Any] = {}

    def value(self, shape: Structure, hosts: Any, arrays: Any) -> Any:
        return built(shape, hosts, arrays, self._part)

    def _part(self, node: Any, token: Any, value: Any) -> Any:
        if type(node) is InnerList:
            if id(token) not in self._made:
                # Rows are taken once and in order, though an item may lead back to one of these lists.
                self._made |= {id(entries): [] for entries in node.growing.instances}
                for entries in node.growing.instances:
                    self._made[id(entries)] += self.items(node.growing, entries)
            return self._made[id(token)]
        if token is ANONYMOUS:
            return value
        return self._made.setdefault(id(token), value) if type(token) is object else token

    def items(self, growing: Growing, entries: list[Any]) -> list[Any]:
        rows = functools.cache(lambda shape: [self._rows[sink] for sink in _sinks(growing, shape)])
        return [self.value(shape, hosts, map(next, rows(shape))) for shape, *hosts in entries]


class Aftermath:
    def __init__(self, region: LoopSyntax, loop: LoopRunner, shapes: Shapes, joined: dict[int, int]) -> None:
        """`joined` has, by the id of each list that is only joined, how many of its last items are read."""
        self._region, self._loop = region, loop
        self._lists = [each for each in loop.state.growing.values() if not each.site]
        self._variables = {}
        for variable, (name, shape) in enumerate(zip(loop.names, shapes)):
            is_costly = is_lost(shape.root) or _holds(shape.root, InnerList)
            is_hidden = not name.startswith((".made", CHANGED)) and not isinstance(region.node, ast.stmt)
            if is_hidden or (is_costly and not region.is_observed(name)):
                continue
            if is_lost(shape.root):
                raise Refusal(Obstacle.OUTLIVES, region.place, name)
            self._variables[variable] = shape
        blocks = {
            each: self._block(each, joined[id(each.base)]) for each in self._lists if id(each.base) in joined
        }
        self._blocks = {growing: block for growing, block in blocks.items() if block}
        kept = [register for at, shape in self._variables.items() for register in loop.registers(at, shape)]
        kept += [register for growing in self._blocks for _, tail in self._tail(growing) for register in tail]
        self._assembly = Assembly(loop.rec, kept)

    @staticmethod
    def _entries(growing: Growing) -> list[Any]:
        return growing.instances[0][growing.inherited :]

    def _block(self, growing: Growing, depth: int) -> _EqualEntries | None:
        entries = self._entries(growing)
        if growing.positions is not None:
            return None
        if growing.escapes or len(entries) <= 2 * _MOST_ODD or (depth and growing.at_front):
            return None
        odd = next((at for at in range(_MOST_ODD, 0, -1) if entries[at - 1][0] is not entries[-1][0]), 0)
        block = _EqualEntries.of(growing, [entries[odd:]])
        if not block or any(_holds(entry[0].root, InnerList) for entry in entries[:odd]):
            return None
        others = {sink for entry in entries[:odd] for sink in _sinks(growing, entry[0])}
        # An item that is a list must be made if the program can still reach it, and so change it.
        if block.sizes[1:] and (depth or any(_holds(root, InnerList) for root in self._others(growing))):
            return None
        if _holds_list(block.shape.root):
            tokens = (token for each in block.owner.instances for entry in each for token in entry)
            if depth or list in map(type, tokens) or any(map(_holds_list, self._others(growing))):
                return None
        block.depth = depth
        return block if others.isdisjoint(_sinks(block.owner, block.shape)) else None

    def _others(self, growing: Growing) -> list[Any]:
        """The shapes of all else that the program can read afterwards."""
        shapes = {s for at, s in self._variables.items() if self._region.is_observed(self._loop.names[at])}
        shapes.update(
            entry[0] for each in self._lists if each is not growing for entry in self._entries(each)
        )
        return [shape.root for shape in shapes]

    def _tail(self, growing: Growing) -> Iterator[tuple[Any, list[Register]]]:
        for back in range(self._blocks[growing].depth, 0, -1):
            entry = growing.instances[0][-back]
            yield entry, tail_registers(growing, back, entry[0])

    def _bind(self, dense: Collection[Sink]) -> tuple[dict[Register, Any], dict[Sink, Any], _Builder]:
        registers, rows = self._assembly.bind(dense, self._region.place, self._loop.trips)
        return registers, rows, _Builder(rows)

    def commit(self) -> dict[str, Any]:
        """Bind the tape, update the containers, and return the variables."""
        loop, names = self._loop, self._loop.rec.names
        registers, rows, builder = self._bind(
            {s for b in self._blocks.values() for s in _sinks(b.owner, b.shape)}
        )
        variables = {}
        for at, shape in self._variables.items():
            hosts = (names[loop.slots(at, count + 1)[count]] for count in itertools.count())
            variables[loop.names[at]] = builder.value(
                shape, hosts, map(registers.get, loop.registers(at, shape))
            )
        new = []
        for growing in self._lists:
            entries, block = self._entries(growing), self._blocks.get(growing)
            items = builder.items(growing, entries[: -block.sizes[0]] if block else entries)
            if block:
                last = [
                    builder.value(shape, hosts, map(registers.get, tail))
                    for (shape, *hosts), tail in self._tail(growing)
                ]
                items.append(self._stacked(growing, block, rows, last))
            new.append((growing, items))
        for growing, items in new:  # nothing can fail any more
            if growing.positions is not None:
                for position, item in zip(growing.positions, items):
                    growing.base[position] = item
            elif growing.at_front:
                growing.base[:0] = reversed(items)
            else:
                growing.base += items
        for name, changed in loop.changes.by_name.items():
            changed.fill(variables.pop(name))
        return variables

    def _stacked(
        self, growing: Growing, block: _EqualEntries, rows: dict[Sink, Any], last: list[Any]
    ) -> Stacked:
        shape, step = block.shape, -1 if growing.at_front else 1
        arrays = [rows[sink].reshape(*block.sizes, *sink.aval.shape) for sink in _sinks(block.owner, shape)]
        arrays = [lax.rev(array, [0]) for array in arrays] if growing.at_front else arrays

        def build(*leaves: Any) -> Any:
            return built(shape, itertools.repeat(None), leaves, lambda node, token, value: value)

        def separately() -> list[Any]:
            return self._bind(())[2].items(growing, self._entries(growing))[-block.sizes[0] :][::step]

        is_flat = type(shape.root) is ArrayPart and not block.sizes[1:]
        return Stacked(arrays, block.sizes, shape.avals, build, is_flat, last, separately, self._region.place)
