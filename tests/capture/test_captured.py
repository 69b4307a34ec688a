"""Each program here is captured, and leaves behind what it does under `jax.jit`."""

import dataclasses
import enum
import functools
import inspect
import itertools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
import optax
import pytest
from captures import LOG, compared
from jax import lax

N = 12
TABLE = np.linspace(-1, 1, 90).reshape(30, 3)
KNOWN_INTEGERS = jnp.array(1), jnp.array(2)
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Phase(NamedTuple):
    q: jax.Array
    p: jax.Array

    def energy(self):
        return jnp.sum(self.q**2 + self.p**2)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["q"], meta_fields=["order"])
@dataclasses.dataclass(frozen=True)
class State:
    q: jax.Array
    order: int


class Scheme(enum.Enum):
    EULER = 1


# --- What users write ---


@program
def midpoint_rule(x, xs):
    def slope(y, t):
        a, b, c = y
        return jnp.array([b - a, a * (1 - c) + np.sin(t), jnp.cos(t) * a * b])

    path = [x]
    for t0, t1 in itertools.pairwise(np.linspace(0, 1, N)):
        y, h = path[-1], t1 - t0
        path.append(y + h * slope(y + h / 2 * slope(y, t0), t0 + h / 2))
    return jnp.stack(path), t1


@program
def leapfrog(x, xs):
    state, scheme, t = Phase(x, x), Scheme.EULER, 0.0
    while t < 1:
        q, p = (0.9 * each for each in state)
        state = state._replace(q=q + 0.1 * scheme.value * p) if scheme is Scheme.EULER else state
        energy, t = state.energy(), t + 0.1
    return state, energy, t


@program
def heat_equation(x, xs):
    for _ in range(N):
        xs = xs.at[1:-1].set(0.5 * (xs[2:] + xs[:-2]))[:, [1, 2, 0]]
        x = jnp.r_[x[1:], xs[3, 0]]
    return x, xs


@program
def metropolis(x, xs):
    chain, accepted, density = [], 0, jax.scipy.stats.cauchy.logpdf
    for i in range(N):
        steps = jax.random.uniform(jax.random.key(i), (2, 3))
        takes = jnp.log(steps[1]) < density(x + steps[0]) - density(x)
        x = jnp.where(takes, x + steps[0], x)
        accepted += takes
        chain.append(x)
    return jnp.array(chain), accepted


@program
def kalman_filter(x, xs):
    spread, motion, history = jnp.eye(3), 0.9 * np.eye(3), {"means": [], "steps": []}
    for step, seen in enumerate(xs[:N]):
        x, spread = motion @ x, motion @ spread @ motion.T + np.eye(3)
        gain = spread / (1 + jnp.trace(spread))
        x = x + gain.dot(seen - x)
        history["means"].append(x)
        history["steps"].append(step)
    return history


@program
def training(x, xs):
    optimizer, weights, losses = optax.adam(0.1), {"w": x}, []
    state = optimizer.init(weights)
    for i in range(N):
        loss, slopes = jax.value_and_grad(lambda p, batch: jnp.sum((p["w"] - batch) ** 2))(weights, xs[i])
        updates, state = optimizer.update(slopes, state, weights)
        weights = optax.apply_updates(weights, updates)
        losses.append(loss)
    return weights, jnp.array(losses), losses[-1]


@program
def triangular_nest(x, xs):
    table = jnp.zeros((8, 8))
    for i in range(1, 8):
        for j in range(1, i + 1):
            table = table.at[i, j].set(xs[i, 0] - xs[j, 1] + jnp.minimum(table[i - 1, j], table[i, j - 1]))
    return table, i, j


@program
def interpolated_forcing(x, xs):
    def simulate(x):
        for i in range(5):
            x = jnp.interp(x + 0.1 * i, jnp.arange(30.0), xs[:, 0])
        return x.sum()

    return jax.value_and_grad(simulate)(x)


