"""Writes in place to a dict, an object or a list from before the loop.

What the loop writes to is state, as a variable is. While an iteration is interpreted, the program's own
container holds the interpreter's values, so that every alias sees them. It is put back as it was afterwards.
"""

import collections
import contextlib
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from reroll.capture.hooks import CHANGED
from reroll.capture.reach import instance_dict
from reroll.capture.recorder import PathRecorder
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.session import UNBOUND
from reroll.capture.values import is_key, now
from reroll.provenance import is_library_file

LONGEST_CARRIED = 32  # items of a list or a deque that is state as a whole
_CONTAINERS = dict, list, collections.deque
_DICT_VIEWS: tuple[Any, ...] = {}.keys(), {}.values(), {}.items()
_DICT_ITERATORS = tuple(type(way(view)) for way in (iter, reversed) for view in _DICT_VIEWS)


class Changed:
    """A dict, of which only the keys that the loop writes are state. Or a list or a deque."""

    def __init__(self, container: Any) -> None:
        self.container = container
        is_dict = type(container) is dict
        self.before: Any = {} if is_dict else list(container)  # by key, in the order of the first writes

    def add_keys(self, keys: Iterable[Any]) -> bool:
        """Call this before they are written. Returns whether any is new."""
        new = {key: self.container.get(key, UNBOUND) for key in keys if key not in self.before}
        if any(value is UNBOUND for value in new.values()) and self._is_iterated:
            raise Refusal(Obstacle.WRITE)  # a key that comes and goes may move the others
        self.before |= new
        return bool(new)

    @functools.cached_property
    def _is_iterated(self) -> bool:
        """This searches the whole heap."""
        return any(type(holder) in _DICT_ITERATORS for holder in gc.get_referrers(self.container))

    def contents(self) -> tuple[Any, ...]:
        if type(self.container) is dict:
            return tuple(self.container.get(key, UNBOUND) for key in self.before)
        if len(self.container) > LONGEST_CARRIED:
            raise Refusal(Obstacle.LIST)
        return tuple(self.container)

    def fill(self, contents: Iterable[Any]) -> None:
        """The inverse of `contents`. A dict keeps its layout, for an outer loop may be going over it."""
        if type(self.container) is not dict:
            self.container.clear()
            self.container.extend(contents)
            return
        for key, value in zip(self.before, contents, strict=True):
            if value is UNBOUND:
                self.container.pop(key, None)
            else:
                self.container[key] = value

    def restore(self) -> None:
        self.fill(self.before.values() if type(self.container) is dict else self.before)


class NewWrite(Refusal):
    """The loop writes to something that was taken to be constant. The next try knows better."""

    def __init__(self) -> None:
        super().__init__(Obstacle.WRITE)


@dataclass
class Writes:
    """What the tries so far have found the loop to write to, each by its id."""

    changed: dict[int, Changed] = field(default_factory=dict)
    filled: dict[int, list[Any]] = field(default_factory=dict)  # lists that are set at an index that varies


class Changes:
    def __init__(self, rec: PathRecorder, writes: Writes) -> None:
        self._rec, self.writes = rec, writes
        self._new_write: Any = None  # the site and the scope of one whose key was not yet state
        self.by_name = {f"{CHANGED}{at}": each for at, each in enumerate(writes.changed.values())}
        for each in self.by_name.values():
            rec.changed.add(id(rec.identify(each.container, each.container)))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            for each in self.by_name.values():
                each.restore()

    def read_into(self, variables: dict[str, Any]) -> None:
        if self._new_write:  # only now, so that one try finds all the keys of an iteration
            self._rec.site, self._rec.scope = self._new_write
            raise NewWrite
        variables.update({name: each.contents() for name, each in self.by_name.items()})

    def fill_from(self, variables: dict[str, Any]) -> None:
        for name, each in self.by_name.items():
            each.fill(variables[name])
            self._rec.made(each.container)

    def allow(self, target: Any, keys: Iterable[Any] = ()) -> None:
        """Return only if the iteration may change `target`: a list, a deque, or these keys or attributes."""
        rec, known = self._rec, self.writes.changed.get(id(_contents_of(target)))
        if known is None and id(target) in rec.path.made and id(target) not in rec.lists:
            return
        if rec.in_transformation or (known and id(known.container) not in rec.path.made):
            raise Refusal(Obstacle.WRITE)
        if known:
            if type(known.container) is dict and known.add_keys(keys):
                self._new_write = rec.site, rec.scope
            return
        container = _contents_of(self._original(target))
        if type(container) not in _CONTAINERS or (
            type(container) is dict and not all(map(is_key, container))
        ):
            raise Refusal(Obstacle.WRITE)
        if type(container) is dict and "__builtins__" in container:
            raise Refusal(Obstacle.WRITE)  # functions read a module's variables without naming its dict
        if id(container) in self.writes.changed or id(container) in self.writes.filled or _is_watched():
            raise Refusal(Obstacle.WRITE)
        self.writes.changed[id(container)] = Changed(container)
        raise NewWrite

    def as_filled(self, items: list[Any]) -> Refusal:
        """What ends this try, so that the next takes `items` as a list that the loop fills."""
        if self._rec.in_transformation:
            return Refusal(Obstacle.WRITE)
        items = self._original(items)
        self.writes.filled[id(items)] = items
        return NewWrite()

    def _original(self, value: Any) -> Any:
        """The object from before the loop that `value` is, or is a copy of."""
        original = now(self._rec.token(value))
        if type(original) is not type(value) or self._rec.is_made(original):
            raise Refusal(Obstacle.WRITE)
        return original


def _contents_of(target: Any) -> Any:
    return target if type(target) in _CONTAINERS else instance_dict(target)


def _is_watched() -> bool:
    """Whether another thread is in the user's code, and so might see the interpreter's values."""
    others = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    frames = (frame for top in others for frame, _ in traceback.walk_stack(top))
    return not all(is_library_file(frame.f_code.co_filename) for frame in frames)
