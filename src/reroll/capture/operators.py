"""Operators, subscripts and iteration, on each kind of value. Whatever is not listed is refused."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from reroll.capture import arrays
from reroll.capture.carrier import Carrier, Growing
from reroll.capture.changes import LONGEST_CARRIED, Changes
from reroll.capture.hooks import DEEPEST_TAIL
from reroll.capture.recorder import PathRecorder
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.values import (
    NUMBERS,
    At,
    Host,
    Internal,
    Items,
    Method,
    Routine,
    class_attribute,
    is_array,
    is_key,
    is_numpy,
    is_opaque,
    is_plain,
    is_plain_atom,
    is_record,
    is_tuple,
    is_written_in_python,
    now,
    rebuilt,
)

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_SIGNS = {"neg": "-", "pos": "+", "invert": "~"}
_COLLECTIONS = list, dict, set, frozenset, collections.deque
_LONGEST_UNROLLED = 4096


class Operators:
    def __init__(self, rec: PathRecorder, state: Carrier, changes: Changes) -> None:
        self.rec, self.state, self.changes = rec, state, changes
        self.removals = collections.Counter[int]()  # of keys, by the id of the dict

    # --- Python values ---

    def code(self, value: Any) -> str | None:
        """An expression for plain data, which may vary. None for anything else."""
        kind = type(value)
        if kind is Host:
            if type(value.value) in (list, dict) or isinstance(value.value, tuple):
                return (
                    value.name if self.rec.guard(f"{self.rec.code(self._is_settled)}({value.name})") else None
                )
            return None if is_array(value.value) else value.name
        if id(value) in self.rec.lists:
            return None
        if is_plain_atom(value) or (kind in (set, frozenset) and is_plain(value)):
            return self.rec.code(value)
        if kind is dict and all(map(is_key, value)):
            values = self.code(list(value.values()))
            return values and f"dict(zip({self.rec.code(tuple(value))}, {values}))"
        if kind not in (tuple, list, slice):
            return None
        items = (value.start, value.stop, value.step) if kind is slice else value
        if all(map(is_plain_atom, items)) and (kind is not list or not self.rec.is_made(value)):
            return self.rec.code(value)
        codes = list(map(self.code, items))
        inner = "".join(f"{code}, " for code in codes)
        return (
            None if None in codes else {tuple: "({})", list: "[{}]", slice: "slice({})"}[kind].format(inner)
        )

    def _is_settled(self, value: Any) -> bool:
        """Whether it is plain data, and holds nothing that has changed only for the interpreter."""
        lists, changed = self.rec.lists, self.rec.changed
        parts = map(id, _mutable_parts(value, set())) if lists or changed else ()
        return is_plain(value) and not any(part in lists or part in changed for part in parts)

    def varies(self, value: Any) -> bool:
        if type(value) is slice:
            value = value.start, value.stop, value.step
        items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
        return type(value) is Host or any(map(self.varies, items))

    def evaluate(self, template: str, *operands: Any, **how: bool) -> Any:
        """`template`, which must be harmless on plain data, of these operands."""
        codes = list(map(self.code, operands))
        if None in codes:
            growing = next(filter(None, map(self.state.growing_of, operands)), None)
            raise self.state.refusal(growing) if growing else Refusal(Obstacle.OBJECT)
        if any(map(self.varies, operands)):
            result = self.rec.compute(template.format(*codes), **how)
            held = [*_mutable_parts(now(result), set())] if type(now(result)) in (list, dict, tuple) else []
            if any(map(self.rec.is_made, held)):  # all iterations would share that array
                raise Refusal(Obstacle.OBJECT)
            inner = [part for part in held if part is not now(result)]
            if _has_container(inner) and _has_container(_mutable_parts(operands, set())):
                raise Refusal(Obstacle.OBJECT)  # it may be a copy that the operands' code has made
            return result
        names = {f"x{at}": operand for at, operand in enumerate(operands)}
        return self.adopted(eval(template.format(*names), self.rec.names, names), operands)

    def adopted(self, result: Any, operands: Any) -> Any:
        """`result`, with each of its mutable parts noted as new unless `operands` hold it."""
        known: set[int] = set()
        for value in _mutable_parts(operands, known):
            known.add(id(value))
        for value in _mutable_parts(result, known):
            self.rec.made(value)
        return result

    def opened(self, value: Any) -> Any:
        """A container that varies as a whole, as one whose items vary."""
        rec, held = self.rec, now(value)
        if type(value) is not Host or not (type(held) in (list, dict) or is_tuple(held)):
            return value
        if type(held) is dict and not all(map(is_key, held)):
            raise Refusal(Obstacle.OBJECT)
        rec.spend(len(held))
        keys = tuple(held) if type(held) is dict else None
        rec.guard(
            f"len({value.name}) == {len(held)}"
            if keys is None
            else f"repr([*{value.name}]) == {repr([*keys])!r}"
        )
        items = [rec.compute(f"{value.name}[{rec.code(key)}]") for key in keys or range(len(held))]
        made = rebuilt(type(held), keys, items)
        return made if type(made) is tuple and not made else rec.identify(made, value)

    def array(self, value: Any) -> Any:
        return self.rec.lifted(value) if is_array(now(value)) else value

    # --- Operators ---

    def special(self, value: Any, name: str) -> Callable[..., Any] | None:
        """The method of a program's own class."""
        if is_opaque(value):
            raise Refusal(Obstacle.OBJECT)
        if type(value) is Host or is_array(value) or not is_written_in_python(type(value), name):
            return None
        return functools.partial(self.rec.call, class_attribute(type(value), name), value)

    def binary(self, name: str, left: Any, right: Any, in_place: bool = False) -> Any:
        rec, both = self.rec, (now(left), now(right))
        if not all(
            is_array(each) or is_plain_atom(each) or type(each) in (tuple, list, dict) for each in both
        ):
            return self._overloaded(name, left, right, in_place)
        if in_place and type(both[0]) in (np.ndarray, list, dict):
            # An array's reflected sum comes before a list's own `+=`.
            if type(left) is not list or name != "add" or is_array(both[1]) or is_numpy(both[1]):
                raise Refusal(Obstacle.WRITE)
            rec.call(Method(left, "extend"), right)
            return left
        if any(map(is_array, both)):
            if not all(is_array(each) or is_plain_atom(each) for each in both):
                raise Refusal(Obstacle.OBJECT)
            is_exponent = name == "pow" and not is_array(both[1])
            right = (arrays.as_exponent if is_exponent else arrays.traced)(rec, right)
            return rec.run(getattr(operator, f"__{name}__"), arrays.traced(rec, left), right)
        kinds = set(map(type, both))
        if name in ("add", "mul") and kinds & {tuple, list} and kinds <= {tuple, list, int}:
            left, right = (rec.fixed(self.sequence(each)) for each in (left, right))
            result = getattr(operator, name)(left, right)
            return rec.made(result) if type(result) is list else result
        is_number = all(type(each) in (int, float) for each in both)
        is_typed = is_number and (name in ("add", "sub", "mul", "truediv") or name in _COMPARISONS)
        is_total = name in ("add", "sub", "mul") and is_number and type(both[0]) is type(both[1])
        return self.evaluate(
            f"{{}} {OPERATORS[name]} {{}}", left, right, is_typed=is_typed, is_optional=is_total
        )

    def sequence(self, value: Any) -> Any:
        if growing := self.state.growing_of(value):
            raise self.state.refusal(growing)
        return self.opened(value)

    def _overloaded(self, name: str, left: Any, right: Any, in_place: bool) -> Any:
        kinds = type(left), type(right)
        attempts = [(left, f"__i{name}__", right)] * in_place + [(left, f"__{name}__", right)]
        if in_place and class_attribute(kinds[0], f"__i{name}__") and not self.special(left, f"__i{name}__"):
            raise Refusal(Obstacle.WRITE)  # it is inherited from a built-in type
        is_polite = (type(now(left)) in NUMBERS and not issubclass(kinds[1], tuple(NUMBERS))) or (
            is_array(now(left)) and self._is_no_array(right)
        )
        if is_polite or (self.special(left, f"__{name}__") and kinds[0] is not kinds[1]):
            attempts += [] if name in _COMPARISONS else [(right, f"__r{name}__", left)]
        if kinds[0] is kinds[1] or not issubclass(kinds[1], kinds[0]):
            for receiver, method, other in attempts:
                if (special := self.special(receiver, method)) and (
                    result := special(other)
                ) is not NotImplemented:
                    return result
        raise Refusal(Obstacle.OBJECT)

    @staticmethod
    def _is_no_array(value: Any) -> bool:
        hooks = "__jax_array__", "__getattr__", "__getattribute__"
        return type(value).__bases__ == (object,) and not is_written_in_python(type(value), *hooks)

    def unary(self, name: str, value: Any) -> Any:
        if is_array(now(value)):
            return self.rec.run(getattr(operator, name), self.array(value))
        if special := self.special(value, f"__{name}__"):
            return special()
        return self.evaluate("abs({})" if name == "abs" else _SIGNS[name] + "{}", value)

    def truth(self, value: Any) -> bool:
        if type(value) is Host and not is_array(value.value):
            return self.rec.guard(value.name)
        if growing := self.state.growing_of(value):
            return self.truth(self.state.length(growing))
        is_known = type(value) in _COLLECTIONS or is_tuple(value) or is_plain_atom(value)
        if is_known and not is_written_in_python(type(value), "__bool__"):
            return bool(value)
        if type(value) is Routine:
            return True
        if special := self.special(value, "__bool__"):
            if type(now(result := special())) is bool:
                return self.truth(result)
        elif class_attribute(type(value), "__bool__") is None and not is_array(now(value)):
            return class_attribute(type(value), "__len__") is None or self.truth(self.length(value))
        raise Refusal(Obstacle.OBJECT)

    def identical(self, left: Any, right: Any) -> Any:
        if any(is_opaque(each) and type(each) is not Routine for each in (left, right)):
            raise Refusal(Obstacle.OBJECT)
        for one, other in ((left, right), (right, left)):
            if type(one) is Host and type(other) is bool and type(one.value) is bool:
                return self.binary("eq", one, other)
            if other is None or other is ... or type(other) in (bool, ModuleType, object):
                return one is other
            is_class = is_plain_atom(other) and isinstance(other, type)
            if (is_class or type(other) is FunctionType) and type(
                one
            ) is not Routine:  # that may stand for it
                return one is other
        if any(
            issubclass(type(each), Host | Routine | tuple) or self.rec.is_made(each) for each in (left, right)
        ):
            raise Refusal(Obstacle.OBJECT)
        if any(type(each) in NUMBERS or type(each) is str for each in (left, right)):
            raise Refusal(Obstacle.OBJECT)
        return left is right

    def contains(self, container: Any, item: Any) -> Any:
        if special := self.special(container, "__contains__"):
            return self.truth(special(item))
        if type(container) is dict and all(map(is_key, container)):
            container = frozenset(container)
        return self.evaluate("{} in {}", item, container)

    # --- Subscripts ---

    def _indexed(self, array: Any, index: Any) -> arrays.Indexed:
        index = self.opened(index) if type(now(index)) is tuple else index
        parts = list(index) if type(index) is tuple else [index]
        for part in parts:
            ends = (part.start, part.stop, part.step) if type(part) is slice else (part,)
            is_table = type(part) is list and not self.varies(part) and self.code(part)
            if not is_table and not all(is_array(now(end)) or is_plain_atom(now(end)) for end in ends):
                raise Refusal(Obstacle.OBJECT)
        return arrays.Indexed(self.rec, array, parts)

    def is_outer(self, container: Any) -> bool:
        """Whether it and all that it holds were there before the loop."""
        if isinstance(container, tuple):
            return all(map(self.is_outer, container))
        if isinstance(container, jax.core.Tracer):  # it may be that of a transformation in the body
            return self.rec.sandbox.is_outer(container)
        return not issubclass(type(container), Internal) and not self.rec.is_made(container)

    def item(self, container: Any, index: Any) -> Any:
        rec, kind = self.rec, type(now(container))
        if is_array(now(container)):
            return self._indexed(self.array(container), index).read()
        if kind is At:
            return rec.made(self._indexed(container.array, index))
        if growing := self.state.growing_of(container):
            return self._slice(growing, index) if type(index) is slice else self.state.item(growing, index)
        if kind is collections.deque and type(index) is not slice:
            return self.item(list(container), self.fixed(index))
        if special := self.special(container, "__getitem__"):
            return special(index)
        if issubclass(kind, type):
            raise Refusal(Obstacle.OBJECT)
        if kind not in (list, dict) and not is_tuple(now(container)):
            return self.evaluate("{}[{}]", container, index)
        if (at := self.code(index)) is None or (kind is dict and not _has_plain_keys(now(container))):
            raise Refusal(Obstacle.OBJECT)
        if type(container) is Host or (self.varies(index) and self.is_outer(container)):
            return rec.compute(f"{rec.code(container)}[{at}]")
        result = container[self.fixed(index)]
        return rec.made(result) if type(index) is slice and kind is list else result

    def _slice(self, growing: Growing, index: slice) -> list[Any]:
        positions = self.evaluate("range({})[{}]", self.state.length(growing), index)
        if (count := self.rec.fixed(self.length(positions))) > DEEPEST_TAIL:
            raise self.state.refusal(growing)
        return self.rec.made([self.state.item(growing, self.item(positions, at)) for at in range(count)])

    def fixed(self, index: Any) -> Any:
        if type(index) is slice:
            return slice(*map(self.fixed, (index.start, index.stop, index.step)))
        index = self.opened(index)
        return tuple(map(self.fixed, index)) if type(index) is tuple else self.rec.fixed(index)

    def set_item(self, container: Any, index: Any, value: Any) -> None:
        rec, growing = self.rec, self.state.growing_of(container)
        if growing and growing.positions is not None:
            return self.state.put(growing, index, value)
        if type(container) not in (list, dict):
            raise Refusal(Obstacle.WRITE)
        is_unknown = id(container) not in rec.path.made and not rec.is_changed(container)
        if (
            is_unknown
            and type(container) is list
            and (type(index) is Host or len(container) > LONGEST_CARRIED)
        ):
            raise self.changes.as_filled(container)
        container[self.written_key(container, index)] = value

    def written_key(self, container: Any, key: Any) -> Any:
        """`key` as a plain one, if the iteration may write there."""
        is_own = id(container) in self.rec.path.made and not self.rec.is_changed(container)
        would_be_paths = type(container) is dict and not is_own and self.varies(key)
        if would_be_paths or not is_key(key := self.fixed(key)):
            raise Refusal(Obstacle.WRITE)
        self.changes.allow(container, [key])
        return key

    # --- Iteration ---

    def length(self, value: Any) -> Any:
        if growing := self.state.growing_of(value):
            return self.state.length(growing)
        if special := self.special(value, "__len__"):
            if type(now(length := special())) is not int or self.truth(self.binary("lt", length, 0)):
                raise Refusal(Obstacle.OBJECT)
            return length
        held = now(value)
        if not (is_array(held) or type(held) in _COLLECTIONS or is_tuple(held) or is_plain_atom(held)):
            raise Refusal(Obstacle.OBJECT)
        if type(value) is Host and not is_array(held) and type(held) is not np.ndarray:
            return self.rec.compute(f"len({value.name})", is_optional=type(held) is not range, is_typed=True)
        return len(held)

    def items(self, value: Any) -> Items:
        """What iterating gives."""
        rec = self.rec
        if type(value) is Items:
            if value.is_spent or id(value) not in rec.path.made:
                raise Refusal(Obstacle.ITERABLE)
            value.is_spent = True
            return value
        # The order of a set depends on just how Python builds it.
        if type(value) is set and len(value) > 1 and rec.is_made(value):
            raise Refusal(Obstacle.ITERABLE)
        if type(now(value)) in (dict, set, frozenset):
            return self.view(self.opened(value), "keys")
        if type(value) is collections.deque:
            return self._checked(value, len(value), functools.partial(_still_runs, iter(value)))
        held = now(value)
        if growing := self.state.growing_of(value):
            raise self.state.refusal(growing)
        if type(value) is range:
            return Items(len(value), lambda at: self._nth(value, at))
        if not (is_array(held) or is_tuple(held) or type(held) in (list, range, np.ndarray, str)):
            raise Refusal(Obstacle.ITERABLE)
        length = self.length(value)

        def is_intact() -> bool:
            return type(value) is not list or (len(value) == length and id(value) not in rec.lists)

        return self._checked(value, length, is_intact)

    def _checked(self, sequence: Any, length: Any, is_intact: Callable[[], bool]) -> Items:
        def at(index: Any) -> Any:
            if not is_intact():
                raise Refusal(Obstacle.ITERABLE)
            return self.item(sequence, index)

        return Items(length, at, is_intact)

    def view(self, collection: Any, part: str) -> Items:
        """A dict's "keys", "values" or "items", or a set's members. Meanwhile no key may come or go."""
        contents = operator.methodcaller(part) if part != "keys" else iter
        if not self.rec.is_made(collection):
            return self._checked(tuple(contents(collection)), len(collection), lambda: True)
        keys, removals = tuple(collection), self.removals[id(collection)]

        def is_intact() -> bool:
            return len(collection) == len(keys) and self.removals[id(collection)] == removals

        def at(index: Any) -> Any:
            if not is_intact():
                raise Refusal(Obstacle.ITERABLE)
            if part == "keys":
                return self.item(keys, index)
            return self.item(tuple(contents(collection)), index)

        return Items(len(keys), at, is_intact)

    def _nth(self, numbers: range, at: Any) -> Any:
        if type(at) is not Host:
            return numbers[at]
        scaled = at if numbers.step == 1 else self.binary("mul", at, numbers.step)
        return self.binary("add", scaled, numbers.start) if numbers.start else scaled

    def listed(self, value: Any) -> list[Any]:
        return list(self.each(value))

    def each(self, value: Any) -> Iterator[Any]:
        items = self.items(value)
        if (length := self.rec.fixed(items.length)) > _LONGEST_UNROLLED:
            raise Refusal(Obstacle.TOO_BIG)
        yield from map(items.at, range(length))
        if not items.is_intact():
            raise Refusal(Obstacle.ITERABLE)


def _still_runs(iterator: Iterator[Any]) -> bool:
    """That of a deque does not, once the deque has changed."""
    try:
        next(iterator, None)
    except RuntimeError:
        return False
    return True


def _has_container(parts: Iterable[Any]) -> bool:
    return any(type(part) in (list, dict) for part in parts)


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return all(is_key(key) or is_plain_atom(key) for key in mapping)


def _mutable_parts(value: Any, skipped: set[int]) -> Any:
    pending = [value]
    while pending:
        value = pending.pop()
        kind = type(value)
        if issubclass(kind, tuple):
            pending += tuple.__iter__(value)
        elif id(value) not in skipped and kind is not Host and not is_array(value):
            if kind is not np.ndarray and is_plain_atom(value):
                continue
            yield value
            pending += value if kind is list else value.values() if kind is dict else ()
            pending += vars(value).values() if is_record(value) else ()
