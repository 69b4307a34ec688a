"""Seeing `jnp.roll` and its gradient as one operation, whatever the shift.

JAX traces them as calls that cut and join pieces, whose shapes differ from one shift to the next.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from reroll import _jax
from reroll.loops.ops import Load, Rotate

if TYPE_CHECKING:
    from reroll.loops.read.reader import Reader

_ZERO = -1  # in place of a position, where an array was padded
Sources = list[np.ndarray]  # for each axis, the position in the input that each element comes from


def read_roll(reader: "Reader", eqn: JaxprEqn, args: tuple[int, ...]) -> int | None:
    if eqn.params["name"] != "_roll_static" or len(args) != 1 or not _jax.is_plain_call(eqn):
        return None
    kind, body = reader.graph.types[args[0]], eqn.params["jaxpr"]
    if not kind.nbytes or not kind.stackable or not kind.aval.sharding.mesh.empty:
        return None
    if (Rotate, body) not in reader.made:
        reader.made[Rotate, body] = _rotation(body)
    if (starts := reader.made[Rotate, body]) is None:
        return None
    if (Rotate, kind) not in reader.made:
        load = Load(len(body.eqns) + 1, 0, math.prod(kind.shape) / 2, kind.nbytes, shuffles=True)
        reader.made[Rotate, kind] = Rotate("roll", (kind,), load)
    return reader.add(reader.made[Rotate, kind], (args[0], *map(reader.graph.index, starts)), eqn)


def _rotation(body: ClosedJaxpr) -> list[int] | None:
    """For each axis, the position that comes first in the result. None if `body` is no rotation."""
    jaxpr: Any = body.jaxpr
    if len(jaxpr.invars) != 1 or len(jaxpr.outvars) != 1 or body.consts:
        return None
    shape = jaxpr.invars[0].aval.shape
    known: dict[Any, Sources] = {jaxpr.invars[0]: [np.arange(size) for size in shape]}
    for eqn in jaxpr.eqns:
        operands = [known[atom] for atom in eqn.invars if type(atom) is not Literal]
        if not operands or (results := _follow(eqn, operands)) is None:
            return None
        known.update(zip(eqn.outvars, results))
    if type(jaxpr.outvars[0]) is Literal or jaxpr.outvars[0].aval.shape != shape:
        return None
    sources = known[jaxpr.outvars[0]]
    rotated = all(np.array_equal(axis, (np.arange(len(axis)) + axis[0]) % len(axis)) for axis in sources)
    return [int(axis[0]) for axis in sources] if rotated else None


def _follow(eqn: JaxprEqn, operands: list[Sources]) -> list[Sources] | None:
    first, params = operands[0], eqn.params
    differing = [
        at for at, axes in enumerate(zip(*operands)) if not all(np.array_equal(axes[0], a) for a in axes)
    ]

    def along(axis: int, positions: np.ndarray) -> Sources:
        return [*first[:axis], positions, *first[axis + 1 :]]

    match eqn.primitive.name:
        case "slice" if params["strides"] is None or set(params["strides"]) == {1}:
            bounds = zip(first, params["start_indices"], params["limit_indices"])
            return [[axis[start:limit] for axis, start, limit in bounds]]
        case "split":
            pieces = np.split(first[params["axis"]], np.cumsum(params["sizes"])[:-1])
            return [along(params["axis"], piece) for piece in pieces]
        case "concatenate" if len(operands) == len(eqn.invars) and set(differing) <= {params["dimension"]}:
            return [
                along(params["dimension"], np.concatenate([one[params["dimension"]] for one in operands]))
            ]
        case "pad" if _pads_with_zeros(eqn):
            widths = (entry[:2] for entry in params["padding_config"])
            return [[np.pad(axis, width, constant_values=_ZERO) for axis, width in zip(first, widths)]]
        case "add_any" if len(operands) == 2 and len(differing) == 1:
            terms = [one[differing[0]] for one in operands]
            return [along(differing[0], np.maximum(*terms))] if (np.minimum(*terms) == _ZERO).all() else None
    return None


def _pads_with_zeros(eqn: JaxprEqn) -> bool:
    filler = eqn.invars[1]
    plain = all(
        low >= 0 and high >= 0 and not interior for low, high, interior in eqn.params["padding_config"]
    )
    return plain and type(filler) is Literal and filler.val == 0
