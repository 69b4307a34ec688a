"""Putting checks off, so that they can run while XLA compiles the program that they are about."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec

_Params = ParamSpec("_Params")


class PendingChecks:
    def __init__(self) -> None:
        self._checks: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._has_failed = False

    @property
    def have_passed(self) -> bool:
        return not self._checks and not self._has_failed

    def add(self, check: Callable[[], None]) -> None:
        self._checks.append(check)

    def all_pass(self) -> bool:
        """Run those that are left, or wait for the thread that is running them."""
        with self._lock:
            try:
                while self._checks:
                    self._checks[-1]()
                    self._checks.pop()  # only now, since an interrupted check has proved nothing
            except Exception:
                self._has_failed = True
                self._checks.clear()
        return not self._has_failed


_pending: contextvars.ContextVar[PendingChecks | None] = contextvars.ContextVar("pending", default=None)


@contextlib.contextmanager
def postponing(checks: PendingChecks | None) -> Iterator[None]:
    """Inside, each `postponable` check is added to `checks`. With None, it runs at once."""
    token = _pending.set(checks)
    try:
        yield
    finally:
        _pending.reset(token)


def postponable(check: Callable[_Params, None]) -> Callable[_Params, None]:
    """For a check that reads only its arguments, which nothing changes, and none of JAX's settings."""

    @functools.wraps(check)
    def now_or_later(*args: _Params.args, **kwargs: _Params.kwargs) -> None:
        if (checks := _pending.get()) is None:
            check(*args, **kwargs)
        else:
            checks.add(functools.partial(check, *args, **kwargs))

    return now_or_later
