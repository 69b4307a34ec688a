"""What a traced function was called with, in a form that can be compared and shown later."""

import contextlib
import inspect
import reprlib
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

_REPR = reprlib.Repr()
_REPR.maxother = _REPR.maxstring = 60


@dataclass(frozen=True)
class Aspect:
    """A part of the arguments on which the compiled program depends."""

    role: Literal["shape", "static", "function"]
    name: str


@dataclass(frozen=True)
class Value:
    key: object  # equal where JAX would reuse the program
    text: str = field(compare=False)


def describe_arguments(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], static: Container[Any] | None
) -> dict[Aspect, Value]:
    """`static` holds positions and names. None means that, as in Equinox, all but arrays are static."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(fn).parameters.values()
        names = [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
    described: dict[Aspect, Value] = {}
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in given:
        name = key if isinstance(key, str) else names[key] if key < len(names) else f"argument {key}"
        if static is not None and key in static:
            described.update([_static(name, value)])
        else:
            described.update(_traced(name, value, arrays_only=static is None))
    return described


def _static(name: str, value: Any) -> tuple[Aspect, Value]:
    parts = value if isinstance(value, tuple) else (value,)
    if any(isinstance(part, Jaxpr | ClosedJaxpr) for part in parts):
        return Aspect("function", name), Value(object(), "a function")
    is_function = inspect.isroutine(value) or hasattr(value, "func")
    text = _REPR.repr(value)
    try:
        key: object = (text, hash(value))
    except TypeError:
        key = text
    return Aspect("function" if is_function else "static", name), Value(key, text)


def _traced(name: str, tree: Any, arrays_only: bool) -> Iterator[tuple[Aspect, Value]]:
    leaves, structure = jax.tree.flatten_with_path(tree)
    for path, leaf in leaves:
        where = name + jax.tree_util.keystr(path)
        if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
            text = f"{leaf.dtype}{list(leaf.shape)}"
            yield Aspect("shape", where), Value(text, text)
        elif arrays_only:
            yield _static(where, leaf)
    paths = tuple(path for path, _ in leaves)
    last = f" up to {name}{jax.tree_util.keystr(paths[-1])}" if paths else ""
    yield Aspect("shape", name + " (as a tree)"), Value(hash(paths), f"{len(paths)} leaves{last}")
    # What a custom node keeps beside its leaves is static, such as the static fields of a dataclass.
    if fields := list(_static_fields(structure)):
        yield _static(name, fields[0] if len(fields) == 1 else tuple(fields))


def _static_fields(structure: Any) -> Iterator[Any]:
    pending = [structure]
    while pending:
        node = pending.pop()
        pending += node.children()
        if (data := node.node_data()) and data[0] is not dict and data[1] is not None:
            yield data[1]
