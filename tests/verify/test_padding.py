"""The checks of the padding pass catch each kind of mistake that it could make."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rolling import normal, rolled_jaxpr

from reroll.errors import RewriteWarning
from reroll.ir.primitives import P
from reroll.loops.ragged import axes, canonical, cotangents, emit, lists, stages
from reroll.loops.ragged.equations import Equations


@pytest.fixture(autouse=True)
def always_padded():
    """A wrong program may not pay, and would then be declined before it is checked."""
    with mock.patch.object(stages, "judge", lambda _, form, model: form):
        yield


def fn(x):
    table, pieces = jnp.zeros((12, 12)), []
    for i in range(12):
        row = x[i:] * x[: 12 - i][::-1] + jnp.arange(12 - i)
        table = table.at[i, i:].set(row - row.max() + row[jnp.argmin(row)])
        pieces.append(row)
    return table, jnp.concatenate(pieces)


def wrapped(owner, name, change):
    """`owner.name`, called with other arguments."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **params: original(*change(*args), **params))


Emitter = emit._PaddedEmitter
MISTAKES = {
    "no mask": mock.patch.object(Emitter, "_masked", lambda self, array, *_: array),
    "a longer mask": wrapped(Emitter, "_masked", lambda *args: (*args[:-1], [size + 1 for size in args[-1]])),
    "zeros in a maximum": mock.patch.object(emit, "neutral", lambda *_: 0),
    "no shift": wrapped(
        Emitter, "_shifted", lambda self, array, by, shape: (self, array, [0] * len(by), shape)
    ),
    "positions from the padding": mock.patch.object(emit, "SEARCHES", ()),
    "another block": wrapped(
        canonical, "_starts", lambda *args: (*args[:-1], args[-1] and [0, *args[-1][1:]])
    ),
    "an index from the padding": wrapped(
        Equations, "add", lambda self, p, *rest: (self, P.sub if p is P.add else p, *rest)
    ),
    "writes at the start": wrapped(
        Equations, "write", lambda *args: (*args[:3], [0] * len(args[3]), *args[4:])
    ),
}


def test_the_program_is_padded():
    assert len(rolled_jaxpr(fn, normal(12), optimize="compile").eqns) < 100


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught(mistake):
    with MISTAKES[mistake], pytest.raises(RewriteWarning, match="in the padded program"):
        rolled_jaxpr(fn, normal(12), optimize="compile")


def listed(x):
    values = [x[0]]
    for i in range(1, 12):
        values.append(x[i] * jnp.cumsum(jnp.array(values)).sum())
    return values[-1]


def misplaced(find):
    def find_pieces(eqns):
        pieces = find(eqns)
        total = next(piece.whole for piece in pieces.values() if isinstance(piece.whole, cotangents._Sum))
        total.right = total.left
        return pieces

    return find_pieces


@pytest.mark.parametrize(
    ("mistake", "failure"),
    [
        (mock.patch.object(lists, "source_of", lambda atom: "all alike"), "a list has other pieces"),
        (mock.patch.object(cotangents, "_find_pieces", misplaced(cotangents._find_pieces)), "other terms"),
    ],
)
def test_a_mistake_in_a_growing_list_is_caught(mistake, failure):
    def fn(x):
        reordered = [jnp.array(list(x[:i])[::-1]).prod() for i in range(2, 12)]
        return jax.grad(listed)(x), reordered

    with mistake, pytest.raises(RewriteWarning, match=failure):
        rolled_jaxpr(fn, normal(12), optimize="compile")


def test_an_update_in_the_padding_must_be_dropped():
    def writes(x):
        return jnp.stack([x.at[np.arange(i)].set(x[:i] + 1).sum() for i in range(1, 12)])

    with mock.patch.object(emit, "neutral", lambda *_: 0), pytest.raises(RewriteWarning, match="not masked"):
        rolled_jaxpr(writes, normal(12), optimize="compile")


def test_a_wrong_rule_is_caught():
    def sorts(x):
        return jnp.stack([jnp.sort(x[i:])[0] for i in range(12)])

    with (
        mock.patch.dict(axes.RULES, {P.sort: axes.RULES[P.sin]}),
        pytest.raises(RewriteWarning, match="`sort` cannot be padded"),
    ):
        rolled_jaxpr(sorts, normal(12), optimize="compile")
