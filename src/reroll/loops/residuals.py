"""Passing the residuals of a loop through a `scan`, `cond`, `shard_map` or checkpoint as a few arrays.

JAX splits the derivative of such a construct in two, and hands each residual of each iteration from one to
the other as an array of its own. Both bodies would roll, but taking the rows apart in between would cost as
much as the loop did. So the first body ends with a `stack`, and the second begins with an `unstack`.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from reroll import _jax
from reroll.ir.bodies import bodies_of, map_bodies, map_calls
from reroll.ir.primitives import P, call_of
from reroll.ir.splice import is_settled
from reroll.ir.survey import call_positions, calls_in
from reroll.loops.graph import ValueType
from reroll.loops.read.builder import Statements
from reroll.options import Target
from reroll.targets import costs_on
from reroll.verify.stacking import check_stacking

T = TypeVar("T")

FEWEST_ROWS = 8
_WALLS = P("scan cond shard_map remat2")  # "walls": the calls that the loop pass never inlines
_FILLERS = P("broadcast_in_dim empty empty2")
_Origin = tuple[Hashable, ...]
_Origins = dict[int, list[_Origin | None]]  # by the id of a body, for each of its results


def with_residuals_stacked(
    jaxpr: ClosedJaxpr, target: Target, roll: Callable[[ClosedJaxpr], tuple[ClosedJaxpr, T]]
) -> tuple[ClosedJaxpr, T]:
    """`roll(jaxpr)`, with the residuals stacked first if their loops then roll and so spare the copies."""
    stacked = _stacked(jaxpr, backward=False, known={}, done={})
    if stacked is not jaxpr:
        rolled, remarks = roll(stacked)
        before, asked, left = (_rows_copied(one, set()) for one in (jaxpr, stacked, rolled))
        few = 2 * (len(left) - len(before)) <= len(asked) - len(before)
        if few and sum(left) - sum(before) <= costs_on(target.platform).spare_bytes:
            check_stacking(jaxpr, stacked)
            return rolled, remarks
    return roll(jaxpr)


def _rows_copied(body: Any, seen: set[int]) -> list[int]:
    """The bytes of each separate array that goes into a long `stack`."""
    seen.add(id(body))
    sizes = []
    for eqn in body.eqns:
        if eqn.primitive is P.stack and len(eqn.invars) >= FEWEST_ROWS:
            sizes += [ValueType.of(eqn.invars[0].aval).nbytes] * len(set(map(id, eqn.invars)))
    for eqn in calls_in(body):
        for inner in bodies_of(eqn):
            if id(inner) not in seen:
                sizes += _rows_copied(inner, seen)
    return sizes


def origins_of_results(body: Any, known: _Origins) -> list[_Origin | None]:
    """For each result, a key that is the same for the values that one line of a loop makes."""
    if id(body) not in known:
        origins, results = _origins(body, known), _jax.as_closed(body).jaxpr.outvars
        known[id(body)] = [origins.get(atom) if isinstance(atom, Var) else None for atom in results]
    return known[id(body)]


def _origins(body: Any, known: _Origins) -> dict[Var, _Origin]:
    statements, roles = Statements(), collections.defaultdict[Any, Any](object)
    origins: dict[Var, _Origin] = {}
    for eqn in body.eqns:
        own = statements.of(eqn, roles[eqn.primitive]), eqn.primitive
        opens = eqn.primitive is P.jit or _is_wide(eqn, eqn.outvars)
        inner = [origins_of_results(one, known) for one in bodies_of(eqn)] if opens else []
        for at, var in enumerate(eqn.outvars):
            made = [origin for one in inner if (origin := one[at])]
            # The other branches of a `cond` return fillers in place of a residual, all from one line.
            real = [origin for origin in made if origin[1] not in _FILLERS] or made
            origins[var] = *own, *(itertools.chain(*real) if inner else [at])
    return origins


def _traced_equation(operation: Callable[..., Any], operands: Sequence[Any]) -> JaxprEqn:
    (eqn,) = _jax.trace_flat(lambda *args: list(operation(*args)), [x.aval for x in operands], "rows").eqns
    return eqn.replace(invars=list(operands))


def stack_equation(rows: Sequence[Any], axis: int = 0) -> JaxprEqn:
    return _traced_equation(lambda *rows: [lax.stack(rows, axis)], rows)


def unstack_equation(array: Var, rows: list[Any]) -> JaxprEqn:
    return _traced_equation(lax.unstack, [array]).replace(outvars=rows)


def _is_wide(eqn: JaxprEqn, ends: Sequence[Any]) -> bool:
    """Whether `eqn` has bodies whose signature may change, and enough `ends` for that to matter."""
    if len(ends) < FEWEST_ROWS or not (eqn.primitive in _WALLS or eqn.primitive is P.jit) or is_settled(eqn):
        return False
    placed = eqn.primitive is P.jit and _jax.is_placed(eqn)
    return not placed and not any(_jax.uses_refs(_jax.as_closed(body)) for body in bodies_of(eqn))


def _walled_operands(eqn: JaxprEqn) -> set[int]:
    """The ids of the operands that `eqn` takes behind a wall, itself or in a call."""
    if not _is_wide(eqn, eqn.invars):
        return set()
    if eqn.primitive in _WALLS:
        return set(map(id, eqn.invars))
    body = eqn.params["jaxpr"].jaxpr
    inner = set[int]().union(*map(_walled_operands, calls_in(body)))
    return {id(atom) for atom, var in zip(eqn.invars, body.invars) if id(var) in inner}


def _is_backward(eqn: JaxprEqn) -> bool:
    return "transpose" in _jax.transforms_in(eqn.source_info.name_stack.stack)


def _stacked(closed: ClosedJaxpr, backward: bool, known: _Origins, done: dict[Any, Any]) -> ClosedJaxpr:
    if (key := (id(closed.eqns), *map(id, closed.consts), backward)) in done:
        return done[key][0] or closed
    wide = (at for at in call_positions(closed) if _is_wide(closed.eqns[at], closed.eqns[at].invars))
    takers = [at for at in wide if backward or _is_backward(closed.eqns[at])]
    new = closed
    if takers:
        body, origins = _BodyEditor(closed), _origins(closed, known)
        for at in takers:
            for positions in list(body.groups(at, origins)):
                rows = [closed.eqns[at].invars[position] for position in positions]
                body.call(at).take(*body.join(rows, at), positions)
        new = body.finish() if body.calls else closed

    def inside(eqn: JaxprEqn) -> JaxprEqn:
        if not call_of(eqn).rolls:
            return eqn
        return map_bodies(eqn, lambda one: _stacked(one, backward or _is_backward(eqn), known, done))

    new = map_calls(new, inside)
    done[key] = None if new is closed else new, closed
    return new


class _BodyEditor:
    """A jaxpr that is being edited. Indices and positions stay those of the original, with None for gaps."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.closed, self.end = closed, len(closed.eqns)
        self.inputs: list[Any] = list(closed.jaxpr.invars)
        self.outputs: list[Any] = list(closed.jaxpr.outvars)
        self.calls: dict[int, _CallEditor] = {}
        self._before: dict[int, list[JaxprEqn]] = collections.defaultdict(list)
        self._made = {id(v): (at, k) for at, eqn in enumerate(closed.eqns) for k, v in enumerate(eqn.outvars)}
        self._uses: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        for at, atoms in enumerate([*(eqn.invars for eqn in closed.eqns), self.outputs]):
            for position, atom in enumerate(atoms):
                self._uses[id(atom)].append((at, position))

    def call(self, at: int) -> "_CallEditor":
        if at not in self.calls:
            self.calls[at] = _CallEditor(self.closed.eqns[at], self, at)
        return self.calls[at]

    def groups(self, at: int, origins: dict[Var, _Origin]) -> Iterator[list[int]]:
        """The positions of those operands of an equation that one line of a loop made, behind a wall."""
        eqn, groups = self.closed.eqns[at], collections.defaultdict[Hashable, list[int]](list)
        walled, type_of = _walled_operands(eqn), functools.cache(ValueType.of)
        for position, atom in enumerate(eqn.invars):
            origin = origins.get(atom) if isinstance(atom, Var) else None
            if not origin or not type_of(atom.aval).stackable or not (role := _role(eqn, position, "in")):
                continue
            if _WALLS.isdisjoint(origin):
                if id(atom) in walled:
                    groups[origin, atom.aval, role].append(position)
            elif len(self._uses[id(atom)]) == 1:
                groups[origin, atom.aval, role, self._made[id(atom)][0]].append(position)
        return (positions for positions in groups.values() if len(positions) >= FEWEST_ROWS)

    def _shared_call(self, rows: list[Any], places: list[Any], side: str) -> "_CallEditor | None":
        """The call that makes or takes all of `rows` in one role, if nothing else needs them."""
        if None in places or any(len(self._uses[id(row)]) != 1 for row in rows):
            return None
        at, *others = {at for at, _ in places}
        if others or at == self.end or not _is_wide(eqn := self.closed.eqns[at], rows):
            return None
        role, *others = {_role(eqn, position, side) for _, position in places}
        return self.call(at) if role and not others else None

    def join(self, rows: list[Any], at: int) -> tuple[Var, int]:
        """An array that holds `rows` before equation `at`, and the axis that counts them."""
        places: list[Any] = [self._made.get(id(row)) for row in rows]
        if call := self._shared_call(rows, places, "out"):
            return call.give([position for _, position in places])
        self._before[at].append(stack := stack_equation(rows))
        return stack.outvars[0], 0

    def split(self, array: Var, rows: list[Any]) -> None:
        """Have the inputs `rows` come from the first axis of `array`."""
        places: list[Any] = [next(iter(self._uses[id(row)]), None) for row in rows]
        if call := self._shared_call(rows, places, "in"):
            call.take(array, 0, [position for _, position in places])
        else:
            self._before[0].insert(0, unstack_equation(array, rows))

    def moved(self, array: Var, axis: int, wanted: int, at: int) -> Var:
        if axis == wanted:
            return array
        self._before[at].append(move := _traced_equation(lambda x: [jnp.moveaxis(x, axis, wanted)], [array]))
        return move.outvars[0]

    def finish(self) -> ClosedJaxpr:
        eqns: list[JaxprEqn] = []
        for at, eqn in enumerate(self.closed.eqns):
            eqns += *self._before.get(at, ()), self.calls[at].finish() if at in self.calls else eqn
        eqns += self._before.get(self.end, ())
        unnamed = _jax.without_names(self.closed) if None in self.inputs + self.outputs else self.closed
        return _jax.with_signature(unnamed, _present(self.inputs), eqns, _present(self.outputs))


