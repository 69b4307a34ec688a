"""Independent groups of rows, put end to end. Each of their statements is then one equation, with no padding.

A value of a whole group is gathered for its rows, and a reduction over the rows is one by segments.
"""

import collections
import heapq
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from reroll.ir.flat import aval_of, exact_bits, shape_of, variables
from reroll.ir.primitives import ELEMENTWISE, REDUCTIONS, P, facts_of
from reroll.ir.splice import avals_of
from reroll.loops.ragged.equations import Equations, converts_flags, is_plain
from reroll.loops.ragged.frames import AxisSpan, Frames, RaggedStatement, parts_of
from reroll.verify.segments import EACH, JoinedStep, over_groups_p, over_rows_p

_ROW_BY_ROW = (
    ELEMENTWISE
    | REDUCTIONS
    | P("broadcast_in_dim transpose reshape squeeze stack dot_general gather slice concatenate")
)
_SIZES = "shape", "new_sizes", "limit_indices"
_PROMISES = "unique_indices", "indices_are_sorted"  # they hold within a group only
_LONGEST_SUM = 4096  # terms. A segment sum adds them one by one, which rounds worse than a reduction does


class JoinedGroups(NamedTuple):
    steps: list[JoinedStep | JaxprEqn]
    tables: dict[Var, np.ndarray]  # new constants: the group of each row


@dataclass(eq=False)
class _GroupBatch:
    """One equation for each group."""

    members: list[JaxprEqn]
    axes: Sequence[int | None]  # that of the rows, in each operand and in the result


class _NotGroups(Exception):
    pass


def join_groups(jaxpr: ClosedJaxpr, frames: Frames) -> JoinedGroups | None:
    """None unless all that is ragged can be joined, and none of it is needed apart."""
    statements = dict.fromkeys([framed.statement for framed in frames.framed.values()])
    if jaxpr.effects or not all(map(_may_join, statements)):
        return None
    try:
        joiner = _Joiner(jaxpr)
        batches = _batches(frames, jaxpr.eqns)
        for step in _in_order(jaxpr.eqns, batches + _batches_between(batches, jaxpr.eqns)):
            joiner.add(step)
        joiner.need(jaxpr.jaxpr.outvars)
    except _NotGroups:
        return None
    return JoinedGroups(joiner.steps, dict(joiner.tables.values()))


def _row_axes(statement: RaggedStatement) -> list[int | None]:
    return [next((at for at, family in enumerate(own) if family), None) for own in statement.families]


def _is_block(eqn: JaxprEqn, axes: Sequence[int | None]) -> bool:
    """Whether it reads or writes a group in an array that has them all."""
    return eqn.primitive in (P.slice, P.dynamic_update_slice) and axes[0] is None


def _may_join(statement: RaggedStatement) -> bool:
    first, axes = statement.members[0], _row_axes(statement)
    if any(sum(map(bool, own)) > 1 for own in statement.families):
        return False
    if _is_block(first, axes):  # this spares most loops over slices a closer look
        return _abut(statement.members[:2], axes[1]) or _abut(statement.members[1::-1], axes[1])
    if first.primitive in (P.slice, P.concatenate) and len(set(axes)) > 1:
        return False
    return first.primitive in _ROW_BY_ROW and (axes[-1] is not None or _has_segment_form(first))


def _has_segment_form(eqn: JaxprEqn) -> bool:
    dtype, *others = {aval_of(atom).dtype for atom in eqn.invars + eqn.outvars}
    match eqn.primitive:
        case P.reduce_sum | P.dot_general:  # narrower floats are added at a higher precision
            is_plain = eqn.params.get("precision") is None or type(eqn.params["precision"]) is tuple
            return not others and is_plain and (dtype.kind in "iu" or dtype in (np.float32, np.float64))
        case P.reduce_max | P.reduce_min:
            return dtype.kind in "biuf"
    return eqn.primitive in (P.reduce_or, P.reduce_and) and dtype.kind == "b"


