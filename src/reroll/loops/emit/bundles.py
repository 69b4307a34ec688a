"""Which values cross the boundary of a loop together, as rows of one array.

The values that an inner loop makes or takes would otherwise be thousands of separate carries.
"""

import collections
from collections.abc import Callable, Hashable, Iterable

from reroll.loops.dataflow import NOBODY
from reroll.loops.plan import Loop, columns

Bundle = list[int]
_SMALLEST = 3


class Bundler:
    def __init__(self, loop: Loop) -> None:
        body = self._body = loop.body
        self._rolled = {node for step in loop.steps if not isinstance(step, int) for node in step.nodes}
        self._taker: dict[int, int] = {}
        every = (column for step in loop.steps for column in columns(body, step))
        for number, column in enumerate(every):
            for value in column:
                self._taker.setdefault(value, number)

    def by_maker(self, value: int) -> Hashable:
        node = self._body.producers[value]
        return (self._body.families[node], value - node) if node != NOBODY and node in self._rolled else None

    def by_taker(self, value: int) -> Hashable:
        return (self._taker[value], self._body.types[value]) if value in self._taker else None

    @staticmethod
    def bundle(values: Iterable[int], key: Callable[[int], Hashable]) -> list[Bundle]:
        """Values with the same key go together. Those with none, or with too few others, go alone."""
        groups: dict[Hashable, Bundle] = collections.defaultdict(list)
        for value in values:
            groups[key(value)].append(value)
        together = [group for name, group in groups.items() if name is not None and len(group) >= _SMALLEST]
        bundled = {value for group in together for value in group}
        return together + [[value] for group in groups.values() for value in group if value not in bundled]