@program
def comprehensions(x, xs):
    grid = jnp.array([[a * b for b in xs[:7, 0]] for a in xs[:N, 1]])
    total = sum(jnp.sin(row) for row in xs)
    some = [row * k for k, row in enumerate(xs[:N]) if k % 3]
    return grid, total, some


@program
def exits(x, xs):
    def search(z):
        for i in range(N):
            z = z + 1
            if i == 9:
                return z, i

    for i in reversed(range(N)):
        if i % 2:
            continue
        x = jnp.sin(x)
        if i < 3:
            break
    else:
        x = -x
    for _ in range(N):
        x = x * 0.9
    else:
        x = x + 1
    return search(x), i


@program
def in_a_generator(x, xs):
    def states(z):
        for i in range(N):
            z = jnp.sin(z) + i
        yield z
        yield i

    return list(states(x))


# --- Python's numbers ---


@program
def narrow_integers(x, xs):
    u, h, mask = jnp.arange(3, dtype=jnp.uint8), jnp.uint32(7), x > 0
    for i in range(N):
        u, h, mask = u * (40 * i) + -i, (h * (i + 12345)) ^ (h >> i) << (4 * i), mask ^ (i % 3 == 0)
        others = u < 40 * i, u // (i - 3), mask * i, jnp.full(2, i > 3)
    return u, h, mask, others


@program
def narrow_floats(x, xs):
    b, c, signs = x.astype(jnp.bfloat16), x * 1j, []
    for i in range(N):
        b, c = b * 0.5 + 0.125 * i, c * complex(0, i / 9) + 1j**i
        others = np.float64(i) * b, jnp.asarray(i), jnp.float32(i), jnp.full(2, 1.5)[i % 2]
        signs.append(1 / (xs[0] * ((-1) ** i * 0.0)))
    return b, c, others, jnp.sign(jnp.stack(signs))


@program
def indices(x, xs):
    for i in range(26, 33):
        x = x + xs[i] + xs[-i] + xs[i - 26 : i - 24].sum() + xs[:, :0][i - 26].sum()
        xs = xs.at[i].add(1)
    return x, xs


@program
def functions_that_take_the_index(x, xs):
    for i in range(N):
        x = 0.1 * x + jnp.take(xs, i, axis=0) + jax.nn.one_hot(i, 30) @ xs + jnp.mean(TABLE[i])
        x = x + lax.dynamic_slice(xs, (-i, 0), (1, 3))[0] + np.clip(i, 0, 5) + math.fmod(-i, 3)
        xs = lax.dynamic_update_slice(xs, x[None], (i + 1, 0))
    return x, xs


@program
def keys(x, xs):
    given, chain = jax.random.split(jax.random.key(0), N), [jax.random.key(1)]
    for i, key in enumerate(given):  # noqa: B007
        chain.append(jax.random.fold_in(chain[-1], i))
    return key, jnp.stack(chain), chain[-3]


@program
def known_integer_powers(x, xs):
    def polynomial(z):
        total = 0.0
        for i in range(N):
            count = KNOWN_INTEGERS[i % 2]
            total = total + lax.fori_loop(0, count, lambda _, y: 2 * y, z**count)
        return total

    return jax.grad(jax.grad(polynomial))(0 * x[0])


@program
def questions_about_types(x, xs):
    for i in range(N):
        x = x + hasattr(0.5 * i, "__len__") + 2 * hasattr((x,), "_fields") + 4 * isinstance(i, int)
        x = x + lax.switch(0, [lambda z, k: z * isinstance(k, int)], x, i % 2)
    return x


# --- JAX's transformations and pytrees in the body ---


@program
def tuple_in_a_gradient(x, xs):
    pair = x, x + 1
    for i in range(N):
        slopes = jax.grad(lambda p: jnp.sum(p[i % 2] ** 2))(pair)  # noqa: B023
        pair = jax.tree.map(jnp.subtract, pair, (0.1 * slopes[0], 0.01 * i))
    return pair


