"""Checking the first step of the padding pass, which spells blocks and lists as slices and writes."""

import collections
import functools
import itertools
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from reroll._jax.primitives import P
from reroll.verify.pending import postponable
from reroll.verify.pictures import (
    COPIES,
    Picture,
    arrays_of,
    cut,
    filled,
    has_same_elements,
    is_same_picture,
    moved,
    placed,
    require,
    require_same_ends,
    source_of,
    whole,
)

_UPDATES = {
    P.scatter_add: P.add,
    P.scatter_sub: P.sub,
    P.scatter_mul: P.mul,
    P.scatter_min: P.min,
    P.scatter_max: P.max,
}


@postponable
def verify_respelling(traced: ClosedJaxpr, spelled: ClosedJaxpr) -> None:
    """Raise `CheckError` unless each variable that both programs have is the same array in both."""
    ours, theirs = set(map(id, spelled.eqns)), set(map(id, traced.eqns))
    require_same_ends(traced, spelled)
    old = {id(var): eqn for eqn in traced.eqns for var in eqn.outvars}
    new = {id(var): eqn for eqn in spelled.eqns for var in eqn.outvars}
    before, after = _Spelling(old, shared=new), _Spelling(new, shared=old)
    lists = _Lists(traced, new | old)
    for eqn in spelled.eqns:
        if id(eqn) in theirs:
            continue
        (var,) = eqn.outvars
        if id(var) not in old:
            after.pictures[id(var)] = after.made(var)
            continue
        require(id(old[id(var)]) not in ours, "a variable is assigned twice")
        if eqn.primitive is P.concatenate:
            require(lists.is_same_list(eqn, old[id(var)]), "a list has other pieces")
        else:
            is_same = is_same_picture(after.made(var), before.made(var), _shape(var))
            require(is_same, "an element of a block comes from another place")


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _of(shape: tuple[int, ...], *source: Hashable) -> Picture:
    """An array that is known by what it is made of."""
    return [((0,) * len(shape), shape, source, (0,) * len(shape))]


def _reshaped(picture: Picture, old: tuple[int, ...], new: tuple[int, ...]) -> Picture:
    return picture if old == new else _of(new, "reshape", old, new, *picture)


def _axis_of_join(eqn: JaxprEqn | None) -> int | None:
    if eqn is None or eqn.primitive not in (P.stack, P.concatenate):
        return None
    return eqn.params["axis" if eqn.primitive is P.stack else "dimension"]


class _Lists:
    """Joins, as the pieces that they put end to end. A join may be continued from an earlier one."""

    def __init__(self, traced: ClosedJaxpr, producers: dict[int, JaxprEqn]) -> None:
        self.traced, self.producers = traced, producers

    @functools.cached_property
    def uses(self) -> collections.Counter[int]:
        return collections.Counter([id(atom) for eqn in self.traced.eqns for atom in eqn.invars])

    def is_same_list(self, ours: JaxprEqn, theirs: JaxprEqn) -> bool:
        if _axis_of_join(ours) != _axis_of_join(theirs):
            return False
        wanted = self._pieces(theirs, given := set[int]())
        return self._pieces(ours, set(), set(map(id, ours.invars)) - given) == wanted

    def _pieces(self, join: JaxprEqn, leaves: set[int], earlier: Container[int] = ()) -> list[Hashable]:
        """It looks into the chunks of a tree, and into the `earlier` joins. `leaves` gets the other atoms."""
        found, pending = [], [(atom, join) for atom in reversed(join.invars)]
        while pending:
            atom, parent = pending.pop()
            inner = self.producers.get(id(atom))
            is_part = parent.primitive is P.concatenate and _axis_of_join(inner) == _axis_of_join(join)
            if inner and is_part and (id(atom) in earlier or self.uses[id(atom)] == 1):
                pending += [(piece, inner) for piece in reversed(inner.invars)]
            else:
                leaves.add(id(atom))
                found.append(self._elements(atom))
        return found

    def _elements(self, atom: Any) -> Hashable:
        """Equal for arrays that have the same elements in the same order."""
        while (eqn := self.producers.get(id(atom))) and has_same_elements(eqn):
            atom = eqn.invars[0]
        return source_of(atom)


