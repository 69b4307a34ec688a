"""The doctor as a context manager."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from time import perf_counter
from types import TracebackType
from typing import Any

from reroll.doctor.observe import Observation
from reroll.doctor.observe.stack import place_in
from reroll.doctor.profile import fill
from reroll.doctor.report import Report

_VERBS = {"trace": "tracing", "lower": "lowering", "compile": "compiling"}
_LONG_COMPILE, _FIRST_NOTICE = 0.5, 2.0  # seconds


def tell(message: str) -> None:
    print(f"reroll doctor: {message}", file=sys.stderr, flush=True)


class Examination:
    def __init__(
        self, title: str, namespace: dict[str, Any], on_tick: Callable[[], None] = lambda: None
    ) -> None:
        self.report = Report(title)
        self.seen = Observation()
        self._namespace, self._on_tick = namespace, on_tick
        self._stack = ExitStack()
        self._notices: dict[float, float] = {}  # for work that started at a time, the age at its last notice

    def __enter__(self) -> Report:
        self._stack.enter_context(self.seen.recording(self._namespace, self._tick))
        return self.report

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.close()
        fill(self.report, self.seen, error)

    def is_in_long_compile(self) -> bool:
        work = self.seen.builds.open.get(threading.main_thread().ident or 0)
        return work is not None and work[1] == "compile" and perf_counter() - work[2] > _LONG_COMPILE

    def report_so_far(self, error: BaseException) -> Report:
        self.seen.stop_clock()
        fill(report := Report(self.report.title), self.seen, error)
        return report

    def _tick(self) -> None:
        for build, phase, start in list(self.seen.builds.open.values()):
            age, noticed = perf_counter() - start, self._notices.get(start, 0.0)
            if age >= max(_FIRST_NOTICE, min(2 * noticed, noticed + 30)):
                self._notices[start] = age
                doing = f"{_VERBS[phase]} `{build.name}` ({place_in(build.stack)})"
                tell(f"{doing}, {age:.0f} s so far")
        self._on_tick()


def examine() -> AbstractContextManager[Report]:
    """Watch a block of code as `reroll doctor` watches a script.

    The report is filled in when the block ends, also by an exception. Functions that were
    compiled before the block are not compiled again, so their loops and memory are not in it.

        with examine() as report:
            train()
        print(report)
    """
    return Examination("the examined block", sys._getframe(1).f_globals)
