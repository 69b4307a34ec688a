"""A log of the program's own clock readings, and of the device's state at each."""

import contextlib
import sys
import time
import timeit
from collections import Counter
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from reroll.doctor.lint.stopwatches import TIME_CLOCKS
from reroll.doctor.observe.activity import Activity, Dispatch
from reroll.doctor.observe.patch import wrap
from reroll.doctor.observe.pending import Pending, Poller
from reroll.doctor.observe.stack import Site, Stack, is_user_file, user_stack

_READINGS_A_LINE = 200


@dataclass(frozen=True)
class Reading:
    time: float
    stack: Stack
    last_dispatch: dict[bool, Dispatch]
    last_wait: float
    pending: Pending | None


class _Attributes:
    """The items of a dict, as attributes."""

    def __init__(self, items: dict[str, Any]) -> None:
        self.__dict__ = items


class ClockLog:
    def __init__(self, activity: Activity, poller: Poller) -> None:
        self.readings: list[Reading] = []
        self.timeits: list[tuple[Reading, Reading]] = []
        self.full_since: dict[Site, float] = {}  # when a line's readings stopped being recorded
        self._counts: Counter[Site] = Counter()
        self._activity, self._poller = activity, poller
        self._active = False

    def install(self, stack: contextlib.ExitStack, namespace: dict[str, Any]) -> None:
        clocks = {id(getattr(time, name)) for name in TIME_CLOCKS}
        for holder in (_Attributes(namespace), timeit, time):
            for name in [name for name, value in vars(holder).items() if id(value) in clocks]:
                wrap(stack, holder, name, self._read)
        wrap(stack, timeit.Timer, "timeit", self._timeit)
        # A clock that the program imports by name meanwhile outlives the patch.
        self._active = True
        stack.callback(setattr, self, "_active", False)

    def _read(self, clock: Any) -> Any:
        caller = sys._getframe(1)
        site = id(caller.f_code), caller.f_lasti  # as `site_of`, whose call would double the cost
        if site in self.full_since or not self._active or not is_user_file(caller.f_code.co_filename):
            return clock()
        self._counts[site] += 1
        if self._counts[site] > _READINGS_A_LINE:
            self.full_since[site] = perf_counter()
        else:
            self.readings.append(self._reading())
        return clock()

    def _timeit(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        start = self._reading()
        seconds = run(*args, **kwargs)
        self.timeits.append((start, self._reading()))
        return seconds

    def _reading(self) -> Reading:
        activity = self._activity
        pending = self._poller.watch(activity.last_result)
        activity.last_result = {}
        activity.arm()
        return Reading(
            perf_counter(), user_stack(), dict(activity.last_dispatch), activity.last_wait, pending
        )
