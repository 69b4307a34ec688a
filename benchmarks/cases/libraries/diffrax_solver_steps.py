"""Trajectory loss and gradient of a forced neural ODE advanced by n manual diffrax Tsit5 steps."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

SIZE = 12

DT = 0.1


def _build(n, solve):
    mlp = eqx.nn.MLP(2, 2, 16, 1, activation=jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(mlp, eqx.is_array)
    ts = DT * jnp.arange(1, n + 1)
    target = jnp.stack([jnp.cos(ts), -jnp.sin(ts)], axis=1)

    def field(t, y, params):
        return eqx.combine(params, static)(y) - 0.3 * y + 0.1 * jnp.sin(t)

    def loss(params, y0, target):
        return jnp.mean((solve(diffrax.ODETerm(field), diffrax.Tsit5(), y0, params) - target) ** 2)

    return jax.value_and_grad(loss), (params, jnp.array([1.0, 0.0]), target)


def program(n: int):
    def solve(term, solver, y, params):
        state = solver.init(term, 0.0, DT, y, params)
        ys = []
        for i in range(n):
            y, _, _, state, _ = solver.step(term, i * DT, (i + 1) * DT, y, params, state, made_jump=False)
            ys.append(y)
        return jnp.stack(ys)

    return _build(n, solve)


def by_hand(n: int):
    def solve(term, solver, y, params):
        ts = DT * jnp.arange(n + 1)
        return diffrax.diffeqsolve(
            term,
            solver,
            ts[0],
            ts[-1],
            None,
            y,
            params,
            stepsize_controller=diffrax.StepTo(ts),
            saveat=diffrax.SaveAt(steps=True),
            max_steps=n,
        ).ys

    return _build(n, solve)
