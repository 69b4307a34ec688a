"""Products with a mask. XLA turns `x * convert(flags)` into a select, so a NaN that is masked vanishes.

It must see the conversion to do so, and rolling parts the two. So such a product is read as a select.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import closed_call_p

from reroll.ir.bodies import bodies_of, distinct_examples, map_bodies, map_equations
from reroll.ir.flat import size_of
from reroll.ir.primitives import FACTS, P, call_of, facts_of
from reroll.ir.splice import avals_of, bind, traced_for

_SEEN_THROUGH = P("reshape squeeze broadcast_in_dim convert_element_type copy stop_gradient name pvary")
_CASTS = P("convert_element_type dot_general")  # a product converts its operands
_CUTS = P("slice dynamic_slice split unstack")

_MaskUses = dict[Var, tuple[int, ...]]  # the operands that are masks, by the result of a product or a call


class Masks:
    def __init__(self, program: ClosedJaxpr, platform: str) -> None:
        self._top = program.jaxpr.eqns
        self._widens = platform == "cpu"  # its narrow floats, before it looks for the pattern
        # A body may get a mask from one caller and none from another, so each reading has its own uses.
        self._uses: dict[Hashable, _MaskUses] = collections.defaultdict(dict)
        self._cut: set[Var] = set()  # masks used row by row, which a batch must not show to XLA whole
        self._constants: set[Var] = set()
        self._read: dict[Hashable, list[bool]] = {}
        self._selects: dict[Hashable, ClosedJaxpr] = {}
        casts = (avals_of(eqn) for eqn in distinct_examples(program) if eqn.primitive in _CASTS)
        if any(self._makes_mask(operand, avals[-1]) for avals in casts for operand in avals[:-1]):
            self._results(program, ())
        self._all_uses = {var: at for uses in self._uses.values() for var, at in uses.items()}

    def as_selects(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        done: dict[tuple[int, int], tuple[ClosedJaxpr, Any]] = {}

        def rewrite(body: ClosedJaxpr, uses: _MaskUses) -> ClosedJaxpr:
            def visit(eqn: JaxprEqn) -> JaxprEqn:
                masked = uses.get(eqn.outvars[0], ()) if eqn.outvars else ()
                is_call = eqn.primitive not in FACTS
                return self._as_select(self._with_bodies(eqn, masked, as_read) if is_call else eqn, masked)

            if (key := (id(body), id(uses))) not in done:
                done[key] = map_equations(body, visit), body
            return done[key][0]

        def as_read(body: ClosedJaxpr, given: tuple[int, ...]) -> ClosedJaxpr:
            return rewrite(body, self._uses.get((id(body.eqns), given), self._all_uses))

        return rewrite(jaxpr, self._all_uses) if self._all_uses or self._cut else jaxpr

    def _with_bodies(
        self, eqn: JaxprEqn, masked: tuple[int, ...], as_read: Callable[..., ClosedJaxpr]
    ) -> JaxprEqn:
        return map_bodies(eqn, lambda body: as_read(body, masked))

    def _through(self, eqn: JaxprEqn, masked: tuple[int, ...], uses: _MaskUses) -> list[Var]:
        """Read the bodies of `eqn`, and give those of its results that are masks."""
        inlines = call_of(eqn).inlines
        if inlines and masked and eqn.outvars:
            uses[eqn.outvars[0]] = masked
        results = [self._results(body, masked if inlines else ()) for body in bodies_of(eqn)]
        return [var for own in results for var, is_mask in zip(eqn.outvars, own) if is_mask and inlines]

    def _as_select(self, eqn: JaxprEqn, masked: tuple[int, ...]) -> JaxprEqn:
        if eqn.primitive is P.convert_element_type and eqn.outvars[0] in self._cut:
            at = None
        elif eqn.primitive in (P.mul, P.dot_general) and masked:
            at = masked[-1]
        else:
            return eqn

        def select(*operands: Any) -> list[Any]:
            if eqn.primitive is P.dot_general:
                return bind(eqn, [_zeroed(operands[at or 0], x) for x in operands])
            (result,) = bind(eqn, operands)
            return [_zeroed(operands[at or 0], result)]

        if (key := (at, eqn.primitive, *eqn.params.items(), eqn.ctx, *avals_of(eqn))) not in self._selects:
            self._selects[key] = traced_for(eqn, select)
        return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": self._selects[key]})

    def _results(self, body: Any, given: tuple[int, ...]) -> list[bool]:
        """Which results of `body` are masks, if the inputs at the positions `given` are."""
        if (id(body), given) not in self._read:
            self._read[id(body), given] = self._find(getattr(body, "jaxpr", body), given)
        return self._read[id(body), given]

    def _find(self, jaxpr: Any, given: tuple[int, ...]) -> list[bool]:
        # XLA converts constants and broadcasts early, and then has no pattern to find.
        masks, constants, broadcasts = {jaxpr.invars[at] for at in given}, self._constants, set()
        constants.update(jaxpr.constvars)
        uses = self._uses[id(jaxpr.eqns), given]
        turned: dict[Var, tuple[Var, tuple[int, ...]]] = {}  # transposes: of what, and by which permutation
        reshapes = _Reshapes(jaxpr.invars if jaxpr.eqns is self._top else ())
        for eqn in jaxpr.eqns:
            primitive, operands = eqn.primitive, [atom for atom in eqn.invars if type(atom) is not Literal]
            reshapes.read(eqn, [x for x in operands if x not in broadcasts and x not in constants], masks)
            masked: tuple[int, ...] = ()
            if not masks.isdisjoint(operands):
                masked = tuple(at for at, x in enumerate(eqn.invars) if type(x) is not Literal and x in masks)
            if not facts_of(eqn).pure:
                masks.update(self._through(eqn, masked, uses))
            elif primitive is not P.iota and constants.issuperset(operands):
                constants.update(eqn.outvars)
            elif primitive is P.transpose:
                (source,), (result,), order = operands, eqn.outvars, eqn.params["permutation"]
                origin, before = turned.get(source, (source, range(len(order))))
                turned[result] = origin, (order := tuple(before[axis] for axis in order))
                if origin in broadcasts:
                    broadcasts.add(result)
                elif origin in masks and list(order) == sorted(order):
                    masks.add(result)
            elif primitive is P.mul:
                # A transpose hides the conversion, unless XLA can move it past the product.
                both = [turned[operand] for operand in operands if operand in turned]
                if len(both) == 2 and both[0][1] == both[1][1]:
                    masked = tuple(at for at, (origin, _) in enumerate(both) if origin in masks)
                for at in masked:
                    if _is_like_result(eqn, at) and not reshapes.hide(eqn.invars[at], eqn.invars[1 - at]):
                        uses[eqn.outvars[0]] = (at,)
            elif primitive is P.dot_general and _is_inner_product(eqn):
                *given_avals, made = avals_of(eqn)
                for at, (atom, aval) in enumerate(zip(eqn.invars, given_avals)):
                    is_flags = self._makes_mask(aval, made) and type(atom) is not Literal
                    is_flags = is_flags and atom not in constants and atom not in broadcasts
                    if is_flags or (at in masked and aval.dtype == made.dtype):
                        uses[eqn.outvars[0]] = (at,)
            elif primitive in _CUTS:
                self._cut.update(masks.intersection(operands))
            elif primitive in _SEEN_THROUGH:
                (source, *_), (result,) = operands, eqn.outvars
                if source in broadcasts or size_of(source) != size_of(result):
                    broadcasts.add(result)
                elif _is_like_result(eqn, 0) if masked else self._makes_mask(source.aval, result.aval):
                    masks.add(result)
        return [type(atom) is not Literal and atom in masks for atom in jaxpr.outvars]

    def _makes_mask(self, source: Any, result: Any) -> bool:
        if source.dtype != bool or not jnp.issubdtype(result.dtype, jnp.inexact):
            return False
        return result.dtype.kind in "fc" or not self._widens


class _Reshapes:
    """A reshape after the conversion hides it, unless XLA can move that reshape past the product.

    It can if the other operand is a reshape from the same shape. Where that is in doubt, the NaN vanishes.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        # The shapes in which XLA may compute a value. For one that is missing, any.
        self._sources = {var: {getattr(var.aval, "shape", None)} for var in inputs}
        self._converted_as: dict[Var, tuple[int, ...]] = {}  # for a mask that was reshaped afterwards

    def read(self, eqn: JaxprEqn, arrays: list[Any], masks: set[Var]) -> None:
        """`arrays` are its operands, less the constants and broadcasts, which take any shape."""
        if not (known := [array for array in arrays if array in self._sources]):
            return
        source, results = known[0], list[Any](eqn.outvars)
        if eqn.primitive in _SEEN_THROUGH and size_of(source) == size_of(results[0]):
            self._sources[results[0]] = self._sources[source]
            if source in masks:
                self._converted_as[results[0]] = self._converted_as.get(source, source.aval.shape)
        elif eqn.primitive in _CUTS - {P.unstack}:
            # XLA may cut a reshaped array before it reshapes it.
            if self._sources[source] == {source.aval.shape} and source is eqn.invars[0]:
                self._sources.update((result, {result.aval.shape}) for result in results)
        elif facts_of(eqn).elementwise:
            # An operand that is smaller than the result is a broadcast too.
            full = [self._sources[array] for array in known if size_of(array) == size_of(results[0])]
            if full:
                self._sources[results[0]] = {results[0].aval.shape, *set.intersection(*full)}

    def hide(self, mask: Any, other: Any) -> bool:
        if self._converted_as.get(mask, mask.aval.shape) == mask.aval.shape or type(other) is Literal:
            return False
        # Reshapes that lead back to a shape cancel out, whatever the other operand is.
        return other in self._sources and self._sources[mask].isdisjoint(
            {mask.aval.shape, *self._sources[other]}
        )


def _zeroed(mask: Any, array: Any) -> Any:
    """JAX would cache the trace of a `jnp.where` with this line of the user's, and reuse it for others."""
    return lax.select(jnp.broadcast_to(mask == 0, array.shape), jnp.zeros(array.shape, array.dtype), array)


def _is_inner_product(eqn: JaxprEqn) -> bool:
    """Whether XLA turns it into an elementwise product and a sum."""
    (summed, also_summed), (batch, also_batch) = eqn.params["dimension_numbers"]
    ranks = {aval.ndim for aval in avals_of(eqn)[:2]}
    return (summed, batch) == (also_summed, also_batch) and ranks == {len(summed) + len(batch)}


def _is_like_result(eqn: JaxprEqn, at: int) -> bool:
    avals = avals_of(eqn)
    return avals[at].dtype == avals[-1].dtype and size_of(eqn.invars[at]) == size_of(eqn.outvars[0])
