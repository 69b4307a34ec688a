"""What may be called: Python's and NumPy's harmless functions, JAX, and what can be interpreted."""

import abc
import cmath
import collections
import dataclasses
import functools
import itertools
import math
import operator
import typing
from collections.abc import Callable
from types import FunctionType, MethodType, UnionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reroll._jax.sandbox import named_scope_around
from reroll.capture import arrays
from reroll.capture.attributes import AttributeLookup
from reroll.capture.native import Native
from reroll.capture.operators import OPERATORS, Operators
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.session import UNBOUND
from reroll.capture.values import (
    NUMBERS,
    Items,
    Method,
    Routine,
    class_attribute,
    is_array,
    is_from_jax,
    is_immutable,
    is_key,
    is_named_tuple,
    is_numpy,
    is_opaque,
    is_plain,
    is_record,
    is_simple_class,
    is_tuple,
    is_written_in_python,
    makes_plainly,
    now,
)
from reroll.provenance import Owner, owner_of_class, owner_of_file

# Harmless on plain data. Of NumPy's, none has an `out` among its first two parameters.
_NUMPY = """array asarray arange linspace zeros ones full eye zeros_like ones_like sum prod mean max min dot
    where stack concatenate cumsum reshape transpose shape ndim size sinc real imag dtype finfo iinfo
    issubdtype result_type isscalar any all allclose round clip interp outer diag roll flip tile repeat trace
    argmax argmin std var cross kron hstack vstack isclose identity diff cumprod polyval squeeze expand_dims
    tensordot searchsorted sort"""
_ON_DATA = [
    *(bool, int, float, complex, str, round, divmod, pow, range, operator.index),
    *(each for module in (math, cmath) for each in vars(module).values() if type(each) is type(len)),
    *(getattr(np, name) for name in _NUMPY.split()),
    *np.sctypeDict.values(),
    *(
        np.linalg.norm,
        np.linalg.inv,
        np.linalg.solve,
        np.linalg.matrix_power,
        np.linalg.cholesky,
        jnp.finfo,
        jnp.iinfo,
    ),
]
_ON_DATA_BY_ID = {id(each) for each in _ON_DATA}
_TAKE_THREE = (
    range,
    pow,
    np.full,
    np.arange,
    np.linspace,
    np.where,
    np.clip,
    np.interp,
    math.isclose,
    math.hypot,
)
_TAKE_KEYWORDS = (
    *(dict, zip, enumerate, sum, sorted, functools.partial, dataclasses.replace),
    *(itertools.product, itertools.combinations),
)
_READING_METHODS = frozenset(
    """item tolist astype reshape ravel flatten copy sum mean max min dot bit_length
    is_integer startswith endswith lower upper index count""".split()
)
_DEQUE_ENDS = {"append": 1, "appendleft": 1, "pop": 0, "popleft": 0}  # each with its number of arguments
_MOST_COMBINED = 1 << 22  # tuples from `product` or `combinations`


