"""The values that only the interpreter has, and which of Python's own are plain data."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax
import numpy as np

from reroll.capture.reach import instance_dict
from reroll.provenance import Owner, is_jax_own, is_program_file, owner_of_class, owner_of_file

NUMBERS = frozenset({bool, int, float, complex})
_ATOMS = NUMBERS | {str, bytes, type(None), type(...), range}
_HEAP_TYPE = 1 << 9  # in `type.__flags__`


class Internal:
    """Something that no program has."""


@dataclass(eq=False)
class Host(Internal):
    """A Python value that varies. `name` holds it in the compiled path, and its type is guarded."""

    name: str
    value: Any  # on the iteration that is being interpreted

    def __bool__(self) -> bool:
        raise TypeError("a value that varies was given to code that cannot know")


@dataclass(eq=False)
class Items(Internal):
    """An iterator, as a sequence. It can be used once, in the iteration that made it."""

    length: "int | Host"
    at: Callable[["int | Host"], Any]
    is_intact: Callable[[], bool] = lambda: True  # whether what it goes over has not grown or shrunk
    is_spent: bool = False


@dataclass(eq=False)
class Routine(Internal):
    """Something callable that the interpreter made: a closure, a bound method or a transformed function."""

    invoke: Callable[..., Any]
    for_jax: Callable[..., Any] | None = None  # what JAX runs, if this was made to be handed to it
    is_pytree: bool = False  # whether JAX would take the real one apart

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self.for_jax is not None
        return self.for_jax(*args, **kwargs)


@dataclass(eq=False)
class Method(Internal):
    """A method of one of Python's or NumPy's own types, or of an array."""

    receiver: Any
    name: str


@dataclass(eq=False)
class At(Internal):
    """`array.at`."""

    array: Any


class Lost(Internal):
    """In place of a value that could not be taken out of the iteration that made it."""


def now(value: Any) -> Any:
    """What it is on the iteration that is being interpreted."""
    return value.value if type(value) is Host else value


def is_opaque(value: Any) -> bool:
    """Whether it stands for an object of which Python could tell more than the interpreter can."""
    return issubclass(type(value), Internal) and type(value) is not Host


def is_array(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer | jax.Array)


def is_streamable(value: Any) -> bool:
    """Whether a tracer can stand for it. JAX reads a known integer: as a power, or as a bound of a loop."""
    is_known = is_array(value) and not isinstance(value, jax.core.Tracer)
    return (
        not (value.ndim == 0 and jax.dtypes.issubdtype(value.dtype, np.integer))
        if is_known
        else is_array(value)
    )


def is_numpy(value: Any) -> bool:
    kind = type(value)
    is_exact = kind is np.ndarray or (issubclass(kind, np.generic) and not kind.__flags__ & _HEAP_TYPE)
    return (is_exact or kind is jax.dtypes.bfloat16) and not value.dtype.hasobject


def is_from_jax(value: Any) -> bool:
    if type(value) is FunctionType:
        return owner_of_file(value.__code__.co_filename) is Owner.JAX
    return is_jax_own(type(value))


def class_attribute(kind: type, name: str, default: Any = None) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), default)


def is_written_in_python(kind: type, *names: str) -> bool:
    """Whether a class, and not one of Python's own, gives any of these methods."""
    found = (class_attribute(kind, name) for name in names)
    return any(each is not None and not hasattr(type(each), "__objclass__") for each in found)


def _per_class(question: Callable[[type], bool]) -> Callable[[type], bool]:
    return functools.lru_cache(maxsize=1024)(question)


@_per_class
def is_named_tuple(kind: type) -> bool:
    new = getattr(class_attribute(kind, "__new__"), "__func__", None)
    is_own = type(new) is FunctionType and "_tuple_new" in new.__globals__
    overrides = "__init__", "__iter__", "__len__", "__getitem__", "__getattribute__", "__del__"
    return is_own and type(kind) is type and not is_written_in_python(kind, *overrides)


def is_tuple(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or (issubclass(kind, tuple) and is_named_tuple(kind) and not instance_dict(value))


@_per_class
def is_simple_class(kind: type) -> bool:
    """Whether an instance is just its `__dict__`, and can be made and dropped unnoticed."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = all(base is object or base.__flags__ & _HEAP_TYPE for base in kind.__mro__)
    makes = class_attribute(kind, "__new__") is vars(object)["__new__"] and kind.__dictoffset__
    hooks = is_written_in_python(kind, "__del__", "__getattribute__") or is_written_in_python(
        type(kind), "__call__"
    )
    return bool(is_plain and makes and not has_slots and not hooks and not issubclass(kind, Internal))


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and is_simple_class(type(value))


def is_generated(method: Any) -> bool:
    """Whether `dataclass` wrote it."""
    return type(method) is FunctionType and method.__code__.co_filename == "<string>"


def makes_plainly(kind: type) -> bool:
    """Whether calling a dataclass only stores its arguments."""
    init, fields = class_attribute(kind, "__init__"), dataclasses.fields(kind)
    hooks = ["__post_init__"] + ["__setattr__"] * (not kind.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    stores = all(
        field.default_factory is dataclasses.MISSING
        and not hasattr(type(class_attribute(kind, field.name)), "__set__")
        for field in fields
    )
    return is_generated(init) and stores and not is_written_in_python(kind, *hooks)


def is_key(value: Any) -> bool:
    return type(value) in (str, int, bool, type(None)) or (type(value) is tuple and all(map(is_key, value)))


def is_plain_atom(value: Any) -> bool:
    """Whether it holds no other object, and no operation on it runs a program's code."""
    kind = type(value)
    if kind in _ATOMS or is_numpy(value) or issubclass(kind, np.dtype):
        return True
    if issubclass(kind, type):
        return kind is type or owner_of_class(kind) in (Owner.JAX, Owner.PYTHON)
    return issubclass(kind, enum.Enum) and not any(
        type(each) is FunctionType and is_program_file(each.__code__.co_filename)
        for base in kind.__mro__
        for name, each in vars(base).items()
        if name.startswith("__")
    )


def is_immutable(value: Any) -> bool:
    """Whether no write that the interpreter allows can change it. It may hold something that can."""
    return is_array(now(value)) or is_plain_atom(now(value)) or type(now(value)) is tuple


def is_plain(value: Any) -> bool:
    """As `is_plain_atom`, through containers."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return all(map(is_plain, value))
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    return is_plain(list(value.items())) if kind is dict else is_plain_atom(value)


def parts_of(value: Any) -> tuple[Any, list[Any]] | None:
    """If it is a container: its keys, if any, and its items."""
    if type(value) is list or is_tuple(value):
        return None, list(value)
    if type(value) is dict and all(map(is_key, value)):
        return tuple(value), list(value.values())
    return (tuple(vars(value)), list(vars(value).values())) if is_record(value) else None


def rebuilt(kind: type, keys: Any, items: list[Any]) -> Any:
    """The inverse of `parts_of`."""
    if keys is None:
        return items if kind is list else tuple.__new__(kind, items)
    if kind is dict:
        return dict(zip(keys, items))
    made: object = object.__new__(kind)
    vars(made).update(zip(keys, items))
    return made
