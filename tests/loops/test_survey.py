"""The survey that the prefilters share."""

import gc
import weakref

import jax
import jax.numpy as jnp
from jax import lax

from reroll.ir import survey
from reroll.ir.bodies import map_calls


def chain(x):
    for _ in range(5):
        x = lax.sin(x)
    return jax.jit(lambda y: lax.sin(lax.cos(y)))(lax.sin(lax.slice(x, (0,), (2,))))


def test_a_kind_is_a_primitive_and_its_types():
    jaxpr = jax.make_jaxpr(chain)(jnp.ones(4))
    assert survey.first_alike(jaxpr) == [0, 0, 0, 0, 0, 5, 6, 7]
    assert [eqn.primitive.name for eqn in survey.examples_in(jaxpr)] == ["sin", "slice", "sin", "jit"]
    assert survey.first_alike(jaxpr) is survey.first_alike(jaxpr.jaxpr)


def test_only_calls_are_visited():
    jaxpr, visited = jax.make_jaxpr(chain)(jnp.ones(4)), []
    assert map_calls(jaxpr, lambda eqn: visited.append(eqn) or eqn) is jaxpr
    assert visited == jaxpr.eqns[-1:]


def test_a_survey_keeps_no_program_alive():
    traced = jax.make_jaxpr(chain)(jnp.ones(4)).jaxpr
    holder = []
    jaxpr = traced.replace(eqns=[eqn.replace(params={"holder": holder}) for eqn in traced.eqns])
    holder.append(jaxpr)
    survey.calls_in(jaxpr), survey.examples_in(jaxpr), survey.scope_names(jaxpr)
    alive = weakref.ref(jaxpr)
    del jaxpr, holder
    gc.collect()
    assert alive() is None