@program
def closure_that_is_differentiated_twice(x, xs):
    for i in range(N):

        def field(z):
            return jnp.sin(z) * i  # noqa: B023

        x = 0.1 * jax.jvp(field, (x,), (x,))[1] + 0.1 * jax.vjp(field, x)[1](x)[0] + sorted([i, 3])[0]
    return x


@program
def static_field(x, xs):
    @jax.jit
    def advance(state):
        LOG.append(state.order)
        return State(state.q + state.order, state.order)

    for i in range(N):
        state = advance(State(x, i % 2))
        x = state.q
    return state


@program
def checkpoint_with_a_policy(x, xs):
    def loss(z):
        for _ in range(N):
            z = jax.checkpoint(lambda y: jnp.sin(y @ xs[:3]), policy=jax.checkpoint_policies.dots_saveable)(z)
        return z.sum()

    return jax.grad(loss)(x)


@program
def checkpoint_on_two_inner_paths(x, xs):
    for i in range(N):
        step = jax.checkpoint(lambda z: jnp.sin(z) + i)  # noqa: B023
        for j in range(4):
            x = step(x) if (i + j) % 2 else x - step(x)
    return x


@program
def an_unused_last_state_is_singular(x, xs):
    def loss(z):
        total, left = 0.0, N + 0 * z
        for _ in range(N):
            total, left = total + jnp.sum(z), left - 1
            z = 0.5 * z + jnp.sqrt(left * (2 + jnp.sin(z)) / N)
        return total

    return jax.grad(loss)(x)


@program
def schedule_that_converts_its_length_on_first_use(x, xs):
    rate = optax.cosine_decay_schedule(0.1, 4 * N)
    for epoch in range(4):
        for i in range(N):
            x = x - rate(epoch * N + i) * xs[i]
    return x, inspect.getclosurevars(rate).nonlocals["decay_steps"]


@dataclasses.dataclass(frozen=True)
class Settings:
    step: float


class Solver:
    @functools.partial(jax.jit, static_argnums=(0, 2))
    def advance(self, z, settings):
        LOG.append("traced")
        return z + settings.step * jnp.sin(z)


@program
def objects_as_static_arguments(x, xs):
    solver, settings = Solver(), [Settings(0.1), Settings(0.2)]
    for i in range(N):
        x = solver.advance(x, settings[i % 2])
    return x


@program
def numbers_for_interp_and_bernoulli(x, xs):
    key = jax.random.key(0)
    for i in range(5 * N):
        x = x + jax.random.bernoulli(key, i / (5 * N), (3,)) * jnp.interp(i / N, jnp.arange(30.0), xs[:, 0])
    return x


@program
def module_that_jax_imports_on_first_use(x, xs):
    vars(jax.scipy).pop("special", None)
    for _ in range(N):
        x = jax.scipy.special.erf(x)
    return x


@program
def variable_restored_after_an_inner_loop(x, xs):
    total = x
    for _ in range(N):
        saved = x
        for _ in range(5):
            x = 1.1 * x + 1
        total, x = total + x, saved
    return x, total


# --- What is left afterwards ---


@program
def outer_value_read_back_in_an_inner_loop(x, xs):
    kept, seen = [], []
    for i in range(N):
        y = x * i
        for _ in range(5):
            seen.append(y)
            x = x + 0.001 * seen[-1]
        kept.append(y)
    return kept


@program
def item_changed_before_the_join(x, xs):
    named = []
    for i in range(N):
        pair = [x, xs[i]]
        named.append(pair)
    pair[0] = -x
    indexed, outer, shared = [[x, row] for row in xs], [], [x, x]
    for _ in range(N):
        outer.append(shared)
        x = x + 1
    indexed[-1][0] = shared[0] = x
    return jnp.array(named), jnp.array(indexed), jnp.array(outer)


@program
def list_changed_while_it_is_reduced(x, xs):
    for _ in range(N):
        terms = [x, x]

        def add(total, term, terms=terms):
            terms[1] = total
            return total + term

        x = 0.3 * functools.reduce(add, terms, 2 * x)
    return x


