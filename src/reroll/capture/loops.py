"""Running a loop: by a compiled path where one holds, and otherwise by interpreting one more iteration."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from reroll.capture.carrier import Carrier, Structure
from reroll.capture.changes import Changes
from reroll.capture.recorder import BodyPath, CodeLine, PathRecorder, Register
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.session import UNBOUND
from reroll.capture.values import Host

ENDLESS = 1 << 62  # the trips of a `while`
_GUESSED_TRIPS = 10_000
_FEWEST_PATHS, _MOST_PATHS, _TRIPS_FOR_A_PATH = 8, 48, 12
_FEWEST_SIZES, _TRIPS_FOR_A_SIZE = 3, 64  # the same, while each iteration brings arrays of a new size
_PATIENCE = 1000  # iterations without any equation


class Flow(enum.Enum):
    """How a statement ends."""

    NEXT = enum.auto()
    CONTINUE = enum.auto()
    BREAK = enum.auto()
    RETURN = enum.auto()
    DONE = enum.auto()  # the test of a `while` has failed


@dataclass(eq=False)
class Unread:
    """A variable of a loop's state, until the iteration looks at it."""

    load: Callable[[], Any]


Shapes = tuple[Structure, ...]  # one for each variable


@dataclass(eq=False)
class _Compiled:
    run: Callable[[int, int], int]
    reads: dict[int, Structure]
    writes: dict[int, Structure]
    flow: Flow
    segment: int  # its last
    source: BodyPath
    is_idle: bool  # only its last iterations leave anything in Python


