"""One try at capturing a loop, from the frame that has reached it."""

import ast
import builtins
import gc
import sys
from types import FrameType, FunctionType
from typing import Any

import jax
import numpy as np

from reroll._jax.tapes import may_hold_tape
from reroll.capture.aftermath import Aftermath
from reroll.capture.assembly import equations_run
from reroll.capture.attributes import NotImported
from reroll.capture.calls import ListIsShared
from reroll.capture.carrier import Unroll
from reroll.capture.changes import NewWrite, Writes
from reroll.capture.hooks import EXHAUSTED, RESULT, LoopSyntax, comprehension_of, mentions
from reroll.capture.interpreter import Interpreter
from reroll.capture.iterables import FEWEST_STEPS, Lazy, length_of
from reroll.capture.loops import ENDLESS, Flow, LoopRunner, Shapes
from reroll.capture.reach import all_readable
from reroll.capture.remarks import LoopRemarks, NotCaptured, Obstacle, Refusal
from reroll.capture.scopes import Scope
from reroll.capture.session import UNBOUND
from reroll.capture.source import treating_warnings
from reroll.capture.values import now
from reroll.ir.source import nested_codes
from reroll.options import debugging

FEWEST_EQUATIONS = 1500  # a shorter loop is traced in a blink, and the passes then know more about it
_MOST_RETRIES = 6
_GUESSED_TRIPS = 150  # of a `while`, which may well be short
_FEWEST_SEGMENTS, _MOST_SEGMENTS, _TRIPS_FOR_A_SEGMENT = 8, 96, 12
_MOST_VISITED = 20_000  # objects


def attempt(
    region: LoopSyntax, frame: FrameType, iterable: Any, captured: LoopRemarks
) -> dict[str, Any] | NotCaptured:
    """What the loop leaves in its variables. Or why it must run, and then nothing has changed.

    It and the loops inside it are noted in `captured`.
    """
    if not may_hold_tape() or jax.config.jax_check_tracer_leaks or _is_debugged() or _reports_float_errors():
        return NotCaptured(Obstacle.CONTEXT)
    shared: list[list[Any]] = []
    unrolled: set[Any] = set()
    writes, remarks, retries = Writes(), [], _MOST_RETRIES
    segments = _segments_for_writes(iterable)
    while retries:
        retries -= 1
        with treating_warnings("error") as trap:
            one = _Attempt(region, frame, unrolled, writes, trap)
            try:
                variables = one.run(iterable, shared)
                captured |= dict.fromkeys([region.place, *one.interpreter.inner_places])
                return variables
            except ListIsShared as refusal:
                shared.append(refusal.items)
                continue
            except NewWrite as refusal:
                remark, site = refusal.remark, None
                if (segments := segments - len(one.interpreter.rec.segments) + 1) > 0:
                    retries += 1
                    continue
            except NotImported as refusal:
                trap.is_on = False
                refusal.load()
                continue
            except Unroll as refusal:
                remark, site = refusal.remark, refusal.site
            except Refusal as refusal:
                remark, site = refusal.remark, next(reversed(one.interpreter.inner_sites), None)
            except Exception as error:  # the loop will raise it again, if it is the program's
                remark, site = NotCaptured(Obstacle.RAISES, detail=type(error).__name__), None
                if debugging():
                    import traceback

                    traceback.print_exc()
        remarks.append(
            remark if remark.place else NotCaptured(remark.obstacle, *one.interpreter.place(), remark.detail)
        )
        if site is None or site in unrolled:
            break
        unrolled.add(site)
        writes.filled.clear()  # their indices may no longer vary
    return remarks[0] if remarks else NotCaptured(Obstacle.LIST)


def _segments_for_writes(iterable: Any) -> float:
    """How many may be interpreted in vain, to find what the loop writes to."""
    trips = _GUESSED_TRIPS if iterable is UNBOUND else length_of(iterable)
    return min(max(trips / _TRIPS_FOR_A_SEGMENT, _FEWEST_SEGMENTS), _MOST_SEGMENTS)


def _is_debugged() -> bool:
    """A breakpoint in the body must stop on each iteration, and show its variables."""
    debugger = getattr(sys.modules.get("bdb"), "Bdb", ())
    return isinstance(getattr(sys.gettrace(), "__self__", None), debugger)


def _reports_float_errors() -> bool:
    """Whether NumPy's arithmetic may have an effect besides a warning or an exception."""
    return not {"call", "print", "log"}.isdisjoint(np.geterr().values())


def _variables_of(frame: FrameType, region: LoopSyntax) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict and not region.sees_all:
        snapshot.clear()  # it would keep them alive
    return variables


