"""What one interpreted iteration leaves behind: lines of Python to run again, and equations.

A `BodyPath` is the Python that computes an iteration's varying values, with a guard for each thing that the
interpreter relied on. A `Segment` is its equations, or those between two inner loops.
"""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from reroll._jax.sandbox import Sandbox
from reroll.capture.reach import instance_dict
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.values import NUMBERS, Host, is_array, is_numpy, is_streamable, is_tuple

_NAME = re.compile(r"\b[hks]\d+\b")  # a path's own value, a loop's counter, and a loop's state
_FUEL = 200_000  # statements and calls


class Register(NamedTuple):
    name: Hashable
    aval: Any


class Window(NamedTuple):
    """Blocks of an array from outside the loop."""

    array: Any
    axes: tuple[int, ...]  # those along which the block moves


class StreamedValue(NamedTuple):
    """A value that each run of a segment is given. Those with equal keys share a queue."""

    key: Hashable
    var: Var
    fields: list[int]  # where the segment's rows have it, or the starts of its window
    window: Window | None


@dataclass(eq=False)
class Segment:
    key: Hashable  # equal for the segments that stand at one point of one loop
    path: "BodyPath"
    eqns: list[JaxprEqn] = field(default_factory=list)
    reads: dict[Register, Any] = field(default_factory=dict)  # tracers
    writes: dict[Register, Any] = field(default_factory=dict)  # atoms
    streams: list[StreamedValue] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)  # the expressions of a row, and their positions
    rows: list[Any] = field(default_factory=list)  # one for each run
    appended: dict[Any, list[Any]] = field(default_factory=dict)  # by list: its new entries, taken apart
    lifted: dict[Hashable, Any] = field(default_factory=dict)


class CodeLine(NamedTuple):
    """Sets `target` to `code`, or runs `code`. Then the path is left unless `guard` holds."""

    target: str = ""
    code: str = ""
    guard: str = ""
    is_optional: bool = False  # it cannot raise, so it goes if nothing uses its target
    undo: str = ""
    origin: Any = None  # the site and the scope that a guard comes from


@dataclass(eq=False)
class BodyPath:
    key: Hashable  # its loop's
    variables: dict[str, Any] = field(default_factory=dict)  # those of its loop's function
    lines: list[CodeLine] = field(default_factory=list)
    made: dict[int, Any] = field(default_factory=dict)  # the objects that it made, and so may change
    inner: collections.Counter[Any] = field(default_factory=collections.Counter)  # loops, by site
    parent: "BodyPath | None" = None
    overwritten: set[str] = field(default_factory=set)  # variables whose registers an inner loop has used

    def nest(self) -> "list[BodyPath]":
        """It and those around it."""
        return [self, *(self.parent.nest() if self.parent else ())]