class _CallEditor:
    """An equation with bodies that is being edited. An array takes the position of its first row."""

    def __init__(self, eqn: JaxprEqn, outer: _BodyEditor, at: int) -> None:
        self._eqn, self._outer, self._at = eqn, outer, at
        self._bodies = [_BodyEditor(_jax.as_closed(body)) for body in bodies_of(eqn)]
        self._operands: list[Any] = list(eqn.invars)
        self._results: list[Any] = list(eqn.outvars)

    def give(self, positions: list[int]) -> tuple[Var, int]:
        axis = int(self._eqn.primitive is P.scan)
        with _jax.context_of_bodies(self._eqn):
            for body in self._bodies:
                array, along = body.join([body.outputs[position] for position in positions], body.end)
                _put(body.outputs, positions, body.moved(array, along, 0, body.end))
        array = _stack_of([self._results[position] for position in positions], axis)
        _put(self._results, positions, array)
        return array, axis

    def take(self, array: Var, axis: int, positions: list[int]) -> None:
        wanted = int(_role(self._eqn, positions[0], "in") == "scanned")
        _put(self._operands, positions, self._outer.moved(array, axis, wanted, self._at))
        skipped = 1 if self._eqn.primitive is P.cond else 0  # its index is no input of the branches
        inner = [position - skipped for position in positions]
        with _jax.context_of_bodies(self._eqn):
            for body in self._bodies:
                rows = [body.inputs[position] for position in inner]
                _put(body.inputs, inner, whole := _stack_of(rows, 0))
                body.split(whole, rows)

    def finish(self) -> JaxprEqn:
        eqn, finished = self._eqn, (body.finish() for body in self._bodies)
        eqn = map_bodies(eqn, lambda _: next(finished))
        if eqn.primitive is P.shard_map:
            sides = ("in_specs", eqn.invars, self._operands), ("out_specs", eqn.outvars, self._results)
            specs = {key: tuple(map(_spec, eqn.params[key], old, new)) for key, old, new in sides}
            eqn = eqn.replace(params=eqn.params | specs)
        kept = ([atom is not None for atom in atoms] for atoms in (self._operands, self._results))
        params = _jax.with_fewer_ends(eqn, *kept)
        return eqn.replace(invars=_present(self._operands), outvars=_present(self._results), params=params)


def _role(eqn: JaxprEqn, position: int, side: str) -> Hashable:
    """Equal for the operands, or results, that `eqn` treats alike. None for those that must stay apart."""
    match eqn.primitive, side:
        case P.scan, "in":
            consts, carries = _jax.scan_arity(eqn)
            return "plain" if position < consts else "scanned" if position >= consts + carries else None
        case P.scan, "out":
            return "scanned" if position >= _jax.scan_arity(eqn)[1] else None
        case P.cond, "in" if position == 0:
            return None
        case P.shard_map, _:
            return "sharded", eqn.params[f"{side}_specs"][position]
        case P.remat2, "in" if isinstance(eqn.params["prevent_cse"], tuple):
            return "plain", eqn.params["prevent_cse"][position]
    return "plain"


def _spec(spec: Any, old: Any, new: Any) -> Any:
    return spec if new is old else spec.update(partitions=(None, *spec.partitions))


def _stack_of(rows: list[Any], axis: int) -> Var:
    return stack_equation(rows, axis).outvars[0]


def _put(atoms: list[Any], positions: list[int], array: Var) -> None:
    for position in positions:
        atoms[position] = None
    atoms[positions[0]] = array


def _present(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if atom is not None]
