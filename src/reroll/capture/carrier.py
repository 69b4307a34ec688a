"""Values that outlive an iteration: the variables that a loop assigns, and the entries of growing lists.

Each is taken apart into a `Structure`, which a path relies on, Python values, which the compiled path holds,
and arrays, which the tape holds.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from reroll.capture.hooks import DEEPEST_TAIL
from reroll.capture.recorder import CodeLine, PathRecorder, Register
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.values import (
    NUMBERS,
    Host,
    Internal,
    Lost,
    is_numpy,
    is_simple_class,
    is_streamable,
    now,
    parts_of,
    rebuilt,
)
from reroll.provenance import is_jax_own

ANONYMOUS = None  # the token of a tuple that an iteration makes

# --- The nodes of a shape ---


class VaryingPart(NamedTuple):
    """Takes one Python value."""

    kind: Hashable


class ArrayPart(NamedTuple):
    """Takes a token and an array."""

    aval: Any
    is_leaf: bool = True


@dataclass(frozen=True)
class FixedPart:
    value: Any = field(compare=False)
    identity: int


class ContainerPart(NamedTuple):
    """Takes a token, and then what its items take."""

    kind: type
    keys: Any
    items: tuple[Any, ...]
    key_types: str = ""  # 1 == True


@dataclass(frozen=True)
class InnerList:
    """A list that grew in an inner loop. Takes the list of its entries."""

    growing: "Growing"


@dataclass(eq=False, frozen=True)
class Structure:
    """Equal ones are the same object."""

    root: Any
    avals: tuple[Any, ...]


class Pieces(NamedTuple):
    shape: Structure
    hosts: list[Any]
    arrays: list[Any]


class Unroll(Refusal):
    """This inner loop must be interpreted step by step."""

    def __init__(self, site: Any) -> None:
        super().__init__(Obstacle.LIST)
        self.site = site


class Positions(list[int]):
    """Where in a list each entry was put, in order. The last ones may be taken back."""

    def __init__(self) -> None:
        self._seen: set[int] = set()  # may hold some that were taken back
        self._counted = 0

    def back(self, position: int) -> int:
        """How many entries ago it was last set: 0 if never, and -1 if that may have been long ago."""
        recent = self[: -DEEPEST_TAIL - 1 : -1]
        if position in recent:
            return recent.index(position) + 1
        self._seen.update(self[self._counted :])
        self._counted = len(self)
        return -(position in self._seen)


@dataclass(eq=False)
class Growing:
    """A list that a loop appends to or fills. An entry is `(shape, *hosts)`, and its arrays go to sinks."""

    name: str  # of the entries, in the compiled code
    site: Any = None  # the inner loop, if each outer iteration makes such a list
    instances: list[list[Any]] = field(default_factory=list)
    base: list[Any] = field(default_factory=list)  # the program's list, which is not touched
    inherited: int = 0  # the first entries stand for the last items of `base`
    at_front: bool | None = None
    escapes: bool = False
    positions: Positions | None = None  # if its items are set by index, and its length stays


def is_lost(node: Any) -> bool:
    return node is Lost or (type(node) is ContainerPart and any(map(is_lost, node.items)))


def built(shape: Structure, hosts: Iterable[Any], arrays: Iterable[Any], make: Callable[..., Any]) -> Any:
    """The value of this shape. `make(node, token, value)` has the last word on each part with an identity."""
    host, array = iter(hosts).__next__, iter(arrays).__next__

    def build(node: Any) -> Any:
        if type(node) is ContainerPart:
            return make(node, host(), rebuilt(node.kind, node.keys, list(map(build, node.items))))
        if type(node) in (ArrayPart, InnerList):
            return make(node, host(), array() if type(node) is ArrayPart else None)
        return host() if type(node) is VaryingPart else Lost() if node is Lost else node.value

    return build(shape.root)


@dataclass(eq=False)
class _Sealed(Internal):
    """A grown list, after the iteration that made it."""

    node: InnerList
    entries: Host


class Carrier:
    def __init__(self, recorder: PathRecorder) -> None:
        self._rec = recorder
        self._shapes: dict[Any, Structure] = {}
        self._copied: dict[int, Any] = {}  # the containers that were split, by id
        self.growing: dict[Hashable, Growing] = {}

    def split(self, value: Any) -> Pieces:
        hosts, arrays = list[Any](), list[Any]()
        root = self._split(value, hosts, arrays)
        if root not in self._shapes:
            self._shapes[root] = Structure(root, tuple(map(jax.typeof, arrays)))
        return Pieces(self._shapes[root], hosts, arrays)

    def _split(self, value: Any, hosts: list[Any], arrays: list[Any]) -> Any:
        rec, held = self._rec, now(value)
        rec.spend()
        if rec.sandbox.may_be_dead(held):
            raise Refusal(Obstacle.OBJECT)
        if is_streamable(held):
            hosts.append(value if type(value) is Host else rec.token(value))
            arrays.append(rec.lifted(value))
            return ArrayPart(jax.typeof(held))
        if type(value) is _Sealed:
            hosts.append(value.entries)
            return value.node
        if growing := rec.lists.get(id(value)):
            growing.escapes = True
            hosts += [rec.copy(growing.name)] if growing.site else []
            return InnerList(growing) if growing.site else FixedPart(value, id(value))
        if rec.is_changed(value) or (type(value) is tuple and not value):  # there is only one empty tuple
            return FixedPart(value, id(value))
        if type(value) is not Host and (parts := self._parts(value)):
            keys, items = parts
            rec.freeze(value)
            self._copied[id(value)] = value
            hosts.append(ANONYMOUS if self._is_new_tuple(value) else rec.token(value))
            nodes = tuple(self._split(item, hosts, arrays) for item in items)
            return ContainerPart(type(value), keys, nodes, repr(keys))
        is_data = type(value) in NUMBERS or type(value) in (str, range) or is_numpy(value)
        if type(held) is np.ndarray and rec.is_made(held.base):  # the iterations would share that array
            return Lost
        if type(value) is Host or (is_data and not rec.is_made(value)):
            hosts.append(value)
            kind: Any = (type(held), held.shape, held.dtype) if type(held) is np.ndarray else type(held)
            return VaryingPart(kind)
        is_own = rec.is_made(value) or issubclass(type(value), Internal | slice)
        return Lost if is_own else FixedPart(value, id(value))

    def _is_new_tuple(self, value: Any) -> bool:
        """Whether an iteration has just put it together. One of mere constants can stand for itself."""
        rec = self._rec

        def is_new(item: Any) -> bool:
            is_own = issubclass(type(item), Internal | slice) or (
                rec.is_made(item) and not rec.is_changed(item)
            )
            return is_own or self._is_new_tuple(item)

        return isinstance(value, tuple) and not rec.is_made(value) and any(map(is_new, value))

    def _parts(self, value: Any) -> tuple[Any, list[Any]] | None:
        if self._rec.is_made(value) and is_simple_class(type(value)) and not is_jax_own(type(value)):
            return tuple(vars(value)), list(vars(value).values())
        return parts_of(value)

    def joined(
        self, shape: Structure, hosts: Iterable[Host], arrays: Iterable[Any], are_read: bool = True
    ) -> Any:
        """The inverse of `split`. Its containers are copies, so they may not be changed.

        Unless `are_read` from registers, the arrays are those that were split, and keep their own tokens.
        """

        def make(node: Any, token: Host, value: Any) -> Any:
            if type(node) is ArrayPart and not are_read:
                return value
            return _Sealed(node, token) if type(node) is InnerList else self._rec.identify(value, token)

        return built(shape, hosts, arrays, make)

    # --- Lists ---

    def adopt(self, items: list[Any], key: Hashable, site: Any = None, is_filled: bool = False) -> None:
        """From now on `items` stays as it is, and stands for a growing list."""
        rec = self._rec
        if id(items) in rec.lists or id(items) in rec.changed:
            return
        if id(items) in self._copied:  # as an item of another list, where it would not be seen to grow
            raise Refusal(Obstacle.LIST)
        if key not in self.growing:
            self.growing[key] = Growing(rec.new_name("s"), site)
            rec.logs.append(self.growing[key].instances)
        growing = self.growing[key]
        rec.do(f"{growing.name} = []; {rec.code(growing.instances)}.append({growing.name})")
        given, rec.lists[id(items)] = list(items), growing
        if site is None:
            growing.base, given = items, [] if is_filled else given[-DEEPEST_TAIL:]
            growing.inherited = len(given)
        if is_filled:
            growing.positions = Positions()
            rec.logs.append(growing.positions)
        for item in given:
            self._push(growing, item)

    def growing_of(self, items: Any) -> Growing | None:
        growing = self._rec.lists.get(id(items))
        if growing and self._rec.in_transformation:  # JAX may keep the trace of a function, and not call it
            raise self.refusal(growing)
        return growing

    @staticmethod
    def refusal(growing: Growing) -> Refusal:
        return Unroll(growing.site) if growing.site else Refusal(Obstacle.LIST)

    def append(self, growing: Growing, value: Any, at_front: bool = False) -> None:
        if growing.at_front is (not at_front) or (at_front and growing.site) or growing.positions is not None:
            raise self.refusal(growing)
        growing.at_front = at_front
        if is_lost(self._push(growing, value).root):
            raise self.refusal(growing)

    def put(self, growing: Growing, index: Any, value: Any) -> None:
        """`items[index] = value`, in a list that is filled."""
        rec, position = self._rec, self._position(growing, index)
        positions = rec.code(growing.positions)
        rec.do(f"{positions}.append({position})", undo=f"{positions}.pop()")
        if is_lost(self._push(growing, value).root):
            raise self.refusal(growing)

    def _position(self, growing: Growing, index: Any) -> str:
        at, size = self._rec.code(index), len(growing.base)
        if type(now(index)) is not int:
            raise self.refusal(growing)
        if not self._rec.guard(f"{-size} <= {at} < {size}"):
            raise Refusal(Obstacle.RAISES)
        return f"{at} % {size}"

    def _push(self, growing: Growing, value: Any) -> Structure:
        rec, parts = self._rec, self.split(value)
        entry = ", ".join(map(rec.code, [parts.shape, *parts.hosts]))
        rec.do(f"{growing.name}.append(({entry},))", undo=f"{growing.name}.pop()")
        rec.segment.appended.setdefault(growing, []).append(parts)
        return parts.shape

    def length(self, growing: Growing) -> Any:
        if growing.positions is not None:
            return len(growing.base)
        hidden = len(growing.base) - growing.inherited
        return self._rec.compute(f"len({growing.name}) + {hidden}", is_optional=True, is_typed=True)

    def item(self, growing: Growing, index: Any) -> Any:
        rec = self._rec
        if growing.at_front or type(now(index)) is not int:
            raise self.refusal(growing)
        if growing.positions is not None:
            return self._filled_item(growing, index)
        growing.at_front = False
        if type(index) is int and 0 <= index < len(growing.base):
            return growing.base[index]
        at = rec.code(index)
        back = rec.compute(f"-{at} if {at} < 0 else {self.length(growing).name} - {at}", is_typed=True)
        if not rec.guard(f"0 < {back.name} <= len({growing.name})"):
            raise self.refusal(growing)
        return self._entry(growing, back)

    def _filled_item(self, growing: Growing, index: Any) -> Any:
        rec, position = self._rec, self._position(growing, index)
        back = rec.compute(f"{rec.code(growing.positions)}.back({position})", is_typed=True)
        if rec.guard(f"{back.name} > 0"):
            return self._entry(growing, back)
        if rec.guard(f"{back.name} < 0"):
            raise self.refusal(growing)
        return (
            rec.compute(f"{rec.code(growing.base)}[{position}]")
            if type(index) is Host
            else growing.base[index]
        )

    def _entry(self, growing: Growing, back: Host) -> Any:
        rec, entry = self._rec, f"{growing.name}[-{back.name}]"
        shape, *hosts = eval(entry, rec.names)
        rec.guard(f"{entry}[0] is {rec.code(shape)}")
        if shape.avals and rec.fixed(back) > DEEPEST_TAIL:
            raise self.refusal(growing)
        fields, appended = self._fields(entry, len(hosts)), rec.segment.appended.get(growing, [])
        if shape.avals and back.value <= len(appended):
            return self.joined(shape, fields, appended[-back.value].arrays, are_read=False)
        return self.joined(
            shape, fields, map(rec.read, tail_registers(growing, back.value - len(appended), shape))
        )

    def _fields(self, entry: str, count: int) -> Iterator[Host]:
        rec = self._rec
        for position in range(1, count + 1):
            host = Host(rec.new_name("h"), eval(f"{entry}[{position}]", rec.names))
            rec.names[host.name] = host.value
            rec.path.lines.append(CodeLine(host.name, f"{entry}[{position}]", is_optional=True))
            yield host


class Tail(NamedTuple):
    """Names the register of one array of an entry, counted from the end of its list."""

    growing: Growing
    back: int
    leaf: int


def tail_registers(growing: Growing, back: int, shape: Structure) -> list[Register]:
    return [Register(Tail(growing, back, leaf), aval) for leaf, aval in enumerate(shape.avals)]