class _Spelling:
    """The values of one program, in terms of the variables that it shares with the other."""

    def __init__(self, producers: dict[int, JaxprEqn], shared: dict[int, JaxprEqn]) -> None:
        self.producers, self.shared = producers, shared
        self.pictures: dict[int, Picture] = {}  # of the variables that only this program has

    def read(self, atom: Any) -> Picture:
        if 0 in _shape(atom):
            return []
        if id(atom) in self.shared or id(atom) not in self.producers:
            return whole(atom)
        return self.pictures.get(id(atom)) or self.made(atom)

    def made(self, var: Any) -> Picture:
        eqn, shape = self.producers[id(var)], _shape(var)
        primitive, params, first = eqn.primitive, eqn.params, _shape(eqn.invars[0])
        if primitive is P.pad and all(
            max(low, high) <= 0 == gap for low, high, gap in params["padding_config"]
        ):
            return cut(self.read(eqn.invars[0]), [-low for low, _, _ in params["padding_config"]], shape)
        if primitive in COPIES:
            return moved(eqn, list(map(self.read, arrays_of(eqn))))
        array = self.read(eqn.invars[0])
        if primitive in _UPDATES.values() and eqn.invars[0].aval.dtype == var.aval.dtype:  # type: ignore[attr-defined]
            return _of(shape, primitive, tuple(array), tuple(self.read(eqn.invars[1])))
        if primitive is P.broadcast_in_dim and not first and np.prod(shape) != 1:
            return filled(source_of(eqn.invars[0]), shape)
        if primitive in (P.squeeze, P.broadcast_in_dim):
            kept = list(params.get("broadcast_dimensions", ()))
            require(np.prod(first) == np.prod(shape) and kept == sorted(kept), "a block is not only reshaped")
            return _reshaped(array, first, shape)
        if primitive is P.split:
            start = sum(params["sizes"][: list(map(id, eqn.outvars)).index(id(var))])
            return cut(array, [start * (axis == params["axis"]) for axis in range(len(shape))], shape)
        if primitive is P.dynamic_slice:
            return cut(array, self._corner(first, shape, range(len(shape)), eqn.invars[1:]), shape)
        require(primitive in (P.gather, P.scatter, *_UPDATES), f"a `{primitive.name}` is not a block")
        numbers = params["dimension_numbers"]
        require(
            len(_shape(eqn.invars[1])) == 1 and not numbers.operand_batching_dims, "indices are not one block"
        )
        if primitive is P.gather:
            sizes = tuple(params["slice_sizes"])
            block = cut(array, self._corner(first, sizes, numbers.start_index_map, eqn.invars[1:]), sizes)
            return _reshaped(block, sizes, shape)
        update, lengths = eqn.invars[2], iter(_shape(eqn.invars[2]))
        sizes = tuple(
            [1 if axis in numbers.inserted_window_dims else next(lengths) for axis in range(len(shape))]
        )
        corner = self._corner(shape, sizes, numbers.scatter_dims_to_operand_dims, eqn.invars[1:2])
        block = _reshaped(self.read(update), _shape(update), sizes)
        if primitive in _UPDATES:
            block = _of(sizes, _UPDATES[primitive], tuple(cut(array, corner, sizes)), tuple(block))
        else:
            require(params["update_jaxpr"] is None, "a scatter applies a function")
        return array + placed(block, corner)

    def _corner(
        self, shape: Sequence[int], sizes: Sequence[int], axes: Sequence[int], indices: Sequence[Any]
    ) -> list[int]:
        given = dict(zip(axes, itertools.chain(*map(self._numbers, indices)), strict=True))
        corner = [given.get(axis, 0) for axis in range(len(shape))]
        require(
            all(0 <= at <= length - size for at, length, size in zip(corner, shape, sizes)),
            "a block is out of range",
        )
        return corner

    def _numbers(self, atom: Any) -> list[int]:
        if not atom.aval.size:
            return []
        if type(atom) is Literal:
            return np.ravel(atom.val).tolist()
        eqn = self.producers.get(id(atom))
        require(eqn and eqn.primitive in (P.broadcast_in_dim, P.concatenate), "an index is not a constant")
        return [number for part in eqn.invars for number in self._numbers(part)]  # type: ignore[union-attr]