class _Attempt:
    def __init__(
        self, region: LoopSyntax, frame: FrameType, unrolled: set[Any], writes: Writes, trap: Any
    ) -> None:
        self._region, code = region, frame.f_code
        self.interpreter = Interpreter(unrolled, writes, self._check_function, trap)
        self._variables = _variables_of(frame, region)
        names = frozenset({RESULT, *code.co_varnames, *code.co_cellvars, *code.co_freevars})
        self._scope = Scope(
            code.co_filename,
            code.co_qualname,
            frame.f_globals,
            frame.f_builtins,
            {},
            names,
            dict(self._variables),
        )
        self._is_own = set(code.co_freevars).isdisjoint(region.assigned)
        # An inlined comprehension's variable may share its name with a free one, and `f_locals` has just one.
        self._twins = set(code.co_freevars).intersection([*code.co_varnames, *code.co_cellvars])
        self._cells = set(code.co_cellvars).intersection(region.assigned)
        self._inner_codes = set(map(id, nested_codes(code))) if self._cells else set()

    def _check_function(self, function: Any, deeply: bool = False) -> None:
        """Refuse one that may see a variable or a container which has changed only for the interpreter."""
        rec = self.interpreter.rec
        settled = rec.cells if deeply else {}
        is_at_risk = deeply and (self._cells or rec.lists or rec.changed or settled)
        if (seen := all_readable(function, _MOST_VISITED) if is_at_risk else [function]) is None:
            raise Refusal(Obstacle.CLOSURE)
        for value in seen:
            code = value.__code__ if type(value) is FunctionType else None
            is_inner = code and id(code) in self._inner_codes and self._cells.intersection(code.co_freevars)
            cells = (code and value.__closure__) or ()
            if (
                id(value) in rec.lists
                or rec.is_changed(value)
                or is_inner
                or any(id(cell) in settled for cell in cells)
            ):
                raise Refusal(Obstacle.CLOSURE)

    def run(self, iterable: Any, shared: list[list[Any]]) -> dict[str, Any]:
        region, rec = self._region, self.interpreter.rec
        if not self._is_own:
            raise Refusal(Obstacle.WRITE, region.place, "nonlocal")
        if twins := self._twins & mentions(region.node):
            raise Refusal(Obstacle.CLOSURE, region.place, min(twins))
        with rec.sandbox.entered(), self.interpreter.changes.undone():
            loop, flow, shapes = self._record(iterable, shared)
        if sum(rec.steps[3::2]) < FEWEST_STEPS or equations_run(rec) < FEWEST_EQUATIONS:
            raise Refusal(Obstacle.SHORT, region.place)
        if isinstance(region.node, ast.stmt):
            lists = (name for name, value in self._variables.items() if id(value) in rec.lists)
            tails = {id(self._variables[name]): region.tail_if_joined(name) for name in lists}
        else:
            tail = 0 if region.is_joined else region.target and region.tail_if_joined(region.target)
            tails = {id(loop.variables[".made"]): tail}  # type: ignore[dict-item]
        joined = {key: tail for key, tail in tails.items() if tail is not None}
        variables = Aftermath(region, loop, shapes, joined).commit()
        for cell, value in rec.cells.values():
            cell.cell_contents = value
        if not isinstance(region.node, ast.stmt):
            made = variables.get(".made", loop.variables[".made"])
            is_tuple = isinstance(region.node, ast.Call) and ast.unparse(region.node.func) == "tuple"
            return {RESULT: tuple(made) if is_tuple else made}
        dropped = (
            name for name, value in variables.items() if value is UNBOUND and name not in self._variables
        )
        for name in list(dropped):
            del variables[name]
        return variables | {EXHAUSTED: flow in (Flow.NEXT, Flow.DONE)}

    def _record(self, iterable: Any, shared: list[list[Any]]) -> tuple[LoopRunner, Flow, Shapes]:
        interpreter, node, scope = self.interpreter, self._region.node, self._scope
        interpreter.begin(node, scope)
        for items in interpreter.changes.writes.filled.values():
            interpreter.state.adopt(items, id(items), is_filled=True)
        for items in shared:
            interpreter.state.adopt(items, id(items))
        if comprehension := comprehension_of(node):
            node, scope = interpreter.comprehension(comprehension, scope, self._start(node))
        over = None if iterable is UNBOUND else interpreter.ops.items(self._iterated(iterable))
        loop = interpreter.loop(node, scope, over)
        return loop, *loop.run(loop.enter(), ENDLESS if over is None else now(over.length))

    def _start(self, node: Any) -> Any:
        """That of the `sum` which `node` is. `UNBOUND` if it only lists the items."""
        if not isinstance(node, ast.Call):
            return UNBOUND
        name, rec = ast.unparse(node.func), self.interpreter.rec
        if self.interpreter.value(node.func, self._scope) is not getattr(builtins, name):
            raise Refusal(Obstacle.CALL)
        if name != "sum":
            return UNBOUND
        if not all(isinstance(each, ast.Constant) for each in (*node.args[1:], *node.keywords)):
            rec.steps.extend((rec.end_segment(), 1))  # the first may have no equations
            rec.begin_segment("start")
        return self.interpreter.start_of(node, self._scope)

    def _iterated(self, value: Any) -> Any:
        if type(value) is Lazy:
            return self.interpreter.calls.call(
                value.adapter, *map(self._iterated, value.args), **value.kwargs
            )
        is_view = type(value).__name__.startswith("dict_")
        if any(map(self.interpreter.rec.is_changed, gc.get_referents(value) if is_view else [value])):
            raise Refusal(Obstacle.ITERABLE)
        return tuple(value) if is_view or type(value) is dict else value
