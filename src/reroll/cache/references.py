"""Pickling that keeps identities: a result's structure may hold an argument's functions, or a sentinel."""

import copy
import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from reroll.cache.reachable import UnkeyableError

Reference = int | tuple[str, str]  # a position among the known objects, or a module and one of its globals


def dumps(value: Any, known: Sequence[Any]) -> bytes:
    positions = {id(item): position for position, item in enumerate(known)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Reference | None:
            if id(item) in positions:
                return positions[id(item)]
            is_copyable = type(item).__eq__ is not object.__eq__ or copy.copy(item) is item
            return None if is_copyable else _global_name(item)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(data: bytes, known: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Reference) -> Any:
            if isinstance(reference, int):
                return known[reference]
            return getattr(importlib.import_module(reference[0]), reference[1])

    return Unpickler(io.BytesIO(data)).load()


def _global_name(item: Any) -> tuple[str, str]:
    module = type(item).__module__
    for name, value in vars(sys.modules[module]).items():
        if value is item:
            return module, name
    raise UnkeyableError(f"its result holds a {type(item).__name__}, which no copy would be equal to")
