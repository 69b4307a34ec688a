"""All that Python can tell about a trace, under `jax.jit` and with its loops captured."""

import dataclasses
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

import reroll
from reroll.capture.session import active

LOG = []  # for a program's effects
X, XS = np.float32([0.3, -0.7, 1.1]), np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
BY_NUMPY = {
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "reshape": lambda x, new_sizes, **_: x.reshape(new_sizes),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]), shape
    ),
}


def described(value, arrays, identities):
    """All that Python can tell about `value`, with its arrays moved to `arrays`."""
    if id(value) in identities and isinstance(value, list | dict):  # it may hold itself
        return identities[id(value)][0]
    identity = identities.setdefault(id(value), (len(identities), value))[0]
    if isinstance(value, jax.Array):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        arrays.append(jax.random.key_data(value) if is_key else value)
        return identity, isinstance(value, jax.core.Tracer), str(jax.typeof(value))
    if not isinstance(value, list | dict) and not dataclasses.is_dataclass(value):
        if identity == len(identities) - 1:
            del identities[id(value)]
        if not isinstance(value, tuple):
            return type(value).__name__, "function" if callable(value) else repr(value)
        identity = None
    parts = (
        value.items()
        if isinstance(value, dict)
        else vars(value).items()
        if dataclasses.is_dataclass(value)
        else enumerate(value)
    )
    return identity, type(value).__name__, [(key, described(part, arrays, identities)) for key, part in parts]


def evaluated(closed, args):
    """Equation by equation, inside calls too, so that XLA compiles nothing for one program alone."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *args], strict=True)
    )

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        name, params, operands = eqn.primitive.name, eqn.params, read(eqn.invars)
        if name == "cond":
            results = evaluated(params["branches"][int(operands[0])], operands[1:])
        elif name in ("jit", "remat2"):
            results = evaluated(params["jaxpr"], operands)
        elif name in BY_NUMPY and isinstance(eqn.outvars[0].aval.dtype, np.dtype):
            results = [
                np.asarray(BY_NUMPY[name](*map(np.asarray, operands), **params), eqn.outvars[0].aval.dtype)
            ]
        elif name == "unstack":
            results = np.moveaxis(operands[0], params["axis"], 0)
        else:
            results = eqn.primitive.bind(*operands, **params)
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _outcome(program, jit):
    seen, remarks = [], {}
    file = program.__code__.co_filename

    def fn(x, xs):
        arrays = []
        try:
            seen.append(described(program(x, xs), arrays, {}))
        finally:
            remarks.update(active.session.remarks if active.session else {})
        return arrays

    LOG.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            arrays = jit(fn)(X, XS)
        except Exception as error:
            lines = [
                each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file
            ]
            arrays = []
            seen.append((type(error), str(error).partition("\n")[0], lines))
    seen += list(LOG), [(each.category, str(each.message), each.lineno) for each in caught]
    return seen, arrays, remarks


def compared(program):
    """Check that `program(X, XS)` does what it does under `jax.jit`. Returns the remarks on its own loops."""
    theirs, expected, _ = _outcome(program, jax.jit)
    ours, actual, remarks = _outcome(program, lambda fn: reroll.jit(fn, cache=False))
    assert ours == theirs, f"{ours}\n{theirs}"
    for one, other in zip(actual, expected, strict=True):
        if jnp.issubdtype(other.dtype, jnp.inexact):
            tolerance = max(4 * float(jnp.finfo(other.dtype).eps), 1e-4)
            np.testing.assert_allclose(np.complex128(one), np.complex128(other), tolerance, tolerance / 10)
        else:
            np.testing.assert_array_equal(one, other)
    return {place: remark for place, remark in remarks.items() if place.file != __file__}
