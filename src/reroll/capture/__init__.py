"""Tracing the body of a long loop once, where that is proved to give what running every iteration would.

While a marked function is traced, the user's functions that it can reach run with a hook before each loop
(`hooks`). On a long loop the hook interprets the body (`interpreter`), which leaves no change and knows only
harmless things. Each distinct path is traced once, and its Python arithmetic is compiled and run for every
iteration (`recorder`). The outcome is bound as a tape (`assembly`). On any obstacle the loop simply runs.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from jax.extend.core import ClosedJaxpr

from reroll._jax.sandbox import CAPTURING, input_types
from reroll.capture.reach import reachable
from reroll.capture.remarks import LoopRemarks, NotCaptured, Obstacle
from reroll.capture.session import Session, active
from reroll.ir.bodies import distinct_equations
from reroll.ir.source import JUMPS_BACK, Place, nested_codes, per_code
from reroll.ir.splice import avals_of
from reroll.options import Mark
from reroll.provenance import is_library_file

_MOST_VISITED = 2000  # objects


_lock = threading.Lock()
_swapped: dict[FunctionType, tuple[CodeType, CodeType, set[object]]] = {}  # its own code, ours, for whom


@contextlib.contextmanager
def capturing(mark: str, roots: Sequence[Any]) -> Iterator[None]:
    """Capture the long loops of the function that JAX has begun to trace, and of all that `roots` lead to."""
    outer, session = active.session, Session()
    active.session = None
    try:
        if isinstance(mark, Mark) and mark.options.capture and CAPTURING.is_on:
            active.session = session
            with CAPTURING.guard():
                mark.captures[input_types()] = session.remarks
        with hooking(roots):
            yield
    finally:
        active.session = outer


@contextlib.contextmanager
def hooking(roots: Sequence[Any]) -> Iterator[None]:
    """Put hooks in all that `roots` lead to, if the function that is being traced asks for capture."""
    holder = object()
    try:
        if session := active.session:
            with CAPTURING.guard():
                for function in filter(_has_loops, reachable(roots, _MOST_VISITED)):
                    _hook(function, session, holder)
        yield
    finally:
        _unhook(holder)


def remarks_of(jaxpr: ClosedJaxpr, name: str) -> LoopRemarks:
    """What the hooks noted while the function `name` was traced to `jaxpr`, and the marked ones in it."""
    remarks: LoopRemarks = {}
    calls = ((eqn.params.get("name"), avals_of(eqn)[: len(eqn.invars)]) for eqn in distinct_equations(jaxpr))
    for mark, types in [*calls, (name, jaxpr.in_avals)]:
        if isinstance(mark, Mark) and mark.captures:
            # A transformation changes the types, and the latest trace is then the best guess.
            remarks |= mark.captures.get(tuple(types), next(reversed(mark.captures.values())))
    return remarks


def _has_loops(value: Any) -> bool:
    is_users = type(value) is FunctionType and not is_library_file(value.__code__.co_filename)
    return is_users and _loops(value.__code__)


@per_code
def _loops(code: CodeType) -> bool:
    return any(not JUMPS_BACK.isdisjoint(each.co_code[::2]) for each in nested_codes(code))


def _hook(function: FunctionType, session: Session, holder: object) -> None:
    from reroll.capture.hooks import has_hooks, with_hooks  # here, to keep `import reroll` quick
    from reroll.capture.sites import Site
    from reroll.capture.source import definition_of

    with _lock:
        code = function.__code__
        if function in _swapped:
            _swapped[function][2].add(holder)
        elif has_hooks(code):  # it was defined by code with hooks
            return
        elif hooked := with_hooks(code, Site):
            function.__code__, _swapped[function] = hooked, (code, hooked, {holder})
        else:
            obstacle = Obstacle.NO_HOOKS if definition_of(code) else Obstacle.NO_SOURCE
            session.remarks[Place(code.co_filename, 0)] = NotCaptured(obstacle)


def _unhook(holder: object) -> None:
    with _lock:
        for function, (own, hooked, holders) in list(_swapped.items()):
            holders.discard(holder)
            if not holders:
                del _swapped[function]
                if function.__code__ is hooked:
                    function.__code__ = own
