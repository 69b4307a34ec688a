"""Python's lookup of attributes, with a property or any other code of a class interpreted as a call."""

import collections
import enum
import functools
import sys
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import jax.scipy
import numpy as np

from reroll._jax.sandbox import JitFunction
from reroll.capture import arrays
from reroll.capture.operators import Operators
from reroll.capture.reach import instance_dict
from reroll.capture.recorder import Register
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.session import UNBOUND
from reroll.capture.values import (
    At,
    Method,
    Routine,
    class_attribute,
    is_array,
    is_numpy,
    is_opaque,
    is_plain_atom,
    is_simple_class,
    is_tuple,
    is_written_in_python,
    now,
)
from reroll.provenance import Owner, is_jax_own, owner_of_class

_DATA = frozenset(
    """shape dtype ndim size T mT real imag itemsize nbytes start stop step name kind""".split()
)
_ARRAY_METHODS = frozenset(
    """all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum diagonal dot
    flatten max mean min prod ravel repeat reshape round sort squeeze std sum swapaxes take trace
    transpose var""".split()
)
_TupleField: Any = type(vars(Register)["name"])


class NotImported(Refusal):
    """JAX imports this module on first use, which must not happen while warnings are errors."""

    def __init__(self, package: ModuleType, name: str) -> None:
        super().__init__(Obstacle.OBJECT)
        self.load = functools.partial(getattr, package, name)


class AttributeLookup:
    def __init__(self, ops: Operators) -> None:
        self._ops, self._rec = ops, ops.rec

    def get(self, value: Any, name: str) -> Any:
        """`UNBOUND` if there is none."""
        held, kind = now(value), type(now(value))
        if is_array(held):
            if name in _ARRAY_METHODS or name == "at":
                return self._rec.made(At(self._ops.array(value)) if name == "at" else Method(value, name))
            if name not in _DATA:
                raise Refusal(Obstacle.OBJECT)
            return self._rec.run(getattr, self._ops.array(value), name, UNBOUND)
        if issubclass(kind, np.finfo | np.iinfo) and owner_of_class(kind) is not Owner.USER:
            return getattr(value, name, UNBOUND)
        if kind is arrays.Indexed and name in arrays.UPDATES:
            return self._rec.made(Method(value, name))
        if kind is ModuleType:
            if name in vars(value):
                return vars(value)[name]
            is_lazy = value is jax.scipy and name in value.__all__
            raise NotImported(value, name) if is_lazy else Refusal(Obstacle.OBJECT)
        if kind in (list, dict, tuple, slice, collections.deque) or (
            is_plain_atom(held) and not _is_declared(held)
        ):
            if (found := class_attribute(kind, name, UNBOUND)) is UNBOUND:
                return UNBOUND
            if name in ("shape", "dtype", "ndim", "size") or (name in _DATA and kind is slice):
                return getattr(held, name)
            if name in _DATA:
                return self._ops.evaluate(f"{{}}.{name}", value)
            if not callable(found):
                raise Refusal(Obstacle.OBJECT)
            return self._rec.made(Method(value, name))
        if is_opaque(value):
            raise Refusal(Obstacle.OBJECT)
        if issubclass(kind, type):
            return self._of_class(value, name)
        return self._of_instance(self._ops.opened(value), name)

    def _of_class(self, kind: type, name: str) -> Any:
        found = class_attribute(kind, name, UNBOUND)
        if name in ("__name__", "dtype") and is_plain_atom(kind):
            return getattr(kind, name, UNBOUND)
        if (
            found is UNBOUND
            or is_written_in_python(type(kind), "__getattribute__")
            or class_attribute(type(kind), name)
        ):
            raise Refusal(Obstacle.OBJECT)
        if type(found) is classmethod:
            return self._bound(found.__func__, kind)
        if type(found) is staticmethod:
            return found.__func__
        if type(found) is not FunctionType and class_attribute(type(found), "__get__"):
            raise Refusal(Obstacle.OBJECT)
        return found

    def _bound(self, function: Any, receiver: Any, is_pytree: bool = False) -> Routine:
        return Routine(functools.partial(self._rec.call, function, receiver), is_pytree=is_pytree)

    def _of_instance(self, value: Any, name: str) -> Any:
        kind = type(value)
        lookup = class_attribute(kind, "__getattribute__")
        is_module = _is_equinox_module(kind)
        if getattr(lookup, "__objclass__", None) not in (object, tuple, SimpleNamespace) and not is_module:
            raise Refusal(Obstacle.OBJECT)
        if name == "__class__" and not is_written_in_python(kind, name):
            return kind
        found, own = class_attribute(kind, name, UNBOUND), instance_dict(value)
        if type(found) is enum.property and found is vars(enum.Enum).get(name):
            return own[f"_{name}_"]
        if type(found) is property:
            return self._rec.call(found.fget, value)
        if type(found) in (MemberDescriptorType, _TupleField):
            return found.__get__(value)
        if name in own and not is_written_in_python(type(found), "__set__", "__delete__"):
            return own[name]
        if found is UNBOUND:
            fallback = self._ops.special(value, "__getattr__")
            return fallback(name) if fallback else UNBOUND
        if is_tuple(value) and name in ("_replace", "_asdict") and _is_generated(found):
            return self._rec.made(Method(value, name))
        if type(found) in (FunctionType, JitFunction):
            if is_module:
                getattr(value, name)  # making that pytree may warn
            return self._bound(found, value, is_pytree=is_module)
        if type(found) in (staticmethod, classmethod):
            return self._of_class(kind, name)
        if class_attribute(type(found), "__get__"):
            raise Refusal(Obstacle.OBJECT)
        return found

    def set(self, target: Any, name: str, value: Any) -> None:
        kind = type(target)
        is_plain_write = not is_written_in_python(kind, "__setattr__") and not is_jax_own(kind)
        if not is_plain_write or not (is_simple_class(kind) or kind is SimpleNamespace):
            raise Refusal(Obstacle.WRITE)
        if class_attribute(type(class_attribute(kind, name)), "__set__"):
            raise Refusal(Obstacle.WRITE)
        self._ops.changes.allow(target, [name])
        setattr(target, name, value)


def _is_equinox_module(kind: type) -> bool:
    """Whether only Equinox changes its lookup, which it does to make a pytree of each bound method."""
    module = getattr(sys.modules.get("equinox"), "Module", None)
    return [base for base in kind.__mro__ if "__getattribute__" in vars(base)] == [module, object]


def _is_generated(function: Any) -> bool:
    return getattr(function, "__module__", None) == "collections"


def _is_declared(value: Any) -> bool:
    """Whether it is a class or a member of an enum, whose attributes are a program's own."""
    return isinstance(value, type) or (not is_numpy(value) and bool(instance_dict(value)))