def _abut(blocks: Sequence[JaxprEqn], axis: Any) -> bool:
    corner = list(parts_of(blocks[0])[0][1])
    for eqn in blocks:
        if list(parts_of(eqn)[0][1]) != corner:
            return False
        corner[axis] += shape_of((eqn.invars + eqn.outvars)[1])[axis]
    return True


def _batches(frames: Frames, eqns: Sequence[JaxprEqn]) -> list[_GroupBatch]:
    """Each has its groups in the order in which they first appear."""
    ragged = [(eqn, frames.framed[id(eqn)]) for eqn in eqns if id(eqn) in frames.framed]
    readers: dict[int, AxisSpan] = {}
    groups: dict[AxisSpan, AxisSpan] = {}  # spans that are read from one array are of one group
    for eqn, framed in ragged:
        for atom, spans in zip(eqn.invars, framed.spans):
            for span in filter(None, spans):
                first = readers.setdefault(id(atom), root := span.root())
                if first is not root:
                    groups.setdefault(root, groups.get(first, first))
    axes_of = {statement: _row_axes(statement) for statement in {framed.statement for _, framed in ragged}}
    ranks: dict[AxisSpan, int] = {}
    turns = collections.Counter[Hashable]()  # a statement may be in a loop over layers too
    found: dict[Any, dict[int, JaxprEqn]] = collections.defaultdict(dict)
    for eqn, framed in ragged:
        statement, axes = framed.statement, axes_of[framed.statement]
        along = [own[axis] for own, axis in zip(framed.spans, axes) if axis is not None]
        rows = {span and span.root() for span in along}
        if (root := rows.pop()) is None or rows:
            raise _NotGroups
        rank = ranks.setdefault(groups.get(root, root), len(ranks))
        key = statement, _without_rows(eqn, axes)
        turns[key, rank] += 1
        found[statement, key, turns[key, rank]][rank] = eqn
    return [_GroupBatch([own[rank] for rank in sorted(own)], axes_of[key[0]]) for key, own in found.items()]


def _batches_between(batches: Sequence[_GroupBatch], eqns: Sequence[JaxprEqn]) -> list[_GroupBatch]:
    """What every group does with its own reductions. Apart, these equations would be too few to roll."""
    ragged = {id(eqn) for batch in batches for eqn in batch.members}
    # For a value of one group: the batch that it stems from, the group's place in that, and how it is made.
    origins: dict[int, tuple[_GroupBatch, int, Hashable]] = {
        id(eqn.outvars[0]): (batch, rank, batch)
        for batch in batches
        if batch.axes[-1] is None
        for rank, eqn in enumerate(batch.members)
    }
    turns = collections.Counter[Hashable]()
    found: dict[Hashable, dict[int, JaxprEqn]] = {}
    for eqn in eqns:
        known = [origins.get(id(atom)) for atom in eqn.invars]
        if id(eqn) in ragged or len({one[1] for one in known if one}) != 1 or not _batches_exactly(eqn):
            continue
        source, rank, _ = next(filter(None, known))
        types = [(aval.shape, aval.dtype) for aval in avals_of(eqn)]
        key = eqn.primitive, eqn.ctx, *_by_value(eqn.params), *types, *[one and one[2] for one in known]
        turns[key, rank] += 1
        (members := found.setdefault((key, turns[key, rank]), {}))[rank] = eqn
        origins[id(eqn.outvars[0])] = source, rank, id(members)
    return [
        _GroupBatch([own[rank] for rank in sorted(own)], [None] * (len(own[0].invars) + 1))
        for own in found.values()
        if 0 in own and len(own) == len(origins[id(own[0].outvars[0])][0].members)
    ]


def _batches_exactly(eqn: JaxprEqn) -> bool:
    is_known = eqn.primitive in _ROW_BY_ROW and (eqn.primitive not in ELEMENTWISE or facts_of(eqn).fusible)
    return is_known and len(eqn.outvars) == 1 and is_plain(eqn) and not converts_flags(eqn)


def _by_value(params: dict[str, Any]) -> list[Hashable]:
    return [exact_bits(value) if np.isscalar(value) else value for value in params.values()]


