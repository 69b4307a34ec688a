"""Checking a padded program against the traced one, step by step.

Each step claims that some arrays hold the results of a traced equation, in a box, given that others hold its
operands. Data movement is checked by following where each element comes from. Arithmetic must be the traced
operation, with its axes lined up, and with a neutral value in all the padding that it combines.
"""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive
from jax.lax import GatherScatterMode

from reroll._jax.primitives import P
from reroll.errors import CheckError
from reroll.verify.pending import postponable
from reroll.verify.pictures import (
    COPIES,
    Picture,
    arrays_of,
    cut,
    filled,
    is_same_picture,
    moved,
    number,
    placed,
    require,
    source_of,
    whole,
)


class Embedded(NamedTuple):
    """The claim that `array` has the elements of the traced `value`, starting at `offsets`."""

    value: Any
    array: Any
    offsets: tuple[int, ...]

    @staticmethod
    def exactly(atom: Any) -> "Embedded":
        return Embedded(atom, atom, (0,) * len(getattr(atom.aval, "shape", ())))


class PaddedStep(NamedTuple):
    traced: JaxprEqn | None  # None if it only copies its operands into other arrays
    operands: list[Embedded]
    eqns: list[Any]
    results: list[Embedded]


@postponable
def verify_padding(
    traced: ClosedJaxpr, steps: Sequence[PaddedStep | JaxprEqn], results: Sequence[Any]
) -> None:
    """Raise `CheckError` unless `steps` give the `results` of `traced`. A bare equation is one of its own."""
    exact = {id(var) for var in (*traced.jaxpr.constvars, *traced.jaxpr.invars)}
    proven = set[Hashable]()

    def is_there(atom: Any) -> bool:
        return id(atom) in exact or type(atom) is Literal

    def is_proven(held: Embedded) -> bool:
        if held.array is held.value:
            return not any(held.offsets) and is_there(held.value)
        return (id(held.value), id(held.array), held.offsets) in proven

    covered = (step.traced if isinstance(step, PaddedStep) else step for step in steps)
    require(_are_same(list(filter(None, covered)), traced.eqns), "an equation is lost")
    for step in steps:
        if not isinstance(step, PaddedStep):
            require(all(map(is_there, step.invars)), "an operand is not what was traced")
            exact.update(map(id, step.outvars))
            continue
        require(all(map(is_proven, step.operands)), "an operand is not what was traced")
        _check_step(step)
        for held in step.results:
            if held.array is held.value:
                exact.add(id(held.value))
            else:
                proven.add((id(held.value), id(held.array), held.offsets))
    for value, array in zip(traced.jaxpr.outvars, results, strict=True):
        held = Embedded.exactly(value)._replace(array=array)
        require(is_proven(held) and _is_exact(held), "a result is not what was traced")


def _are_same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def _is_exact(held: Embedded) -> bool:
    return held.array is held.value or held.array.aval.shape == held.value.aval.shape


def _is_pointwise(traced: JaxprEqn, ends: Sequence[Embedded]) -> bool:
    """The commonest step: arithmetic on scalars and on arrays that all lie alike."""
    if traced.primitive not in _POINTWISE:
        return False
    arrays = [(offsets, value.aval.shape, array.aval.shape) for value, array, offsets in ends if offsets]
    return len(arrays) > 1 and arrays.count(arrays[0]) == len(arrays)


def _is_window(traced: JaxprEqn, step: PaddedStep) -> bool:
    """The commonest copy: a slice for a slice. Both start at the same element."""
    (source,), (eqn,), (window,) = step.operands, step.eqns, step.results
    if eqn.primitive is not P.slice or eqn.params["strides"] or traced.params["strides"]:
        return False
    starts, add = eqn.params["start_indices"], operator.add
    return (
        _are_same(eqn.invars + eqn.outvars, [source.array, window.array])
        and tuple(map(add, starts, window.array.aval.shape)) == eqn.params["limit_indices"]
        and min(starts, default=0) >= 0
        and all(map(operator.le, eqn.params["limit_indices"], source.array.aval.shape))
        and [*map(add, starts, window.offsets)] == [*map(add, traced.params["start_indices"], source.offsets)]
    )