class ListIsShared(Refusal):
    """The loop appends to this list, which was taken to be constant."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__(Obstacle.LIST)
        self.items = items


class Caller:
    def __init__(self, ops: Operators, native: Native, interpret: Callable[..., Any]) -> None:
        self._ops, self._rec, self._state, self._native = ops, ops.rec, ops.state, native
        self._interpret, self.attributes = interpret, AttributeLookup(ops)
        rules: dict[Any, Callable[..., Any]] = {
            len: ops.length,
            abs: functools.partial(ops.unary, "abs"),
            list: lambda items=(): self._rec.made(ops.listed(items)),
            tuple: lambda items=(): items if type(now(items)) is tuple else tuple(ops.listed(items)),
            dict: self._dict,
            slice: slice,
            set: lambda items=(): ops.evaluate("{{*{}}}", list(map(ops.fixed, ops.listed(items)))),
            zip: self._zip,
            enumerate: self._enumerate,
            reversed: self._reversed,
            sum: self._sum,
            min: functools.partial(self._extreme, "min"),
            max: functools.partial(self._extreme, "max"),
            sorted: self._sorted,
            any: lambda items: any(map(ops.truth, ops.listed(items))),
            all: lambda items: all(map(ops.truth, ops.listed(items))),
            isinstance: self._isinstance,
            type: self._type,
            callable: lambda value: type(value) in (Routine, Method) or callable(self._known(value)),
            getattr: self._getattr,
            hasattr: lambda value, name: self.attributes.get(value, self._rec.fixed(name)) is not UNBOUND,
            functools.partial: self._partial,
            functools.reduce: self._reduce,
            itertools.product: functools.partial(self._combined, itertools.product),
            itertools.combinations: functools.partial(self._combined, itertools.combinations),
            itertools.pairwise: self._pairwise,
            dataclasses.replace: self._replace,
            typing.cast: lambda _, value: value,
            operator.neg: functools.partial(ops.unary, "neg"),
            operator.getitem: ops.item,
            **{getattr(operator, f"__{name}__"): functools.partial(ops.binary, name) for name in OPERATORS},
        }
        self._rules = {id(function): rule for function, rule in rules.items()}

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._rec.spend()
        kind = type(function)
        if kind is Routine:
            return function.invoke(*args, **kwargs)
        if kind is Method:
            return self._method(function, args, kwargs)
        if rule := self._rules.get(id(function)):
            if kwargs and function not in _TAKE_KEYWORDS:
                raise Refusal(Obstacle.CALL)
            return rule(*args, **kwargs)
        if self._native.knows(function):
            return self._native.call(function, args, kwargs)
        if id(function) in _ON_DATA_BY_ID or (
            kind is np.ufunc and vars(np).get(function.__name__) is function
        ):
            most = function.nin if kind is np.ufunc else 3 if function in _TAKE_THREE else 2
            return self._on_data(self._rec.code(function), args, kwargs, most)
        if scoped := named_scope_around(function):
            with jax.named_scope(scoped[0]):
                return self.call(scoped[1], *args, **kwargs)
        if kind is FunctionType and owner_of_file(function.__code__.co_filename) in (
            Owner.USER,
            Owner.LIBRARY,
        ):
            return self._interpret(function, args, kwargs)
        if kind is MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind is functools.partial:
            return self.call(function.func, *function.args, *args, **function.keywords | kwargs)
        if issubclass(kind, type):
            return self._construct(function, args, kwargs)
        if self._rec.is_made(function) and is_from_jax(function):  # such as the result of `jax.vjp`
            return self._native.run(function, args, kwargs, self._rec.fixed, transforms=True)
        if type(special := class_attribute(kind, "__call__")) is FunctionType:
            return self.call(special, function, *args, **kwargs)
        raise Refusal(Obstacle.CALL)

    def _on_data(self, function: str, args: Any, kwargs: dict[str, Any], most: int = 2, *first: Any) -> Any:
        if len(args) > most or "out" in kwargs or not all(map(str.isidentifier, kwargs)):
            raise Refusal(Obstacle.CALL)
        holes = ["{}"] * len(args) + [f"{name}={{}}" for name in kwargs]
        return self._ops.evaluate(f"{function}({', '.join(holes)})", *first, *args, *kwargs.values())

    def _construct(self, kind: type, args: Any, kwargs: Any) -> Any:
        if issubclass(kind, tuple) and is_named_tuple(kind):
            return kind(*args, **kwargs)
        if not is_simple_class(kind) or owner_of_class(kind) not in (Owner.USER, Owner.LIBRARY):
            raise Refusal(Obstacle.CALL)
        if dataclasses.is_dataclass(kind) and makes_plainly(kind):
            return self._rec.made(kind(*args, **kwargs))
        made = self._rec.made(object.__new__(kind))
        has_init = is_written_in_python(kind, "__init__") or args or kwargs
        if has_init and self.call(class_attribute(kind, "__init__"), made, *args, **kwargs) is not None:
            raise Refusal(Obstacle.CALL)
        return made

    # --- Methods ---

    def _method(self, method: Method, args: Any, kwargs: Any) -> Any:
        rec, ops, receiver, name = self._rec, self._ops, method.receiver, method.name
        if type(receiver) is arrays.Indexed or is_array(now(receiver)):
            return self._native.method(method, args, kwargs)
        if type(receiver) is list and name in ("append", "extend", "insert", "pop") and not kwargs:
            return self._change_list(receiver, name, args)
        if type(receiver) is collections.deque and _DEQUE_ENDS.get(name) == len(args) and not kwargs:
            ops.changes.allow(receiver)
            return getattr(receiver, name)(*args)
        if is_tuple(receiver) and name in ("_replace", "_asdict"):
            return rec.made(getattr(receiver, name)(*args, **kwargs))
        if type(now(receiver)) is dict:
            return self._dict_method(ops.opened(receiver), name, args, kwargs)
        if type(now(receiver)) is list and name == "copy" and not args:
            return rec.made(ops.listed(receiver))
        if name in _READING_METHODS:
            return self._on_data(f"{{}}.{name}", args, kwargs, 2 if name == "reshape" else 1, receiver)
        raise Refusal(Obstacle.CALL)

    def _change_list(self, items: list[Any], name: str, args: Any) -> Any:
        rec, growing = self._rec, self._state.growing_of(items)
        if name == "extend":
            args = [self._ops.listed(*args)]
        elif name != "append" and args:
            args = rec.fixed(args[0]), *args[1:]
        is_own = not growing and id(items) in rec.path.made
        if is_own or rec.is_changed(items) or (name == "pop" and not (growing and growing.site)):
            self._ops.changes.allow(items)
            return getattr(items, name)(*args)
        if not growing:
            raise (
                Refusal(Obstacle.WRITE)
                if rec.is_made(items) or rec.in_transformation
                else ListIsShared(items)
            )
        if name == "pop" or (name == "insert" and (type(args[0]) is not int or args[0] != 0)):
            raise self._state.refusal(growing)
        (given,) = args[1:] if name == "insert" else args
        for item in given if name == "extend" else [given]:
            self._state.append(growing, item, at_front=name == "insert")
        return None

    def _dict_method(self, mapping: dict[Any, Any], name: str, args: Any, kwargs: Any) -> Any:
        rec = self._rec
        if not all(map(is_key, mapping)) or (kwargs and name != "update"):
            raise Refusal(Obstacle.OBJECT)
        if name in ("keys", "values", "items") and not args:
            return rec.made(self._ops.view(mapping, name))
        if name == "copy" and not args:
            return rec.made(dict(mapping))
        if name == "update":
            is_lazy = len(args) == 1 and type(args[0]) is Items  # it may be reading this dict
            parts = ([[pair]] for pair in self._ops.each(args[0])) if is_lazy else [args]
            for new in itertools.chain((self._dict(*part) for part in parts), [kwargs]):
                self._ops.changes.allow(mapping, new)
                mapping.update(new)
            return None
        if name not in ("get", "pop", "setdefault") or not is_key(key := self._ops.fixed(args[0])):
            raise Refusal(Obstacle.CALL)
        if name == "pop":
            if id(mapping) not in rec.path.made or rec.is_changed(mapping):
                raise Refusal(Obstacle.WRITE)
            self._ops.removals[id(mapping)] += 1
        elif name == "setdefault" and key not in mapping:
            self._ops.written_key(mapping, args[0])
        return getattr(mapping, name)(key, *args[1:])

    # --- Built-in functions ---

    def _dict(self, given: Any = (), /, **named: Any) -> dict[Any, Any]:
        ops = self._ops
        pairs = ops.opened(given).items() if type(now(given)) is dict else map(ops.listed, ops.listed(given))
        pairs = [(ops.fixed(key), value) for key, value in pairs]
        if not all(is_key(key) for key, _ in pairs):
            raise Refusal(Obstacle.OBJECT)
        return self._rec.made(dict(pairs, **named))

    def _zip(self, *iterables: Any, strict: bool = False) -> Items:
        ops, every = self._ops, list(map(self._ops.items, iterables))
        lengths = [each.length for each in every]
        if ops.truth(strict) and not all(ops.truth(ops.binary("eq", lengths[0], n)) for n in lengths):
            raise Refusal(Obstacle.RAISES)
        length = ops.evaluate("min({}, default=0)", lengths, is_typed=True)
        return self._adapted(every, length, lambda at: tuple(each.at(at) for each in every))

    def _adapted(self, sources: list[Items], length: Any, at: Callable[[Any], Any]) -> Items:
        return self._rec.made(Items(length, at, lambda: all(each.is_intact() for each in sources)))

    def _pairwise(self, iterable: Any) -> Items:
        ops, items = self._ops, self._ops.items(iterable)
        if not ops.is_outer(iterable) and not is_array(iterable):  # Python reads each item only once
            raise Refusal(Obstacle.ITERABLE)
        length = ops.evaluate("max({} - 1, 0)", items.length, is_typed=True)
        return self._adapted([items], length, lambda at: (items.at(at), items.at(ops.binary("add", at, 1))))

    def _enumerate(self, iterable: Any, start: Any = 0) -> Items:
        ops, items = self._ops, self._ops.items(iterable)
        if type(now(start)) is not int:
            raise Refusal(Obstacle.ITERABLE)
        return self._adapted([items], items.length, lambda at: (ops.binary("add", at, start), items.at(at)))

    def _reversed(self, sequence: Any) -> Items:
        if type(sequence) in (Items, set, frozenset):
            raise Refusal(Obstacle.ITERABLE)
        ops, items = self._ops, self._ops.items(sequence)
        last = ops.binary("sub", items.length, 1)
        return self._adapted([items], items.length, lambda at: items.at(ops.binary("sub", last, at)))

    def _combined(self, combine: Any, *args: Any, **kwargs: Any) -> Items:
        ops, given = self._ops, [self._rec.fixed(arg) for arg in args]
        if not all(
            type(arg) in (range, int) or (type(arg) in (list, tuple) and ops.code(arg) and is_plain(arg))
            for arg in given
        ):
            raise Refusal(Obstacle.ITERABLE)
        rows = list(
            itertools.islice(
                combine(*given, **{k: self._rec.fixed(v) for k, v in kwargs.items()}), _MOST_COMBINED
            )
        )
        if len(rows) == _MOST_COMBINED or not all(
            ops.is_outer(tuple(arg)) for arg in given if type(arg) in (list, tuple)
        ):
            raise Refusal(Obstacle.TOO_BIG)
        return self._rec.made(Items(len(rows), lambda at: ops.item(rows, at)))

    def _sum(self, iterable: Any, /, start: Any = 0) -> Any:
        if isinstance(now(start), str | bytes):
            raise Refusal(Obstacle.RAISES)
        items = [start, *self._ops.listed(iterable)]
        leading = list(itertools.takewhile(lambda item: type(now(item)) in NUMBERS, items)) or [start]
        total = self._ops.evaluate("sum({}, {})", leading[1:], start) if leading[1:] else start
        return functools.reduce(functools.partial(self._ops.binary, "add"), items[len(leading) :], total)

    def add_to_sum(self, total: Any, item: Any, is_listed: bool) -> Any:
        """One step of `sum`, which adds Python's own floats more exactly than `+` does."""
        if is_listed and not is_immutable(item):  # the later items are made before it is added
            raise Refusal(Obstacle.OBJECT)
        if (
            {type(now(total)), type(now(item))} <= {int, bool}
            or type(now(item)) not in NUMBERS
            or is_array(now(total))
        ):
            return self._ops.binary("add", total, item)
        raise Refusal(Obstacle.CALL)

    def _extreme(self, name: str, /, *args: Any) -> Any:
        items = self._ops.listed(*args) if len(args) == 1 else list(args)
        if not all(type(now(item)) in NUMBERS or is_numpy(now(item)) for item in items):
            raise Refusal(Obstacle.OBJECT)
        return self._ops.evaluate(name + "({})", items)

    def _sorted(self, items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
        if key is not None:
            raise Refusal(Obstacle.CALL)
        return self._ops.evaluate("sorted({}, reverse={})", self._ops.listed(items), reverse)

    def _reduce(self, function: Any, iterable: Any, *start: Any) -> Any:
        return functools.reduce(functools.partial(self.call, function), self._ops.each(iterable), *start)

    def _partial(self, function: Any, /, *first: Any, **named: Any) -> Routine:
        if not (type(function) in (Routine, Method) or callable(self._known(function))):
            raise Refusal(Obstacle.RAISES)
        return self._rec.made(
            Routine(lambda *args, **kwargs: self.call(function, *first, *args, **named | kwargs))
        )

    def _replace(self, record: Any, /, **changes: Any) -> Any:
        if not is_record(record) or not makes_plainly(type(record)):
            raise Refusal(Obstacle.OBJECT)
        return self._rec.made(dataclasses.replace(record, **changes))

    def _getattr(self, value: Any, name: Any, default: Any = UNBOUND) -> Any:
        found = self.attributes.get(value, self._rec.fixed(name))
        if found is UNBOUND and default is UNBOUND:
            raise Refusal(Obstacle.RAISES)
        return default if found is UNBOUND else found

    def _known(self, value: Any) -> Any:
        """An object of the type that `value` has in Python."""
        if is_opaque(value):
            raise Refusal(Obstacle.OBJECT)
        return now(value)

    def _type(self, value: Any) -> type:
        if is_array(value := self._known(value)):  # each transformation has its own
            raise Refusal(Obstacle.OBJECT)
        return type(value)

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        if type(kinds) in (tuple, UnionType):
            return any(self._isinstance(value, kind) for kind in getattr(kinds, "__args__", kinds))
        value = self._known(value)
        is_plain_class = type(kinds) is type or kinds is jax.Array
        if not is_plain_class and not (type(kinds) is abc.ABCMeta and owner_of_class(kinds) is Owner.PYTHON):
            raise Refusal(Obstacle.OBJECT)
        if is_array(value):
            if kinds is not jax.Array and (type(kinds) is not type or owner_of_class(kinds) is Owner.JAX):
                raise Refusal(Obstacle.OBJECT)
        elif is_written_in_python(type(value), "__class__", "__getattribute__"):
            raise Refusal(Obstacle.OBJECT)
        return isinstance(value, kinds)
