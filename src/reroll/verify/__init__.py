"""Translation validation: run the traced and the emitted jaxpr on symbols, and require the same results.

It shares no code and no table with the passes, and sees nothing but the two programs.
"""

import dataclasses
import dis
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Literal

from reroll import _jax
from reroll._jax.primitives import P
from reroll.errors import CheckError
from reroll.verify.pending import postponable
from reroll.verify.rules import CALLS, HARMLESS, Algebra, SymbolRule, map_rows_p
from reroll.verify.values import Symbol

_BODIES = {
    **{primitive: (key,) for primitive, key in CALLS.items()},
    P.scan: ("jaxpr",),
    map_rows_p: ("jaxpr",),
    P.while_: ("cond_jaxpr", "body_jaxpr"),
    P.cond: ("branches",),
}
_EXACT_PARAMS = HARMLESS - {P.gather}  # which hold no floats or closures, so that `==` compares them
_SCATTERS = P("scatter scatter_add scatter_max scatter_min scatter_mul scatter_sub")
# Those whose equations repeat exactly. A `jit` is known by its body, which compares by identity.
_QUICK = _EXACT_PARAMS - _SCATTERS - {P.slice, P.pad} | {P.jit}
_ON_HOST = int, float, np.ndarray, np.generic
_LARGEST_READ = 1 << 16  # bytes; a larger constant of the traced program is known only by its address


def verify_rewrite(traced: ClosedJaxpr, emitted: ClosedJaxpr, reorder_sums: bool, hints: bool = True) -> None:
    """Raise `CheckError` unless both have equal results, and the same effects in the same order.

    `hints` says that only `emitted` has the scopes by which the loop pass marks what it made.
    """
    if _signature(traced) != _signature(emitted):
        raise CheckError("the results have other types")
    _verify_values(traced, emitted, reorder_sums, hints)


@postponable
def _verify_values(traced: ClosedJaxpr, emitted: ClosedJaxpr, reorder_sums: bool, hints: bool) -> None:
    try:
        _Validator(reorder_sums, hints).compare(traced, emitted, opens_all=False)
    except CheckError:  # a call that both programs make may also have been inlined somewhere
        _Validator(reorder_sums, hints).compare(traced, emitted, opens_all=True)


def _signature(jaxpr: ClosedJaxpr) -> list[Any]:
    return [
        aval.strip_weak_type() if _is_array(aval) else aval for aval in (*jaxpr.in_avals, *jaxpr.out_avals)
    ]


def _is_hinted(eqn: JaxprEqn) -> bool:
    """Whether the emitter made `eqn` to stand for many. Going through it row by row is right either way."""
    return any(scope.name == "<rolled>" for scope in eqn.source_info.name_stack.stack[-1:])


def _is_array(aval: Any) -> bool:
    return type(aval) is jax.core.ShapedArray and all(type(size) is int for size in aval.shape)


def _size(aval: Any) -> int:
    return math.prod(aval.shape) if _is_array(aval) else 1


