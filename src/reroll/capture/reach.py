"""Finding what a function may call or read, without running any of it."""

import collections
import contextvars
import dis
import functools
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator, Set
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from reroll._jax.sandbox import JitFunction
from reroll.ir.source import nested_codes, per_code
from reroll.provenance import Owner, is_foundation, is_library_file, is_users, owner_of_class

_WIDEST = 32  # items of a container
_LEAVES = int, float, complex, str, bytes, type(None), np.ndarray, np.generic, jax.core.Tracer
# The names by which code gets at a variable that it does not name.
_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_ANY_ATTRIBUTE = _ANY_GLOBAL | {"getattr", "attrgetter", "vars", "__dict__"}

_UNTRACKED = dict, contextvars.ContextVar  # the collector may ignore them, whatever they lead to

_owner_of_class = functools.lru_cache(maxsize=1024)(owner_of_class)


def reachable(roots: Iterable[Any], most: int) -> Iterator[Any]:
    """Up to `most` objects, nearest first, by the usual routes. What is missed is merely not captured."""
    pending, seen = collections.deque(roots), dict[int, Any]()
    while pending and most:
        value = pending.popleft()
        if id(value) not in seen and not issubclass(type(value), _LEAVES):
            seen[id(value)], most = value, most - 1
            yield value
            pending += _parts(value)


def all_readable(root: Any, most: int) -> list[Any] | None:
    """Every object that the program's code could get to from `root`. None if over `most`, or unknown."""
    seen, names, modules = dict[int, Any](), set[str](), list[dict[str, Any]]()
    pending = [root]
    while pending:
        imported = set[str]()
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            if len(seen) == most or type(value) in weakref.ProxyTypes:
                return None
            seen[id(value)] = value
            if issubclass(type(value), ModuleType):
                modules += filter(is_users, [instance_dict(value)])
            elif type(value) is FunctionType and not is_library_file(value.__code__.co_filename):
                names |= (own := _names(value.__code__))
                if _imports(value.__code__):
                    imported |= own
                pending += _holders(_named(value.__globals__, own, _ANY_GLOBAL))
            pending += _holders(_referents(value))
        if imported:
            modules += _importable(imported)
        # A module may be passed to any of the functions.
        named = (value for module in modules for value in _named(module, names, _ANY_ATTRIBUTE))
        pending = [value for value in _holders(named) if id(value) not in seen]
    return list(seen.values())


def _named(scope: dict[str, Any], names: Set[str], wildcards: Set[str]) -> list[Any]:
    return [scope[name] for name in (names & scope.keys() if wildcards.isdisjoint(names) else scope)]


def _holders(values: Iterable[Any]) -> list[Any]:
    """Those that may lead to an object of the program's."""
    return [
        value
        for value in values
        if (
            value.dtype.hasobject
            if type(value) is np.ndarray
            else type(value) in _UNTRACKED or gc.is_tracked(value)
        )
        and not issubclass(type(value), jax.core.Tracer | jax.Array)
    ]


def _referents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    is_jit = kind is JitFunction or kind.__module__ == "reroll.api.jit"
    if is_jit and "__wrapped__" in instance_dict(value):  # and not its caches
        return [value.__wrapped__]
    if issubclass(kind, type):
        return _parts(value)
    if kind is np.ndarray:
        return value.flat
    if kind is contextvars.ContextVar:
        return *gc.get_referents(value), value.get(None)
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    return () if issubclass(kind, ModuleType) else gc.get_referents(value)


@per_code
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in nested_codes(code) for name in each.co_names)


def _importable(names: Set[str]) -> list[dict[str, Any]]:
    """The globals of each module of the user's, and of each library that has one of these names."""
    scopes = [(name, instance_dict(module)) for name, module in list(sys.modules.items())]
    return [
        scope for name, scope in scopes if is_users(scope) or (name in names and not is_foundation(scope))
    ]


@per_code
def _imports(code: CodeType) -> bool:
    has_statement = any(dis.opmap["IMPORT_NAME"] in each.co_code[::2] for each in nested_codes(code))
    return has_statement or not _names(code).isdisjoint({"import_module", "__import__", "modules"})


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return _parts_of_function(value)
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is JitFunction:
        return [vars(value).get("__wrapped__")]
    if issubclass(kind, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__]
    if kind is dict:
        return list(value.values()) if len(value) <= _WIDEST else ()
    if kind is list or issubclass(kind, tuple):
        return [kind, *(list if kind is list else tuple).__getitem__(value, slice(_WIDEST))]
    if issubclass(kind, type):
        return [*value.__bases__, *vars(value).values()] if _is_users(value) else ()
    if kind is ModuleType or not (callable(value) or _is_users(kind)):
        return ()
    if str(kind.__module__).partition(".")[0] == "numba":  # it must find no hook in the bytecode
        return ()
    return kind, *instance_dict(value).values()


def _is_users(kind: type) -> bool:
    return type(kind).__hash__ is type.__hash__ and _owner_of_class(kind) is Owner.USER


def instance_dict(value: Any) -> dict[str, Any]:
    """`vars(value)`, or nothing if only code of its class could tell."""
    found = next((vars(kind)["__dict__"] for kind in type(value).__mro__ if "__dict__" in vars(kind)), None)
    is_native = type(found) is GetSetDescriptorType or type(found) is MemberDescriptorType
    return found.__get__(value) if found is not None and is_native else {}


def _parts_of_function(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    yield vars(function).get("__wrapped__")
    code = function.__code__
    if is_library_file(code.co_filename):
        return
    yield from function.__defaults__ or ()
    names, scopes = _names(code) | {code.co_qualname.partition(".")[0]}, [function.__globals__]
    for scope in scopes:
        for value in [scope[name] for name in names if name in scope]:
            if type(value) is not ModuleType:
                yield value
            elif is_users(vars(value)) and all(vars(value) is not other for other in scopes):
                scopes.append(vars(value))