def _resized(shape: Sequence[int], axis: int | None, rows: int) -> tuple[int, ...]:
    return tuple(shape) if axis is None else (*shape[:axis], rows, *shape[axis + 1 :])


def _without_rows(eqn: JaxprEqn, axes: Sequence[int | None]) -> Hashable:
    shapes = [_resized(shape_of(atom), axis, 0) for atom, axis in zip(eqn.invars + eqn.outvars, axes)]
    params = {} if _is_block(eqn, axes) else _params(eqn, axes[-1], 0)
    return eqn.ctx, *shapes, *_by_value(params)


def _params(eqn: JaxprEqn, axis: int | None, rows: int) -> dict[str, Any]:
    """Those of `eqn`, if its result had this many `rows`."""
    return {
        name: _resized(value, axis, rows) if name in _SIZES else False if name in _PROMISES else value
        for name, value in eqn.params.items()
    }


def _in_order(eqns: Sequence[JaxprEqn], batches: Sequence[_GroupBatch]) -> list[_GroupBatch | JaxprEqn]:
    """As traced, except that what needs a batch waits for it. What is in a cycle is left out."""
    position = {id(eqn): at for at, eqn in enumerate(eqns)}
    steps: dict[int, _GroupBatch | JaxprEqn] = dict(enumerate(eqns))
    for batch in batches:
        first = position[id(batch.members[0])]
        for eqn in batch.members:
            del steps[position[id(eqn)]]
            position[id(eqn)] = first
        steps[first] = batch
    makers = {var: position[id(eqn)] for eqn in eqns for var in eqn.outvars}
    awaited: dict[int, set[int]] = {at: set() for at in steps}
    users: dict[int, list[int]] = collections.defaultdict(list)
    for eqn in eqns:
        at = position[id(eqn)]
        for maker in {makers.get(var, at) for var in variables(eqn.invars)} - {at} - awaited[at]:
            awaited[at].add(maker)
            users[maker].append(at)
    ready, order = sorted(at for at in steps if not awaited[at]), []
    while ready:
        order.append(steps[at := heapq.heappop(ready)])
        for user in users[at]:
            awaited[user].remove(at)
            if not awaited[user]:
                heapq.heappush(ready, user)
    return order