@dataclass(eq=False, slots=True)
class _EqnClass:
    """All the equations that apply one function to operands of the same types."""

    eqn: JaxprEqn
    bodies: list["_ReadBody"]
    sizes: list[int]
    harmless: bool
    hinted: bool
    rule: SymbolRule | None = None
    results: dict[tuple[Symbol, ...], Sequence[Symbol]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _ReadBody:
    """Operands are numbered variables, or the values of constants."""

    inputs: list[Any]  # their types
    steps: list[tuple[_EqnClass, tuple[Any, ...], range]]
    outputs: tuple[Any, ...]
    harmless: bool


def _nested(body: _ReadBody, closed: set[_EqnClass], seen: set[_EqnClass]) -> Iterator[_EqnClass]:
    """The operations in `body` that have bodies, and those inside the ones that are not `closed`."""
    for op, _, _ in body.steps:
        if op.bodies and op not in seen:
            seen.add(op)
            yield op
            if op not in closed:
                for inner in op.bodies:
                    yield from _nested(inner, closed, seen)


class _Validator:
    def __init__(self, reorder_sums: bool, hints: bool) -> None:
        self.algebra, self._hints = Algebra(reorder_sums), hints
        self.is_traced = True  # which of the two programs it is at
        self.depth = 0  # of the loops whose bodies are being run on placeholders
        self.effects = self.algebra.empty  # stands for all effects so far
        self._types: dict[int, tuple[Hashable, Any]] = {}
        self._ops: dict[Hashable, _EqnClass] = {}
        self._quick: dict[Hashable, _EqnClass] = {}  # by the ids of types, which the two programs keep alive
        self._bodies: dict[Hashable, _ReadBody] = {}
        self._by_id: dict[int, tuple[_ReadBody, Any]] = {}
        self._constants: dict[Hashable, Symbol] = {}
        self._traced: set[Symbol] = set()  # what it ran that is not known to be harmless
        self._keys = ParameterKeys(self._body)

    def compare(self, traced: ClosedJaxpr, emitted: ClosedJaxpr, opens_all: bool) -> None:
        before = self._read(traced)
        self.is_traced = False
        after = self._read(emitted)
        # A call or a loop that both programs have is just a function, however large its body.
        old = set(_nested(before, set(), set()))
        shared = set() if opens_all else old.intersection(_nested(after, old, set()))
        for op in {*old, *_nested(after, set(), set())}:
            if op not in shared or op.hinted or op.eqn.params.get("name") == "_roll_static":
                op.rule = self._opened(op)
        inputs = [self.algebra.term(_size(aval), "input", at) for at, aval in enumerate(before.inputs)]
        outcomes = []
        for self.is_traced, body in ((True, before), (False, after)):
            self.algebra.seals, self.effects = self.is_traced, self.algebra.empty
            outcomes.append((self._run(body, inputs), self.effects))
        (expected, expected_effects), (results, effects) = outcomes
        if effects is not expected_effects:
            raise CheckError("the effects differ, or their order does")
        for at, (result, wanted) in enumerate(zip(results, expected)):
            if result is not wanted:
                raise CheckError(f"result {at} differs from what was traced")

    # --- Reading ---

    def _type(self, aval: Any) -> Hashable:
        if (known := self._types.get(id(aval))) is None:
            kind = f"{aval.dtype}{aval.shape}" if type(aval) is jax.core.ShapedArray else aval
            known = self._types[id(aval)] = kind, aval
        return known[0]

    def _literal(self, atom: Any) -> Symbol:
        aval, value = atom.aval, atom.val
        if not isinstance(value, _ON_HOST) or aval.shape or not isinstance(aval.dtype, np.dtype):
            return self._constant(aval, value)
        raw = np.asarray(value, aval.dtype).tobytes()
        return self.algebra.filled(int.from_bytes(raw, "little"), 1) if raw else self._constant(aval, value)

    def _constant(self, aval: Any, value: Any) -> Symbol:
        is_plain = _is_array(aval) and isinstance(aval.dtype, np.dtype) and aval.dtype.itemsize
        is_large = is_plain and aval.size * aval.dtype.itemsize > _LARGEST_READ
        on_device = isinstance(value, jax.Array) and (isinstance(value, jax.core.Tracer) or value.committed)
        if not is_plain or on_device or (is_large and isinstance(value, jax.Array)):
            is_void = getattr(aval, "dtype", None) == jax.dtypes.float0
            return self.algebra.term(_size(aval), "object", self._type(aval), is_void or id(value))
        array = np.asarray(value, aval.dtype)
        key = (
            self._type(aval),
            (np.asarray(value).ctypes.data, array.strides) if is_large else array.tobytes(),
        )
        if key not in self._constants:
            if is_large and self.is_traced:
                self._constants[key] = Symbol(array.size)
            else:
                raw, width = array.tobytes(), array.itemsize
                bits = [int.from_bytes(raw[at : at + width], "little") for at in range(0, len(raw), width)]
                self._constants[key] = self.algebra.constant(bits)
        return self._constants[key]

    def _read(self, jaxpr: Any) -> _ReadBody:
        closed = _jax.as_closed(jaxpr)
        inputs, constant, literal = closed.jaxpr.invars, self._constant, self._literal
        names: dict[Any, Any] = {var: at for at, var in enumerate(inputs)}
        names |= {var: constant(var.aval, value) for var, value in zip(closed.jaxpr.constvars, closed.consts)}

        def operands(atoms: Sequence[Any]) -> tuple[Any, ...]:
            return tuple([literal(x) if type(x) is Literal else names[x] for x in atoms])

        steps, count = [], len(inputs)
        for eqn in closed.jaxpr.eqns:
            steps.append((self._op(eqn), operands(eqn.invars), range(count, count + len(eqn.outvars))))
            for var in eqn.outvars:
                names[var], count = count, count + 1
        harmless = all(op.harmless for op, _, _ in steps)
        return _ReadBody([var.aval for var in inputs], steps, operands(closed.jaxpr.outvars), harmless)

    def _body(self, jaxpr: Any) -> _ReadBody:
        """One object for all bodies that are spelled the same."""
        if id(jaxpr) not in self._by_id:
            body = self._read(jaxpr)
            key = *map(self._type, body.inputs), tuple(body.steps), body.outputs
            self._by_id[id(jaxpr)] = self._bodies.setdefault(key, body), jaxpr
        return self._by_id[id(jaxpr)][0]

    def _op(self, eqn: JaxprEqn) -> _EqnClass:
        primitive, params = eqn.primitive, eqn.params
        if primitive not in _QUICK or not self.is_traced:
            return self._classify(eqn)
        key = primitive, eqn.ctx, *params.items(), *[id(atom.aval) for atom in eqn.invars + eqn.outvars]
        return self._quick.get(key) or self._quick.setdefault(key, self._classify(eqn))

    def _classify(self, eqn: JaxprEqn) -> _EqnClass:
        primitive, params, bodies = eqn.primitive, eqn.params, list[_ReadBody]()
        for param in _BODIES.get(primitive, ()):
            bodies += map(self._body, params[param] if primitive is P.cond else [params[param]])
        if primitive in CALLS:
            spelling: Hashable = (
                *bodies,
                primitive is P.custom_vmap_call,
                params.get("name") == "_roll_static",
            )
        elif primitive in _EXACT_PARAMS and "update_jaxpr" not in params:
            spelling = frozenset(params.items())
        else:
            spelling = frozenset([(key, self._keys.of(value)) for key, value in params.items()])
        atoms = eqn.invars + eqn.outvars
        hinted = self._hints and not self.is_traced and _is_hinted(eqn)
        key = (
            primitive in CALLS or eqn.primitive,
            eqn.ctx,
            hinted,
            spelling,
            *[self._type(atom.aval) for atom in atoms],
        )
        if (op := self._ops.get(key)) is None:
            avals: list[Any] = [atom.aval for atom in atoms]
            arrays = all(map(_is_array, avals))
            # Only threefry keys give the same numbers under `vmap`. Wrapping bits draws none.
            alike = arrays and all(isinstance(a.dtype, np.dtype) or str(a.dtype) == "key<fry>" for a in avals)
            harmless = (alike or (arrays and primitive is P.random_wrap)) and not eqn.effects
            if bodies:
                harmless = (
                    harmless
                    and primitive not in (P.while_, P.cond, P.custom_vmap_call)
                    and bodies[0].harmless
                )
            else:
                harmless = harmless and primitive in HARMLESS
            op = self._ops[key] = _EqnClass(
                eqn, bodies, [_size(var.aval) for var in eqn.outvars], harmless, hinted
            )
            if arrays and primitive in HARMLESS and not eqn.effects:
                op.rule = self.algebra.rule(eqn, hinted) if any(op.sizes) else None
        return op

    # --- Running ---

    def _run(self, body: _ReadBody, args: Sequence[Symbol]) -> list[Symbol]:
        values: dict[Any, Any] = dict(enumerate(args))
        get: Any = values.get
        apply = self._apply
        for op, operands, names in body.steps:
            given = tuple(map(get, operands, operands))
            results = op.results.get(given) or apply(op, given)
            if len(names) == 1:
                values[names.start] = results[0]
            else:
                values.update(zip(names, results))
        return list(map(get, body.outputs, body.outputs))

    def _apply(self, op: _EqnClass, args: tuple[Symbol, ...]) -> Sequence[Symbol]:
        results = op.rule(*args) if op.rule else None
        if results is None and not op.harmless:
            results = self._results(op, op, args)
        elif results is None:
            results = [Symbol(size) if size else self.algebra.empty for size in op.sizes]
        if not op.eqn.effects:
            op.results[args] = results
        return results

    def _results(self, op: _EqnClass, *key: Hashable) -> list[Symbol]:
        """Those of a function that `key` defines, along with its operands."""
        whole = self.algebra.term(1, *key, self.effects if op.eqn.effects else None)
        if self.is_traced:
            self._traced.add(whole)
        elif not (op.harmless or whole in self._traced):
            raise CheckError(f"a `{op.eqn.primitive.name}` runs that was not traced, or not in this order")
        if op.eqn.effects:
            self.effects = whole
        return [self.algebra.term(size, whole, at) for at, size in enumerate(op.sizes)]

    def _opened(self, op: _EqnClass) -> SymbolRule:
        primitive = op.eqn.primitive
        if primitive in CALLS:
            return lambda *args: self._call(op, args)
        rule = {map_rows_p: self._map_rows, P.cond: self._cond, P.while_: self._while}.get(primitive)
        return lambda *args: (rule or (self._unrolled if op.hinted else self._scan))(op, args)

    def _call(self, op: _EqnClass, args: Sequence[Symbol]) -> list[Symbol]:
        if op.eqn.params.get("name") != "_roll_static" or len(op.sizes) != 1:
            return self._run(op.bodies[0], args)
        # A rotation is emitted in other steps, which have only the result in common with these.
        seals, self.algebra.seals = self.algebra.seals, False
        (result,) = self._run(op.bodies[0], args)
        self.algebra.seals = seals
        return self.algebra.sealed(result)

    def _map_rows(self, op: _EqnClass, args: Sequence[Symbol]) -> list[Symbol]:
        if not op.harmless:
            raise CheckError("an operation is not safe to batch")
        body, length, shared = op.bodies[0], op.eqn.params["length"], op.eqn.params["shared"]
        columns: dict[Any, Sequence[Symbol]] = {
            at: [arg] * length if at < shared else self.algebra.rows(arg, length)
            for at, arg in enumerate(args)
        }
        for inner, operands, names in body.steps:
            rows = zip(*[columns.get(x) or [x] * length for x in operands]) if operands else [()] * length
            columns.update(zip(names, zip(*[inner.results.get(x) or self._apply(inner, x) for x in rows])))
        return [self.algebra.join(columns.get(x) or [x] * length) for x in body.outputs]

    def _unrolled(self, op: _EqnClass, args: Sequence[Symbol]) -> list[Symbol]:
        if op.eqn.params["reverse"]:
            return self._scan(op, args)
        body, length, (shared, carried) = op.bodies[0], op.eqn.params["length"], _jax.scan_arity(op.eqn)
        invariant, state, made = args[:shared], args[shared : shared + carried], []
        columns = [self.algebra.rows(array, length) for array in args[shared + carried :]]
        for rows in zip(*columns) if columns else [()] * length:
            results = self._run(body, [*invariant, *state, *rows])
            state = results[:carried]
            made.append(results[carried:])
        return [*state, *map(self.algebra.join, zip(*made))]

    def _abstracted(self, body: _ReadBody, given: Sequence[Symbol]) -> Hashable:
        """What `body` computes from its leading inputs, with placeholders for the rest."""
        term, depth, effects = self.algebra.term, self.depth, self.effects
        free = tuple([(self._type(aval), _size(aval)) for aval in body.inputs[len(given) :]])
        placeholders = [term(size, "bound", depth, at, kind) for at, (kind, size) in enumerate(free)]
        self.depth, self.effects = depth + 1, self.algebra.empty
        outcome = depth, free, *self._run(body, [*given, *placeholders]), self.effects
        self.depth, self.effects = depth, effects
        return outcome

    def _scan(self, op: _EqnClass, args: Sequence[Symbol]) -> list[Symbol]:
        (shared, carried), params = _jax.scan_arity(op.eqn), op.eqn.params
        body = self._abstracted(op.bodies[0], args[:shared])
        return self._results(op, "scan", params["length"], params["reverse"], carried, body, *args[shared:])

    def _while(self, op: _EqnClass, args: Sequence[Symbol]) -> list[Symbol]:
        first = op.eqn.params["cond_nconsts"]
        last = first + op.eqn.params["body_nconsts"]
        test, body = map(self._abstracted, op.bodies, (args[:first], args[first:last]))
        return self._results(op, "while", test, body, *args[last:])

    def _cond(self, op: _EqnClass, args: Sequence[Symbol]) -> list[Symbol]:
        branches = [self._abstracted(body, args[1:]) for body in op.bodies]
        return self._results(op, "cond", op.eqn.params.get("branches_platforms"), args[0], *branches)


# --- Keys for parameters: equal keys mean equal behaviour ---

_DEEPEST = 30


class ParameterKeys:
    """JAX makes a callback anew for each equation, so functions are compared by code and captured values."""

    def __init__(self, of_body: Callable[[Any], Hashable]) -> None:
        self._of_body = of_body
        self._seen: dict[tuple[int, bool], tuple[Hashable, Any]] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, value: Any, trusted: bool = True, depth: int = 0) -> Hashable:
        kind: Any = type(value)
        if value is None or isinstance(value, int | str | bytes | enum.Enum | np.dtype | frozenset):
            return kind, value
        if isinstance(value, float | complex | np.generic):
            return kind, np.asarray(value).tobytes()
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._of_body(value)
        if kind is DebugInfo:
            return None
        if (seen := (id(value), trusted)) not in self._seen:
            by_value = _is_jax(kind) and isinstance(value, Hashable) and not isinstance(value, jax.Array)
            self._seen[seen] = (kind, value if by_value else id(value)), value
            if depth < _DEEPEST and (found := _contents(value, trusted)):
                parts = kind, *[self.of(item, found[1], depth + 1) for item in found[0]]
                self._seen[seen] = self._numbers.setdefault(parts, len(self._numbers)), value
        return self._seen[seen][0]


