"""Putting a wrapper in a function's place for a while."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class StandIn:
    """Calls `around(original, ...)`, and otherwise passes for `original`.

    Like a built-in function, it does not become a method when it is stored on a class.
    """

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__name__}",)


def warn_of_bug(error: Exception) -> None:
    message = f"reroll doctor: a bug in reroll leaves the report incomplete: {error!r}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def harmless(record: Callable[..., None]) -> Callable[..., None]:
    """For code that handles the program's own objects: its failure must not become the program's."""

    def guarded(*args: Any) -> None:
        try:
            record(*args)
        except Exception as error:
            warn_of_bug(error)

    return guarded


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `stack` closes, route `owner.name` through `around(original, ...)`."""
    original = vars(owner)[name]

    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper: Any
    if isinstance(original, property):
        wrapper = property(functools.partial(around, original.fget))
    elif isinstance(owner, type):
        wrapper = method
    else:
        wrapper = StandIn(original, around)
    setattr(owner, name, wrapper)

    @stack.callback
    def restore() -> None:
        if vars(owner).get(name) is wrapper:  # else the program has put something of its own there
            setattr(owner, name, original)
