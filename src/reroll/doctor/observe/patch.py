"""Putting a wrapper in a function's place for a while."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class StandIn(functools.partial[Any]):
    """`StandIn(around, original)` calls `around(original, ...)`, and otherwise passes for `original`.

    As a `partial` it adds no Python frame, which would cost several times what reading a clock does.
    """

    def __get__(self, instance: object, owner: type | None = None) -> "StandIn":
        """Like a built-in function, it does not become a method when it is stored on a class."""
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)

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
        wrapper = functools.update_wrapper(StandIn(around, original), original)
    setattr(owner, name, wrapper)

    @stack.callback
    def restore() -> None:
        if vars(owner).get(name) is wrapper:  # else the program has put something of its own there
            setattr(owner, name, original)