def _check_step(step: PaddedStep) -> None:
    traced, operands, eqns, results = step
    values, ends = [held.value for held in (*operands, *results)], (*operands, *results)
    if traced is None:
        require(_are_same(values[: len(operands)], values[len(operands) :]), "a copy is of another value")
    else:
        require(_are_same(values, traced.invars + traced.outvars), "a step has other operands")
        if len(eqns) == 1 and eqns[0].params is traced.params and eqns[0].primitive is traced.primitive:
            is_bare = _are_same([held.array for held in ends], eqns[0].invars + eqns[0].outvars)
            if is_bare and (_is_pointwise(traced, ends) or all(map(_is_exact, ends))):
                return
    for value, array, offsets in ends:
        if array is value and not any(offsets):
            continue
        fits = array.aval.dtype == value.aval.dtype
        for offset, size, length in zip(offsets, value.aval.shape, array.aval.shape, strict=True):
            fits = fits and 0 <= offset <= length - size
        require(fits, "an array cannot hold its value")
    if traced and traced.primitive is P.slice and len(eqns) == 1 and _is_window(traced, step):
        return
    if traced and traced.primitive is P.dynamic_slice:
        return _check_indexing(step)
    contents = {id(held.array): whole(held.array) for held in operands if type(held.array) is not Literal}
    computes = traced is not None and traced.primitive not in COPIES
    for eqn in eqns[:-1] if computes else eqns:
        contents[id(eqn.outvars[0])] = moved(eqn, [_contents(atom, contents) for atom in arrays_of(eqn)])
    if traced and computes:
        _check_arithmetic(traced, step, [_contents(atom, contents) for atom in eqns[-1].invars])
        return
    expected = list(map(_view, operands[: len(arrays_of(traced))] if traced else operands))
    for held, wanted in zip(results, [moved(traced, expected)] if traced else expected):
        found = cut(_contents(held.array, contents), held.offsets, held.value.aval.shape)
        require(is_same_picture(found, wanted, held.value.aval.shape), "an element comes from another place")


def _check_indexing(step: PaddedStep) -> None:
    """A block at traced starts. It takes an axis whole, or starts where it did among the array's elements."""
    (source, *given), (block,), (*before, eqn) = step.operands, step.results, step.eqns
    is_read = eqn.primitive is P.dynamic_slice and eqn.params == {"slice_sizes": block.array.aval.shape}
    require(
        is_read and _are_same([eqn.invars[0], *eqn.outvars], [source.array, block.array]), "a read differs"
    )
    producers = {id(one.outvars[0]): one for one in before}

    def spelling(atom: Any) -> Hashable:
        one = producers.get(id(atom))
        return (one.primitive, *map(spelling, one.invars)) if one else source_of(atom)

    frames = (zip(held.offsets, held.value.aval.shape, held.array.aval.shape) for held in (source, block))
    for old, new, start, traced in zip(*frames, eqn.invars[1:], given, strict=True):
        bare, dtype, (offset, size, length) = source_of(traced.array), traced.array.aval.dtype, old
        right = [bare] if old == new or size == length else []
        if new[1] == new[2] and dtype in (np.int32, np.int64):
            inside = P.clamp, number(0, dtype), bare, number(size - new[1], dtype)
            right.append((P.add, inside, number(offset, dtype)))
        require((old == new or new[1] == new[2]) and spelling(start) in right, "a block starts elsewhere")


def _contents(atom: Any, known: dict[int, Picture]) -> Picture:
    require(id(atom) in known or type(atom) is Literal, "a step reads more than its operands")
    return known.get(id(atom)) or whole(atom)


def _view(held: Embedded) -> Picture:
    return [((0,) * len(held.offsets), held.value.aval.shape, source_of(held.array), held.offsets)]


# --- Arithmetic ---