class _Joiner:
    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.out = Equations()
        self.steps: list[JoinedStep | JaxprEqn] = []
        self.there = {*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars}
        self.arrays: dict[Hashable, Var] = {}  # by axis and pieces
        self.unstacks: dict[Var, JaxprEqn] = {}  # what gives each row of an array, if one is needed apart
        self.tables: dict[Hashable, tuple[Var, np.ndarray]] = {}  # by the sizes of the groups

    def need(self, atoms: Sequence[Any]) -> None:
        for var in variables(atoms):
            if var not in self.there:
                if not (unstack := self.unstacks.get(var)):
                    raise _NotGroups
                self.steps.append(JoinedStep((), unstack))
                self.there.update(unstack.outvars)

    def add(self, step: _GroupBatch | JaxprEqn) -> None:
        if not isinstance(step, _GroupBatch):
            self.need(step.invars)
            self.there.update(step.outvars)
            self.steps.append(step)
            return
        self.out.beside = first = step.members[0]
        if set(step.axes) == {None}:
            return self._map(step)
        at, axis = next((at, axis) for at, axis in enumerate(step.axes) if axis is not None)
        sizes = tuple([shape_of((eqn.invars + eqn.outvars)[at])[axis] for eqn in step.members])
        if len(set(sizes)) == 1:  # they are a regular loop, or stray equations
            raise _NotGroups
        if not _is_block(first, step.axes):
            self._compute(step, sizes)
        elif _abut(step.members, axis):
            (self._read if first.primitive is P.slice else self._write)(step.members, axis, sum(sizes))
        else:
            raise _NotGroups

    def _step(self, members: Sequence[JaxprEqn] = ()) -> None:
        self.steps.append(JoinedStep(members, self.out.eqns.pop()))

    def _operand(self, pieces: Sequence[Any], axis: int | None) -> tuple[Any, int | None]:
        """An array that holds them, and its axis as `over_rows` takes it."""
        first, shape = pieces[0], shape_of(pieces[0])
        names = [exact_bits(x.val) if type(x) is Literal and not shape else id(x) for x in pieces]
        if axis is None and len(set(names)) == 1:
            self.need([first])
            return first, None
        if (key := (axis, aval_of(first).dtype, *names)) not in self.arrays:
            self.need(pieces)
            if axis is None:
                whole = self.out.add(P.stack, pieces, self.out.like(first, (len(pieces), *shape)), axis=0)
            else:
                whole = self.out.like(first, _resized(shape, axis, sum(shape_of(x)[axis] for x in pieces)))
                self.out.add(P.concatenate, pieces, whole, dimension=axis)
            self.arrays[key] = whole
            self._step()
        return self.arrays[key], EACH if axis is None else axis

    def _made(self, members: Sequence[JaxprEqn], axis: int | None, array: Var) -> None:
        self._step(members)
        results = [eqn.outvars[0] for eqn in members]
        self.arrays[axis, aval_of(array).dtype, *map(id, results)] = array
        if axis is None:
            unstack = members[0].replace(
                primitive=P.unstack, invars=[array], outvars=results, params={"axis": 0}
            )
            self.unstacks.update(dict.fromkeys(results, unstack))

    def _read(self, members: Sequence[JaxprEqn], axis: int, rows: int) -> None:
        array, own = self._operand([eqn.invars[0] for eqn in members], None)
        if own is not None:
            raise _NotGroups
        shape = _resized(shape_of(members[0].outvars[0]), axis, rows)
        self._made(members, axis, self.out.slice(array, parts_of(members[0])[0][1], shape))

    def _write(self, members: Sequence[Any], axis: int, rows: int) -> None:
        is_chain = all(new.invars[0] is old.outvars[0] for old, new in itertools.pairwise(members))
        is_clamped = any([start.val for start in eqn.invars[2:]] != parts_of(eqn)[0][1] for eqn in members)
        if is_clamped or not is_chain:
            raise _NotGroups
        (array, *_), (result,) = members[0].invars, members[-1].outvars
        self.need([array])
        update, _ = self._operand([eqn.invars[1] for eqn in members], axis)
        self.there.add(self.out.write(array, update, parts_of(members[0])[0][1], result))
        self._step(members)

    def _operands(self, batch: _GroupBatch) -> Any:
        return zip(*map(self._operand, zip(*[eqn.invars for eqn in batch.members]), batch.axes))

    def _map(self, batch: _GroupBatch) -> None:
        (first, *_), (operands, axes) = batch.members, self._operands(batch)
        result = self.out.like(first.outvars[0], (len(batch.members), *shape_of(first.outvars[0])))
        self.out.add(over_groups_p, operands, result, row=(first.primitive, first.params), axes=(*axes, EACH))
        self._made(batch.members, None, result)

    def _compute(self, batch: _GroupBatch, sizes: tuple[int, ...]) -> None:
        (first, *_), axis, rows = batch.members, batch.axes[-1], sum(sizes)
        operands, axes = self._operands(batch)
        (var,), is_sum = first.outvars, axis is None and first.primitive in (P.reduce_sum, P.dot_general)
        if is_sum and aval_of(var).dtype == np.float32 and max(sizes) > _LONGEST_SUM:
            raise _NotGroups
        shape = (len(sizes), *shape_of(var)) if axis is None else _resized(shape_of(var), axis, rows)
        result = self.out.like(var, shape)
        if axis is not None and EACH not in axes:
            self.out.add(first.primitive, operands, result, **_params(first, axis, rows))
        elif converts_flags(first):  # XLA would make a select of one row's product, which drops NaNs
            raise _NotGroups
        else:
            if sizes not in self.tables:
                owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
                self.tables[sizes] = Var(ShapedArray(owners.shape, owners.dtype)), owners
            self.out.add(
                over_rows_p,
                [self.tables[sizes][0], *operands],
                result,
                row=(first.primitive, _params(first, axis, 1)),
                axes=(*axes, EACH if axis is None else axis),
                groups=len(sizes),
            )
        self._made(batch.members, axis, result)