@dataclass(eq=False)
class LoopRunner:
    """One loop. If it is an inner one, as one path of the outer loop reaches it."""

    rec: PathRecorder
    state: Carrier
    changes: Changes
    key: Hashable  # the same on every path of the outer loops
    scope: Hashable  # likewise, and the same for the nested loops of one function
    variables: dict[str, Any]  # the function's
    names: list[str]  # those that the loop assigns
    iterate: Callable[[Host], Flow]  # interprets the iteration that has this number
    trips: int = 0  # of its last run
    _paths: list[_Compiled] = field(default_factory=list)
    _fitting: dict[Shapes, list[tuple[_Compiled, Shapes]]] = field(default_factory=dict)
    _slots: dict[tuple[int, int], str] = field(default_factory=dict)
    _copied_from: dict[str, str] = field(default_factory=dict)  # the slot that each loaded value came from
    _sizes: set[frozenset[Any]] = field(default_factory=set)  # the shapes of each path's arrays

    def __post_init__(self) -> None:
        self._counter = self.rec.new_name("k")

    def slots(self, variable: int, count: int) -> list[str]:
        """The names of a variable's Python values, in the compiled code."""
        return [self._slots.setdefault((variable, at), self.rec.new_name("s")) for at in range(count)]

    def registers(self, variable: int, shape: Structure) -> list[Register]:
        return [Register((self.scope, self.names[variable], at), aval) for at, aval in enumerate(shape.avals)]

    def enter(self) -> Shapes:
        """End the segment that leads to the loop."""
        outer = self.rec.path.variables
        outer.update({name: value.load() for name, value in outer.items() if type(value) is Unread})
        self.changes.read_into(self.variables)
        shapes, stores = self._store(range(len(self.names)))
        self.rec.do(stores)
        self.rec.do(f"{self.rec.code(self.rec.steps)}.extend(({self.rec.end_segment()}, 1))")
        return tuple(shapes.values())

    def run_inside(self, trips: int | Host) -> Flow:
        """Run as a part of the path that is being interpreted."""
        rec, entry = self.rec, self.enter()
        flow, shapes = self.run(entry, trips.value if isinstance(trips, Host) else trips)
        again = f"{rec.code(self._replay)}({rec.code(entry)}, {rec.code(trips)})"
        rec.path.lines.append(CodeLine(guard=f"{again} == {rec.code((flow, shapes))}"))
        rec.begin_segment((self.key, "after"))
        if self.variables is rec.path.variables:
            rec.path.overwritten.update(self.names)
        for variable, name in enumerate(self.names):
            self.variables[name] = self._load(variable, shapes[variable])
        self.changes.fill_from(self.variables)
        return flow

    def run(self, shapes: Shapes, trips: int) -> tuple[Flow, Shapes]:
        done, flow, outer_trips = 0, Flow.NEXT, self.rec.trips
        header = self.rec.site, self.rec.scope
        self.rec.trips *= max(_GUESSED_TRIPS if trips == ENDLESS else trips, 1)
        while done < trips and flow is Flow.NEXT:
            has_equations = any(segment.eqns for segment in self.rec.segments)
            if done >= _PATIENCE and not has_equations:
                raise Refusal(Obstacle.SHORT)
            stop = trips if has_equations else min(trips, _PATIENCE)
            done, flow, shapes = self._advance(shapes, done, stop)
            if done < stop and flow is Flow.NEXT:
                if len(self._paths) >= self._most_paths(done):
                    self.rec.blame([each.source for each in self._paths])
                    raise Refusal(Obstacle.PATHS)
                path = self._interpret(shapes, done)
                self.rec.site, self.rec.scope = header  # an error in a compiled path has no closer place
                done, flow, shapes = done + 1, path.flow, _after(path, shapes)
        self.rec.trips, self.trips = outer_trips, done - (flow is Flow.DONE)
        return flow, shapes

    def _most_paths(self, done: int) -> int:
        """A path costs a few iterations' tracing, all in vain if the sizes never settle."""
        if done == len(self._paths) == len(self._sizes):
            return min(max(self.rec.trips // _TRIPS_FOR_A_SIZE, _FEWEST_SIZES), _MOST_PATHS)
        return min(max(self.rec.trips // _TRIPS_FOR_A_PATH, _FEWEST_PATHS), _MOST_PATHS)

    def _replay(self, shapes: Shapes, trips: int) -> tuple[Flow, Shapes] | None:
        done, flow, shapes = self._advance(shapes, 0, trips)
        return None if done < trips and flow is Flow.NEXT else (flow, shapes)

    def _advance(self, shapes: Shapes, done: int, trips: int) -> tuple[int, Flow, Shapes]:
        """Go on for as long as some compiled path holds."""
        log = self.rec.steps.extend
        while done < trips:
            for path, after in self._fitting.get(shapes) or self._fit(shapes):
                if path.source.inner:
                    reached = self._run_nest(path, done)
                elif path.is_idle and trips < ENDLESS:
                    reached = path.run(trips - 1, trips)
                else:
                    reached = path.run(done, trips)
                if reached > done:
                    log((path.segment, reached - done))
                    done, shapes = reached, after
                    if path.flow is not Flow.NEXT:
                        return done, path.flow, shapes
                    break
            else:
                break
        return done, Flow.NEXT, shapes

    def _fit(self, shapes: Shapes) -> list[tuple[_Compiled, Shapes]]:
        fitting = (path for path in self._paths if all(shapes[at] is own for at, own in path.reads.items()))
        self._fitting[shapes] = [(path, _after(path, shapes)) for path in fitting]
        return self._fitting[shapes]

    def _run_nest(self, path: _Compiled, number: int) -> int:
        """Its guard may fail after an inner loop has run, and then the logs are cut back."""
        logs = self.rec.logs + [each.instances[-1] for each in self.state.growing.values() if each.instances]
        lengths = list(map(len, logs))
        if (reached := path.run(number, number + 1)) == number:
            for log, length in zip(logs, lengths):
                del log[length:]
        return reached

    def _interpret(self, shapes: Shapes, number: int) -> _Compiled:
        rec, reads = self.rec, dict[int, Structure]()
        rec.path = path = BodyPath(self.key, self.variables, parent=rec.path)
        first = len(rec.segments)
        rec.begin_segment((self.key, "body"))
        rec.names[self._counter] = number

        def unread(variable: int) -> Unread:
            def load() -> Any:
                reads[variable] = shapes[variable]
                loaded[variable] = self._load(variable, shapes[variable])
                return loaded[variable]

            return Unread(load)

        loaded: dict[int, Any] = {variable: unread(variable) for variable in range(len(self.names))}
        self.variables.update(zip(self.names, loaded.values()))
        self.variables.update({name: self.variables[name].load() for name in self.changes.by_name})
        self.changes.fill_from(self.variables)
        flow = self.iterate(Host(self._counter, number))
        self.changes.read_into(self.variables)
        flow = Flow.NEXT if flow is Flow.CONTINUE else flow
        changed = [
            at
            for at, name in enumerate(self.names)
            if self.variables[name] is not loaded[at] or name in path.overwritten
        ]
        writes, stores = self._store(changed)
        segment = rec.end_segment()
        results = (var for own in rec.segments[first:] for eqn in own.eqns for var in eqn.outvars)
        self._sizes.add(frozenset([getattr(var.aval, "shape", None) for var in results]))
        exec(stores, rec.names)
        rec.steps.extend((segment, 1))
        repeats = flow is Flow.NEXT and all(writes.get(at, own) is own for at, own in reads.items())
        run, is_idle = rec.compiled(path, self._counter, [stores], repeats)
        rec.path = path.parent  # type: ignore[assignment]
        self._paths.append(_Compiled(run, reads, writes, flow, segment, path, is_idle and repeats))
        self._fitting.clear()
        return self._paths[-1]

    def _load(self, variable: int, shape: Structure) -> Any:
        def copy(at: int) -> Host:
            host = self.rec.copy(slot := self.slots(variable, at + 1)[at])
            self._copied_from[host.name] = slot
            return host

        hosts = map(copy, range(ENDLESS))
        return self.state.joined(shape, hosts, map(self.rec.read, self.registers(variable, shape)))

    def _store(self, variables: Any) -> tuple[dict[int, Structure], str]:
        """Have the segment write their arrays. Returns their shapes, and the code that stores the rest."""
        rec, shapes, stores = self.rec, {}, ["pass"]
        for variable in variables:
            shape, hosts, arrays = self.state.split(self.variables.get(self.names[variable], UNBOUND))
            shapes[variable] = shape
            rec.segment.writes.update(zip(self.registers(variable, shape), map(rec.sandbox.atom, arrays)))
            for slot, code in zip(self.slots(variable, len(hosts)), map(rec.code, hosts)):
                if self._copied_from.get(code) != slot:  # or no iteration could be skipped
                    stores.append(f"{slot} = {code}")
        return shapes, "; ".join(stores)


def _after(path: _Compiled, shapes: Shapes) -> Shapes:
    return tuple(path.writes.get(variable, shape) for variable, shape in enumerate(shapes))