@program
def list_read_through_an_alias(x, xs):
    same = path = [x, x]
    for _ in range(N):
        path.append(0.5 * same[-1] + 0.25 * same[-2] + len(same) * 1e-3)
        last = path[-1]
    return path, same, last


@program
def lists_that_hold_each_other(x, xs):
    second = None
    for _ in range(4):
        first = [second]
        for _ in range(4):
            first.append(x := x + 1)
        second = [first]
        for _ in range(4):
            second.append(x := x + 1)
    return second


@program
def functions_whose_first_traces_jax_keeps(x, xs):
    def scaled(z):
        return gain * z

    def step(z, _):
        return scaled(z), None

    def apply(z):
        z = jax.checkpoint(scaled)(lax.scan(step, z, length=2)[0])
        return saved(lax.switch(1, [jnp.sin, scaled], z))

    saved, gain = jax.checkpoint(lambda z: gain + z), 0.9
    x, gain = apply(x), 1.1
    for _ in range(4):
        x = apply(x)
    return x


@program
def joins(x, xs):
    rows, flags = [x], []
    for i in range(N):
        rows.append(xs[i] + 1)
        flags.append(xs[i] > 0)
    rows.append(x)
    return jnp.stack(rows, 1), jnp.concatenate(rows), rows[-2], len(rows), sum(flags), jnp.array(flags, float)


@program
def joins_by_rank(x, xs):
    scalars, vectors, matrices = [], [x.astype(int)], []
    for z in xs:
        scalars.append(z[0] + 1)
        vectors.append(z + 1)
        matrices.append(jnp.outer(z, x[:2]))
    wide = jnp.hstack(scalars), jnp.hstack(vectors), jnp.hstack(matrices)
    tall = jnp.vstack(vectors), jnp.vstack(matrices), jnp.vstack(scalars)
    return wide, tall, jnp.column_stack(vectors), jnp.column_stack(matrices), jnp.column_stack(scalars)


@program
def slices_of_a_growing_list(x, xs):
    path = [x]
    for i in range(N):
        path.append(jnp.sin(sum(path[-3:])) + jnp.stack(path[max(i - 1, 0) : i + 1]).mean(0))
    return path


@program
def generators_listed_and_summed(x, xs):
    rows, same = tuple(z + 1 for z in xs), sum((z for z in xs if x is None), x + xs[0])
    return rows, jnp.stack(list(z * 2 for z in rows)), sum((jnp.sin(z) for z in xs), same), same  # noqa: C400


@program
def list_read_in_the_start_of_a_sum(x, xs):
    rows, others, more = [], [jnp.sin(z) for z in xs], [z + 1 for z in xs]
    for z in xs:
        rows.append(z + x)
    return (
        sum((z for z in xs), len(rows)),
        sum((z for z in xs), start=others[-1]),
        sum((z for z in xs), jnp.stack(more).mean(0)),
    )


@program
def modules_of_equinox(x, xs):
    class Damped(eqx.Module):
        cell: eqx.nn.GRUCell
        rate: float = eqx.field(static=True)

        @jax.named_scope("damp")
        def damp(self, z):
            return z * self.rate

        def __call__(self, z, hidden):
            return jax.vmap(self.damp)(self.cell(z, hidden))

    model = Damped(eqx.nn.GRUCell(3, 3, key=jax.random.key(0)), 0.9)
    for z in xs:
        x = model(z, x)
    return x


@program
def join_that_warns(x, xs):
    rows = [x]
    for i in range(N):
        rows.append(xs[i] + 1)
    return jnp.array(rows, dtype=jnp.float64)


@program
def join_that_raises(x, xs):
    return jnp.concatenate([xs[i, 0] + 1 for i in range(N)])


@program
def variable_that_was_never_set(x, xs):
    for i in range(N):
        x = x + 1
        if i > N:
            never = x
    return never


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_it_is_captured_and_the_same(function, eagerly):
    remarks = compared(function)
    assert remarks and not any(remarks.values()), remarks
