"""Runs a jaxpr one primitive at a time. For thousands of programs this is far quicker than compiling each."""

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from reroll import _jax
from reroll.graph.bodies import bodies_of

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_COMPILED = ("_uniform", "remainder")  # long, and the same in every program


def interpreted(fn):
    def run(*args):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = evaluate(jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_jax.as_weak_as, results, jaxpr.out_avals))

    return run


def evaluate(body, args):
    closed = _jax.as_closed(body)
    env = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

    for eqn in closed.jaxpr.eqns:
        env.update(zip(eqn.outvars, _apply(eqn, read(eqn.invars)), strict=True))
    return read(closed.jaxpr.outvars)


def _apply(eqn, args):
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS and params.get("name") not in _COMPILED:
        return evaluate(next(bodies_of(eqn)), args)
    if name == "cond":
        return evaluate(params["branches"][int(args[0])], args[1:])
    if name == "scan":
        return _scan(eqn, args)
    if name == "while":
        split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = args[split[1] :]
        while evaluate(params["cond_jaxpr"], args[: split[0]] + state)[0]:
            state = evaluate(params["body_jaxpr"], args[split[0] : split[1]] + state)
        return state
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _scan(eqn, args):
    consts, carries = _jax.scan_arity(eqn)
    state, scanned = args[consts : consts + carries], [jnp.unstack(xs) for xs in args[consts + carries :]]
    collected = [None] * eqn.params["length"]
    for i in range(len(collected))[:: -1 if eqn.params["reverse"] else 1]:
        results = evaluate(eqn.params["jaxpr"], args[:consts] + state + [rows[i] for rows in scanned])
        state, collected[i] = results[:carries], results[carries:]
    return state + [jnp.stack(rows) for rows in zip(*collected)]