class PathRecorder:
    """One attempt at one loop."""

    call: Callable[..., Any]  # the interpreter's: `call(function, *args, **kwargs)`
    run: Callable[..., Any]  # likewise, for a function that is known to be harmless, and is just run
    site: Any = None  # the syntax that is being interpreted
    scope: Any = None  # that of `site`

    def __init__(self) -> None:
        self.sandbox = Sandbox()
        self.names: dict[str, Any] = {"type": type, "len": len, "object": object, "range": range}
        self.path = BodyPath(())
        self.segment = Segment((), self.path)
        self.segments = [self.segment]
        self.steps: list[int] = []  # each run of a segment, as its number and its count
        self.logs: list[list[Any]] = [self.steps]  # all that grows as paths run
        self.definers: dict[Any, Segment] = {}  # by variable, once the segment has ended
        self.lists: dict[int, Any] = {}  # the growing ones, by the id of their `list`
        self.changed: set[int] = set()  # the ids of the containers from before the loop that it changes
        self.cells: dict[int, tuple[CellType, Any]] = {}  # those to be set afterwards, by id
        self.trips = 1  # a guess at how often the present path will run
        self.in_transformation = 0
        self._tokens: dict[int, tuple[Any, Host | None, BodyPath]] = {}
        self._constants: dict[Hashable, str] = {}
        self._used: set[str] = set()
        self._numbers, self._fuel = itertools.count(), _FUEL

    def spend(self, fuel: int = 1) -> None:
        self._fuel -= fuel
        if self._fuel < 0:
            raise Refusal(Obstacle.TOO_BIG)

    # --- Python ---

    def new_name(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

    def code(self, value: Any) -> str:
        """An expression for a `Host`, or for an object that is the same on every iteration."""
        if type(value) is Host:
            return value.name
        if type(value) is int and abs(value) < 1 << 62:
            return f"({value})"
        key: Any = (type(value), value) if type(value) in (str, bytes) else id(value)
        if key not in self._constants:
            self._constants[key] = name = self.new_name("c")
            self.names[name] = value
        return self._constants[key]

    def compute(self, code: str, *, is_optional: bool = False, is_typed: bool = False) -> Any:
        """A `Host`. Or the value itself, where the path holds only for that one.

        `is_typed` says that the types of the operands decide that of the result.
        """
        value = eval(code, self.names)
        name, kind, origin = self.new_name("h"), type(value), (self.site, self.scope)
        self.names[name] = value
        guard = f"type({name}) is {self.code(kind)}"
        if kind is np.ndarray and is_numpy(value):
            guard += f" and {name}.shape == {value.shape} and {name}.dtype == {self.code(value.dtype)}"
        elif is_streamable(value):
            typed = f"{self.code(jax.typeof)}({name}) == {self.code(jax.typeof(value))}"
            guard = f"{self.code(is_streamable)}({name}) and {typed}"
        elif kind in (list, dict) and id(value) not in self.lists and id(value) not in self.changed:
            others = [self.lists] * (kind is list) + [self.changed] * bool(self.changed)
            guard += "".join(f" and {self.code(id)}({name}) not in {self.code(each)}" for each in others)
        elif not (kind in NUMBERS or kind in (str, range) or is_numpy(value) or is_tuple(value)):
            self.path.lines.append(CodeLine(name, code, f"{name} is {self.code(value)}", origin=origin))
            return value
        self.path.lines.append(CodeLine(name, code, "" if is_typed else guard, is_optional, origin=origin))
        return Host(name, value)

    def copy(self, name: str, path: BodyPath | None = None) -> Host:
        """The value that a variable of the compiled code has now, whose type is known."""
        host = Host(self.new_name("h"), self.names[name])
        self.names[host.name] = host.value
        (path or self.path).lines.append(CodeLine(host.name, name, is_optional=True))
        return host

    def guard(self, code: str) -> bool:
        """Whether `code` is true. The path holds only where it is the same."""
        holds = bool(eval(code, self.names))
        self.path.lines.append(
            CodeLine(guard=code if holds else f"not ({code})", origin=(self.site, self.scope))
        )
        return holds

    def do(self, code: str, undo: str = "") -> None:
        exec(code, self.names)
        self.path.lines.append(CodeLine(code=code, undo=undo))

    def fixed(self, value: Any) -> Any:
        """`value` as a plain one. The path then holds only for this value."""
        if type(value) is not Host:
            return value
        name, value = value.name, value.value
        if type(value) in (int, bool, str):
            same = f"{name} == {self.code(value)}"
        elif type(value) in (float, complex, range):  # 0.0 == -0.0
            same = f"{name}.__repr__() == {self.code(repr(value))}"
        elif is_numpy(value):
            same = f"{name}.tobytes() == {self.code(value.tobytes())}"
        else:
            same = f"{name} is {self.code(value)}"
        self.guard(same)
        return value

    def contents(self, cell: CellType) -> Any:
        return self.cells[id(cell)][1] if id(cell) in self.cells else cell.cell_contents

    def settle(self, cell: CellType, value: Any) -> None:
        """Have `cell` hold a number from the first iteration on. No path that saw it before may run again."""
        if value is self.contents(cell):
            return
        paths = self.path.nest()
        is_first = all(segment.path in paths for segment in self.segments)
        if not is_first or self.in_transformation or type(value) not in NUMBERS:
            raise Refusal(Obstacle.WRITE)
        for path in paths:
            path.lines.insert(0, CodeLine(guard="False"))
        self.cells[id(cell)] = cell, value

    def blame(self, paths: Sequence[BodyPath]) -> None:
        """Go to the site whose guards differ most between `paths`."""
        guards, scopes = collections.defaultdict(set), {}
        for line in (line for path in paths for line in path.lines if line.guard and line.origin):
            site, scopes[site] = line.origin
            guards[site].add(_NAME.sub("", line.guard))
        if guards:
            self.site = max(guards, key=lambda site: len(guards[site]))
            self.scope = scopes[self.site]

    def compiled(self, path: BodyPath, counter: str, last: Sequence[str], repeats: bool) -> tuple[Any, bool]:
        """`path` as `run(k, n)`, which returns the first k that it did not do.

        Also whether only its last iterations matter. Each iteration ends with the code `last`.
        """
        used, lines = self._used, []
        used.update(_NAME.findall(" ".join(last)))
        for line in reversed(path.lines):
            if not line.is_optional or line.target in used:
                used.update(_NAME.findall(f"{line.code} {line.guard}"))
                lines.append(line)
        body, undo = [], list[str]()
        for line in reversed(lines):
            body += [f"{line.target} = {line.code}" if line.target else line.code] if line.code else []
            body += (
                [f"if not ({line.guard}): " + "; ".join([*undo, f"return {counter}"])] if line.guard else []
            )
            undo += [line.undo] if line.undo else []
        names = set(_NAME.findall(" ".join([*body, *last])))
        shared = {name for name in names if name[0] == "s" or path.inner} | (
            {counter} if path.inner else set()
        )
        text = [
            "def run(first, stop):",
            f" global {', '.join(shared)}" if shared else "",
            f" for {counter} in range(first, {'stop' if repeats else 'first + 1'}):",
            *(f"  {code}" for code in (*body, *last, "pass")),
            f" return {counter} + 1",
        ]
        exec("\n".join(text), self.names)
        reads_state = any(name[0] == "s" for line in lines for name in _NAME.findall(line.code))
        is_idle = not reads_state and all(line.is_optional for line in lines)
        return self.names.pop("run"), is_idle

    # --- Identity ---

    def made(self, value: Any) -> Any:
        """`value`, noted as an object that each iteration makes anew."""
        self.path.made[id(value)] = value
        self._tokens.setdefault(id(value), (value, None, self.path))
        return value

    @contextlib.contextmanager
    def read_only(self) -> Iterator[None]:
        """Meanwhile nothing that exists already may be changed, and no loop is captured."""
        changeable, self.path.made = self.path.made, {}
        self.in_transformation += 1
        yield
        self.path.made = changeable
        self.in_transformation -= 1

    def freeze(self, value: Any) -> None:
        """From now on no path may change `value`, since a copy of it would miss the change."""
        for path in self.path.nest():
            path.made.pop(id(value), None)

    def is_made(self, value: Any) -> bool:
        """Whether it is, or stands for, an object of one iteration."""
        return id(value) in self._tokens or self.sandbox.owns(value)

    def is_changed(self, value: Any) -> bool:
        """Whether it is from before the loop, and the loop writes to its items or its attributes."""
        return bool(self.changed) and (id(value) in self.changed or id(instance_dict(value)) in self.changed)

    def identify(self, value: Any, token: Any) -> Any:
        self._tokens[id(value)] = value, token, self.path
        return value

    def token(self, value: Any) -> Any:
        """What tells this array or container from an equal one: itself, if it is from outside the loop."""
        if not self.is_made(value):
            return value
        if id(value) in self._tokens:
            _, token, path = self._tokens[id(value)]
        else:
            atom = self.sandbox.atom(value)
            token, path = None, self.definers.get(atom, self.segment).path if type(atom) is Var else self.path
        if token is None:
            token = Host(self.new_name("h"), object())
            self.names[token.name] = token.value
            path.lines.insert(0, CodeLine(token.name, "object()", is_optional=True))
            self._tokens[id(value)] = value, token, path
        return token

    # --- Equations ---

    def begin_segment(self, key: Hashable) -> None:
        self.segment = Segment(key, self.path)
        self.segments.append(self.segment)
        self.logs.append(self.segment.rows)

    def end_segment(self) -> int:
        """Log its row, and return its number."""
        segment = self.segment
        segment.eqns = self.sandbox.take_equations()
        inputs = [self.sandbox.atom(tracer) for tracer in segment.reads.values()]
        results = (var for eqn in segment.eqns for var in eqn.outvars)
        self.definers |= dict.fromkeys([*inputs, *(each.var for each in segment.streams), *results], segment)
        if segment.fields:
            self.do(f"{self.code(segment.rows.append)}(({', '.join(segment.fields)},))")
        return len(self.segments) - 1

    def read(self, register: Register) -> Any:
        if register not in self.segment.reads:
            self.segment.reads[register] = self.sandbox.new_input(register.aval)
        return self.segment.reads[register]

    def stream(self, values: Sequence[Any], aval: Any, window: Window | None = None) -> Any:
        """A tracer for what `values` are on each iteration, or for the block that starts there."""
        segment, codes = self.segment, tuple(map(self.code, values))
        kind = aval, window and (id(window.array), window.axes)
        if (codes, kind) not in segment.lifted:
            tracer = segment.lifted[codes, kind] = self.sandbox.new_input(aval)
            fields = [segment.fields.setdefault(code, len(segment.fields)) for code in codes]
            key = self.site, kind, is_array(getattr(values[0], "value", None))
            taken = sum(each.key[0] == key for each in segment.streams)  # type: ignore[index]
            segment.streams.append(StreamedValue((key, taken), self.sandbox.atom(tracer), fields, window))
        return segment.lifted[codes, kind]

    def lifted(self, value: Any) -> Any:
        """A `Host` as `jax.jit` would pass it to a function."""
        if type(value) is not Host:
            return value
        tracer = self.stream([value], jax.typeof(value.value))
        return self.identify(tracer, value) if is_array(value.value) else tracer
