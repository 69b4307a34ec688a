"""Turning chosen literals and constants of a jaxpr, however deeply nested, into leading inputs."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives
from jax.sharding import PartitionSpec

from reroll import _jax
from reroll.ir.bodies import Repeating, as_plain_call
from reroll.ir.keys import CONSTANTS, RESULTS, ValueAt
from reroll.ir.primitives import P, call_of


def lift(jaxpr: ClosedJaxpr, sites: Sequence[ValueAt], *, keep_rules: bool = False) -> ClosedJaxpr:
    """A copy of `jaxpr` that takes the values at `sites` first, in that order.

    The positions past the operands of a `slice` or a `pad` stand for its `block_starts`, as int32.

    By default the copy shares no array with `jaxpr` and has no derivative rules: run it, never
    differentiate it. With `keep_rules`, an equation that holds no site stays as it is.
    """
    draft = _Lifter({site: _Supply(site) for site in sites}, keep_rules).draft(jaxpr)
    return draft.finish({site: draft.inputs[site] for site in sites})


def lift_together(jaxpr: ClosedJaxpr, inputs: Sequence[Sequence[Sequence[ValueAt]]]) -> ClosedJaxpr:
    """As `lift`, with fewer inputs. Each is given as its rows, and each row as the sites that read it.

    An input of one row is that value, and any other is the stack of its rows. A constant has a row to itself.
    """
    sources = {
        site: _Supply(number, row, len(rows))
        for number, rows in enumerate(inputs)
        for row, sites in enumerate(rows)
        for site in sites
    }
    draft = _Lifter(sources, keep_rules=False).draft(jaxpr)
    lifted = draft.finish({number: draft.inputs[number] for number in range(len(inputs))})
    info = jaxpr.jaxpr.debug_info
    names = None if info.arg_names is None else ("",) * len(inputs) + tuple(info.arg_names)
    return ClosedJaxpr(lifted.jaxpr.replace(debug_info=info._replace(arg_names=names)), lifted.consts)


def block_starts(eqn: JaxprEqn) -> Sequence[int] | None:
    """Where the block starts, if `eqn` cuts one out of an array or pads one to an array, without gaps."""
    if eqn.primitive is primitives.slice_p:
        starts, strides = eqn.params["start_indices"], eqn.params["strides"] or ()
        return starts if _are_integers(starts) and strides.count(1) == len(strides) else None
    if eqn.primitive is not primitives.pad_p:
        return None
    config, shape = eqn.params["padding_config"], eqn.invars[0].aval.shape  # type: ignore[attr-defined]
    if not _are_integers(itertools.chain(shape, *config)):
        return None
    for (low, high, gap), size in zip(config, shape):
        # JAX pads between the rows of a strided slice, which changes nothing where there is only one.
        if low < 0 or high < 0 or (gap and size > 1):
            return None
    return [low for low, _, _ in config]


def _are_integers(sizes: Iterable[Any]) -> bool:
    """Whether none is symbolic."""
    return all(map(isinstance, sizes, itertools.repeat((int, np.integer))))


class _Supply(NamedTuple):
    """Where a lifted value comes from."""

    input: Hashable
    row: int = 0
    rows: int = 1


@dataclass
class _Lifting:
    """A rewritten body, complete but for the order of its new inputs."""

    original: Any
    inputs: dict[Hashable, Var] = field(default_factory=dict)
    unread: dict[Var, _Supply] = field(default_factory=dict)  # constants, each read where it is first used
    consts: dict[Var, Any] = field(default_factory=dict)
    eqns: list[JaxprEqn] = field(default_factory=list)
    outvars: list[Any] = field(default_factory=list)
    finished: dict[tuple[Hashable, ...], Any] = field(default_factory=dict)

    def input_for(self, key: Hashable, aval: Any) -> Var:
        return self.inputs.setdefault(key, Var(aval))

    def inputs_for(self, bodies: Sequence["_Lifting"]) -> dict[Hashable, Var]:
        return {key: self.input_for(key, var.aval) for body in bodies for key, var in body.inputs.items()}

    def stack_for(self, source: _Supply, row: Any) -> Any:
        sharding = row.sharding.update(spec=PartitionSpec(None, *row.sharding.spec.partitions))
        return self.input_for(source.input, row.update(shape=(source.rows, *row.shape), sharding=sharding))

    def read_row(self, source: _Supply, result: Var, user: JaxprEqn | None) -> Var:
        """Define `result` as a row of its stack, on the line of the equation that uses it."""
        aval: Any = result.aval
        stack = self.stack_for(source, aval)
        row = Var(stack.aval.update(shape=(1, *aval.shape)))
        start, limit = (source.row, *[0] * aval.ndim), (source.row + 1, *aval.shape)
        bounds = {"start_indices": start, "limit_indices": limit, "strides": None}
        self.eqns.append(_jax.equation(primitives.slice_p, [stack], [row], bounds, user))
        self.eqns.append(_jax.equation(primitives.squeeze_p, [row], [result], {"dimensions": (0,)}, user))
        return result

    def finish(self, passed: dict[Hashable, Var]) -> Any:
        """The body, taking all that is `passed`: the branches of a `cond` must take the same inputs."""
        # One object for all its calls, so that JAX lowers it once.
        if tuple(passed) not in self.finished:
            old = _jax.as_closed(self.original).jaxpr
            leading = [self.inputs.get(site) or Var(variable.aval) for site, variable in passed.items()]
            invars, names = [*leading, *old.invars], old.debug_info.with_unknown_names()
            new = Jaxpr(list(self.consts), invars, self.outvars, self.eqns, old.effects, names)
            is_closed = isinstance(self.original, ClosedJaxpr)
            self.finished[tuple(passed)] = ClosedJaxpr(new, [*self.consts.values()]) if is_closed else new
        return self.finished[tuple(passed)]


@dataclass
class _Lifter:
    sites: dict[ValueAt, _Supply]
    keep_rules: bool
    drafts: dict[int, _Lifting] = field(default_factory=dict)

    def draft(self, body: Any) -> _Lifting:
        if id(body) in self.drafts:
            return self.drafts[id(body)]
        draft = self.drafts[id(body)] = _Lifting(body)
        closed = _jax.as_closed(body)
        for position, (variable, const) in enumerate(zip(closed.jaxpr.constvars, closed.consts)):
            if (source := self.sites.get((id(body), CONSTANTS, position))) is None:
                draft.consts[variable] = const if self.keep_rules else _jax.typed_copy(const, variable.aval)
            elif source.rows > 1:
                draft.unread[variable] = source
                draft.stack_for(source, variable.aval)  # an input even if nothing reads it
            else:
                draft.inputs[source.input] = variable
        for index, eqn in enumerate(closed.jaxpr.eqns):
            eqn = eqn.replace(invars=self.atoms(draft, index, eqn.invars, eqn))
            if starts := block_starts(eqn):
                eqn = self.with_moving_starts(draft, index, eqn, starts)
            elif call_of(eqn).lifts:
                eqn = self.through_bodies(draft, eqn)
            elif isinstance(tape := eqn.params.get("tape"), Repeating):
                eqn = self.through_tape(draft, eqn, tape)
            draft.eqns.append(eqn)
        draft.outvars = self.atoms(draft, RESULTS, closed.jaxpr.outvars, None)
        return draft

    def atoms(self, draft: _Lifting, index: int, atoms: Sequence[Any], user: JaxprEqn | None) -> list[Any]:
        def one(position: int, atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return draft.read_row(draft.unread.pop(atom), atom, user) if atom in draft.unread else atom
            if (source := self.sites.get((id(draft.original), index, position))) is not None:
                if source.rows > 1:
                    return draft.read_row(source, Var(atom.aval), user)
                return draft.input_for(source.input, atom.aval)
            return atom if self.keep_rules else Literal(_jax.typed_copy(atom.val, atom.aval), atom.aval)

        return [one(position, atom) for position, atom in enumerate(atoms)]

    def with_moving_starts(
        self, draft: _Lifting, index: int, eqn: JaxprEqn, known: Sequence[int]
    ) -> JaxprEqn:
        """A `slice` or a `pad` as the primitive that takes its starts as operands, if any is lifted."""
        starts = {(id(draft.original), index, at): start for at, start in enumerate(known, len(eqn.invars))}
        if self.sites.keys().isdisjoint(starts):
            return eqn
        aval, result = jax.core.ShapedArray((), np.int32), eqn.outvars[0].aval
        operands = [
            draft.input_for(site, aval) if site in self.sites else Literal(_jax.typed_copy(start, aval), aval)
            for site, start in starts.items()
        ]
        for at, operand in enumerate(operands):
            for cast in _jax.varying_like(operand, result, eqn):
                draft.eqns.append(cast)
                operands[at] = cast.outvars[0]
        shape, sharding = result.shape, result.sharding  # type: ignore[attr-defined]
        if eqn.primitive is primitives.slice_p:
            params = {"slice_sizes": shape}
            return eqn.replace(
                primitive=primitives.dynamic_slice_p, params=params, invars=[*eqn.invars, *operands]
            )
        (block, filler), filled = eqn.invars, Var(result)
        params = {
            "shape": shape,
            "broadcast_dimensions": (),
            "sharding": sharding if any(sharding.spec) else None,
        }
        draft.eqns.append(eqn.replace([filler], [filled], primitives.broadcast_in_dim_p, params))
        return eqn.replace(
            primitive=primitives.dynamic_update_slice_p, params={}, invars=[filled, block, *operands]
        )

    def through_tape(self, outer: _Lifting, eqn: JaxprEqn, tape: Repeating) -> JaxprEqn:
        drafts = [self.draft(body) for body, _ in tape.repeats()]
        if not (passed := outer.inputs_for(drafts)) and self.keep_rules:
            return eqn
        bodies, avals = [draft.finish(passed) for draft in drafts], [var.aval for var in passed.values()]
        params = {"tape": tape.with_leading_inputs(bodies, avals)}
        return eqn.replace(params=params, invars=[*passed.values(), *eqn.invars])

    def through_bodies(self, outer: _Lifting, eqn: JaxprEqn) -> JaxprEqn:
        """`eqn`, passing on to its bodies the values that were lifted out of them."""
        plain = as_plain_call(eqn)
        primitive, params = plain.primitive, dict(plain.params)
        bodies = {key: params[key] if key == "branches" else (params[key],) for key in call_of(plain).bodies}
        drafts = {key: [self.draft(body) for body in group] for key, group in bodies.items()}
        passed = outer.inputs_for([draft for group in drafts.values() for draft in group])
        if self.keep_rules and not passed:
            return eqn
        for key, group in drafts.items():
            finished = tuple(draft.finish(passed) for draft in group)
            params[key] = finished if key == "branches" else finished[0]

        extra, operands = list(passed.values()), list(eqn.invars)
        if primitive is P.while_:
            operands[params["cond_nconsts"] : params["cond_nconsts"]] = extra
        if primitive is P.remat2 and not self.keep_rules:
            params["policy"] = None
        start = 1 if primitive is P.cond else 0  # after the index of the branch
        operands[start:start] = extra
        return plain.replace(params=_jax.with_leading_inputs(primitive, params, len(extra)), invars=operands)