_POINTWISE = P(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to
    erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
    polynomial population_count pow pvary real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh
    tanpi xor"""
)
_ZERO_IS_NEUTRAL = P("reduce_sum reduce_or reduce_xor cumsum dot_general gather scatter_add")
_HIGHEST, _LOWEST = P("reduce_max cummax argmax"), P("reduce_min cummin argmin")
_REDUCES = P("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
_DROPS = P("scatter scatter_sub scatter_mul scatter_min scatter_max")
_ACCUMULATES = P("cumsum cumprod cummax cummin")

AxisEnd = tuple[
    int, int
]  # the position of an operand or, counted from the end, of a result; and one of its axes


def _check_arithmetic(traced: JaxprEqn, step: PaddedStep, contents: list[Picture]) -> None:
    eqn, ends = step.eqns[-1], [*step.operands, *step.results]
    primitive, params, shape = traced.primitive, traced.params, ends[-1].array.aval.shape
    wanted = {"shape": shape, "new_sizes": shape, "unique_indices": False, "indices_are_sorted": False}
    require(eqn.primitive is primitive and eqn.params.keys() == params.keys(), "an operation differs")
    for name, value in eqn.params.items():
        require(value == wanted[name] if name in wanted else value is params[name], "a parameter differs")
    require(_are_same(eqn.outvars, [held.array for held in step.results]), "a result is not the operation's")

    # For each axis: where the value starts, its length, and the array's length.
    frames = [list(zip(held.offsets, held.value.aval.shape, held.array.aval.shape)) for held in ends]
    if primitive is P.rev:
        for axis in params["dimensions"]:
            start, size, length = frames[0][axis]
            frames[0][axis] = length - size - start, size, length
    carried, combined = lined_up(traced, frames)
    for group in (*carried, *combined):
        require(len({frames[at][axis] for at, axis in group}) == 1, "two axes are not lined up")
    grouped = {(at % len(ends), axis) for group in (*carried, *combined) for at, axis in group}
    for at, axes in enumerate(frames):
        is_safe = all(size == length or (at, axis) in grouped for axis, (_, size, length) in enumerate(axes))
        require(is_safe, f"a `{primitive.name}` cannot be padded along that axis")
    if primitive in (P.iota, P.argmax, P.argmin):
        (counted,) = params["axes"] if "axes" in params else [params["dimension"]]
        require(frames[0][counted][0] == 0, "positions are counted from the padding")

    for at, (held, atom, picture) in enumerate(zip(step.operands, eqn.invars, contents, strict=True)):
        require(atom.aval.shape == held.array.aval.shape, "an operand has another shape")
        axes_combined = {axis for group in combined for position, axis in group if position == at}
        if atom is held.array and not axes_combined:
            continue
        corner = [0 if axis in axes_combined else start for axis, start in enumerate(held.offsets)]
        region = tuple(
            [length if axis in axes_combined else size for axis, (_, size, length) in enumerate(frames[at])]
        )
        expected = placed(_view(held), list(map(operator.sub, held.offsets, corner)))
        if region != held.value.aval.shape:
            expected = filled(_neutral(primitive, at, atom.aval.dtype), region) + expected
        require(is_same_picture(cut(picture, corner, region), expected, region), "padding is not masked")


def lined_up(
    eqn: JaxprEqn, frames: list[list[tuple[int, int, int]]]
) -> tuple[list[list[AxisEnd]], list[list[AxisEnd]]]:
    """The groups of axes whose positions are independent of each other, and those whose are combined."""
    shapes = [atom.aval.shape for atom in eqn.invars + eqn.outvars]  # type: ignore[attr-defined]
    primitive, params, first, result = eqn.primitive, eqn.params, shapes[0], shapes[-1]

    def others(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
        return [axis for axis in range(len(shape)) if axis not in axes]

    def to_result(sources: Sequence[Sequence[AxisEnd]]) -> list[list[AxisEnd]]:
        return [[*source, (-1, axis)] for axis, source in zip(range(len(result)), sources, strict=True)]

    def is_spread(at: int, axis: int) -> bool:
        return frames[at][axis] == (0, 1, 1)

    if primitive in _POINTWISE or primitive in (P.iota, P.rev):
        arrays = [(at, shape) for at, shape in enumerate(shapes[:-1]) if shape]
        require(all(len(shape) == len(result) for _, shape in arrays), "operands differ in rank")
        sources = [[(at, axis) for at, _ in arrays if not is_spread(at, axis)] for axis in range(len(result))]
        # With no operand to give it its length, the result has one element there too.
        return to_result([own or [(at, axis) for at, _ in arrays] for axis, own in enumerate(sources)]), []
    if primitive is P.broadcast_in_dim:
        kept = {
            new: [(0, old)] for old, new in enumerate(params["broadcast_dimensions"]) if not is_spread(0, old)
        }
        return to_result([kept.get(axis, []) for axis in range(len(result))]), []
    if primitive is P.transpose:
        return to_result([[(0, axis)] for axis in params["permutation"]]), []
    if primitive is P.squeeze or (primitive is P.reshape and params["dimensions"] is None):
        padded = ([axis for axis, (_, size, length) in enumerate(own) if size != length] for own in frames)
        pairs = ((old, new) for old, new in zip(*padded) if math.prod(first[:old]) == math.prod(result[:new]))
        groups = [[(0, old), (-1, new)] for old, new in pairs]
        squeezed = params["dimensions"] or ()
        return [group for group in groups if group[0][1] not in squeezed], []
    if primitive in (P.stack, P.unstack):
        stacked, rows = (-1, range(len(shapes) - 1)) if primitive is P.stack else (0, range(1, len(shapes)))
        kept_axes = enumerate(others(shapes[stacked], [params["axis"]]))
        return [[(stacked, axis), *[(row, own) for row in rows]] for own, axis in kept_axes], []
    if primitive in _REDUCES:
        kept_ends = [[(0, axis)] for axis in others(first, params["axes"])]
        return to_result(kept_ends), [[(0, axis)] for axis in params["axes"]]
    if primitive in _ACCUMULATES:
        groups = to_result([[(0, axis)] for axis in range(len(first))])
        return groups, [groups[params["axis"]]]
    if primitive is P.dot_general:
        summed, batch = ([[(0, a), (1, b)] for a, b in zip(*pair)] for pair in params["dimension_numbers"])
        shared = {end for group in summed + batch for end in group}
        free = [[(at, axis)] for at in (0, 1) for axis in range(len(shapes[at])) if (at, axis) not in shared]
        return to_result(batch + free), summed
    if primitive in _DROPS:
        require(params["mode"] is GatherScatterMode.FILL_OR_DROP, "an update out of range is not dropped")
    if primitive in (P.gather, P.scatter_add, *_DROPS):
        _, _, _, _, paired = numbers = params["dimension_numbers"]  # `paired` axes run along the array's too
        rows_at, window = (
            (-1, numbers.offset_dims) if primitive is P.gather else (2, numbers.update_window_dims)
        )
        rows_axes = enumerate(others(shapes[rows_at], window))
        return [], [[(1, own), (rows_at, axis)] for own, axis in rows_axes if own not in paired]
    raise CheckError(f"in the padded program, a `{primitive.name}` cannot be padded")


def _neutral(primitive: Primitive, position: int, dtype: Any) -> Hashable:
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    if primitive is P.scatter_add and position == 2 and is_inexact:  # only adding -0.0 keeps every sign
        return number(-np.zeros((), dtype), dtype)
    if primitive in _DROPS:
        require(position == 2 or dtype in (np.int32, np.int64), "no index is sure to be out of range")
        return number(0 if position == 2 else np.iinfo(dtype).min, dtype)
    if primitive in _ZERO_IS_NEUTRAL:
        return number(0, dtype)
    require(dtype.kind != "c", f"no complex number is neutral in a `{primitive.name}`")
    if primitive in (P.reduce_prod, P.cumprod):
        return number(1, dtype)
    if primitive is P.reduce_and:
        return number(np.invert(np.zeros((), dtype)), dtype)
    require(primitive in _HIGHEST or primitive in _LOWEST, f"nothing is neutral in a `{primitive.name}`")
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        least, most = (-np.inf, np.inf) if is_inexact else (False, True)  # type: ignore[assignment]
    return number(least if primitive in _HIGHEST else most, dtype)