def _is_jax(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in ("jax", "jaxlib")


def _contents(value: Any, trusted: bool) -> tuple[Any, bool] | None:
    """All that `value` consists of, and whether JAX holds that, which then never changes it."""
    kind: Any = type(value)
    if isinstance(value, tuple):
        return value, trusted
    if kind in (list, dict) and trusted:
        return value.items() if kind is dict else value, False
    if kind is MethodType:
        return (value.__func__, value.__self__), False
    if kind is BuiltinMethodType:
        return (id(value.__self__), value.__name__), False
    if isinstance(value, functools.partial):
        return (value.func, value.args, *value.keywords.items()), _is_jax(value.func)
    if kind is FunctionType:
        own = value.__globals__.get("__name__", "").startswith("jax.")
        if not own and _rebinds(value.__code__):
            return None
        held = [
            value.__defaults__,
            *(value.__kwdefaults__ or {}).items(),
            *({} if own else vars(value)).items(),
        ]
        return [
            id(value.__code__),
            id(value.__globals__),
            *held,
            *map(_held_in, value.__closure__ or ()),
        ], own
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return [getattr(value, field.name) for field in dataclasses.fields(value)], _is_jax(kind)
    return None


def _held_in(cell: Any) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned
        return ()


@functools.lru_cache(256)
def _rebinds(code: CodeType) -> bool:
    """Whether a function keeps state in a `nonlocal` variable."""
    stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    inner = [const for const in code.co_consts if isinstance(const, CodeType)]
    return not stored.isdisjoint(code.co_freevars) or any(map(_rebinds, inner))
