"""The check of joined groups catches each kind of mistake that the pass could make."""

import itertools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from rolling import normal, primitives, rolled_jaxpr

from reroll.errors import RewriteWarning
from reroll.ir.primitives import P
from reroll.loops.ragged import groups, stages
from reroll.verify.segments import JoinedStep, over_groups_p, over_rows_p

STARTS = np.cumsum([0, *range(2, 10)]).tolist()


@pytest.fixture(autouse=True)
def always_joined():
    with mock.patch.object(stages, "judge", lambda _, form, model: form):
        yield


def centred(x, scales, step=lambda rows: rows**2):
    pieces = []
    for scale, (low, high) in zip(scales, itertools.pairwise(STARTS)):
        rows = step(x[low:high])
        pieces.append(rows - scale * rows.mean() ** 3)
    return jnp.concatenate(pieces)


def rolled(**keywords):
    return rolled_jaxpr(lambda *args: centred(*args, **keywords), normal(50), normal(8), optimize="compile")


def changed(primitive, change):
    """The pass, with its first equation of this primitive changed."""

    def join_groups(*args):
        joined = groups.join_groups(*args)
        made = (at for at, step in enumerate(joined.steps) if isinstance(step, JoinedStep))
        at = next(at for at in made if joined.steps[at].eqn.primitive is primitive)
        joined.steps[at] = change(joined.steps[at], joined.tables)
        return joined

    return mock.patch.object(stages, "join_groups", join_groups)


def with_params(**params):
    return lambda step, _: step._replace(eqn=step.eqn.replace(params=step.eqn.params | params))


def with_operands(change):
    return lambda step, _: step._replace(eqn=step.eqn.replace(invars=change(step.eqn.invars)))


def with_a_row_moved(step, tables):
    tables[step.eqn.invars[0]][1] = 1
    return step


MISTAKES = {
    "a row in another group": changed(over_rows_p, with_a_row_moved),
    "another reduction": changed(over_rows_p, with_params(row=(P.reduce_max, {"axes": (0,)}))),
    "another power of the rows": changed(P.integer_pow, with_params(y=3)),
    "another power of the means": changed(over_groups_p, with_params(row=(P.integer_pow, {"y": 2}))),
    "other rows": changed(P.slice, with_params(start_indices=(1,), limit_indices=(STARTS[-1] + 1,))),
    "pieces out of order": changed(P.stack, with_operands(lambda pieces: pieces[::-1])),
    "a group left out": changed(
        P.dynamic_update_slice, lambda step, _: step._replace(members=step.members[1:])
    ),
}


def test_the_program_is_joined():
    assert "scatter-add" in primitives(rolled())


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught(mistake):
    with MISTAKES[mistake], pytest.raises(RewriteWarning, match="in the padded program"):
        rolled()


@pytest.mark.parametrize("step", [jnp.cumsum, jnp.flip])
def test_an_operation_that_mixes_rows_is_caught(step):
    with (
        mock.patch.object(groups, "_ROW_BY_ROW", groups._ROW_BY_ROW | P("cumsum rev")),
        pytest.raises(RewriteWarning, match="position of a row"),
    ):
        rolled(step=step)
