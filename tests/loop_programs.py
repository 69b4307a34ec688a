"""Random loop programs: a loop shape, a few statements, near-misses, and a transformation around it all."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

WIDTH = 3
MOST_TRIPS = 24


@dataclass
class State:
    a: jax.Array
    b: jax.Array
    total: jax.Array
    count: jax.Array
    wave: jax.Array
    key: jax.Array
    table: jax.Array
    xs: jax.Array
    w: jax.Array
    layers: list
    history: list
    collected: list

    @functools.cached_property
    def pieces(self):
        return jnp.split(self.xs, MOST_TRIPS)


def _scaled_gradient(scale):
    @jax.custom_jvp
    def identity(x):
        return x

    identity.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
    return identity


@jax.custom_vjp
def _damped_sine(x):
    return jnp.sin(x)


_damped_sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (0.5 * g * jnp.cos(x),))


@jax.jit
def _step(a, b):
    return jnp.tanh(a - b), 0.5 * b + 0.1 * a


@jax.jit
def _layer(w, x):
    return jnp.tanh(jnp.tril(jnp.sin(w)) @ x)


def _assign(**formulas):
    """A statement that sets the named variables at once."""

    def statement(s, i):
        for name, value in [(name, formula(s, i)) for name, formula in formulas.items()]:
            setattr(s, name, value)

    return statement


def _split_key(s, i):
    s.key, draw = jax.random.split(s.key)
    s.a = 0.5 * s.a + jax.random.uniform(draw, (WIDTH,))


def _inner_loop(s, i):
    for j in range(WIDTH + 2):
        s.b = jnp.sin(s.b + s.xs[j, j % WIDTH] * (i + 1) / 10)


def _triangle(s, i):
    partial = s.xs[i]
    for j in range(i % 8):
        partial = 0.5 * partial - s.xs[j] * s.table[j]
    s.table = s.table.at[i].set(jnp.tanh(partial))


def _call(s, i):
    s.a, s.b = _step(s.a, s.b)


def _periodic(s, i):
    if i % 3 == 0:
        s.a = jnp.cos(s.a)


def _loss(a, x):
    return jnp.sum(jnp.sin(a * x) ** 2)


STATEMENTS = {
    "carry": _assign(a=lambda s, i: jnp.sin(s.a) * 0.9 + 0.1),
    "row": _assign(a=lambda s, i: 0.5 * s.a + s.xs[i]),
    "reversed row": _assign(b=lambda s, i: jnp.tanh(s.b + s.xs[-1 - i])),
    "strided row": _assign(b=lambda s, i: 0.5 * s.b - s.xs[2 * i]),
    "element": _assign(a=lambda s, i: 0.5 * s.a + s.xs[i, i % WIDTH]),
    "window": _assign(b=lambda s, i: 0.5 * s.b + s.xs[i : i + WIDTH, 1]),
    "comb": _assign(a=lambda s, i: 0.5 * s.a + s.xs.ravel()[i : i + 15 : 7]),
    "combs": _assign(b=lambda s, i: jnp.sin(s.b + s.table[i % 6 :: 6, i % 2 :: 2][:4, 0].sum())),
    "solve": _assign(a=lambda s, i: jnp.linalg.solve(s.w + 5 * jnp.eye(WIDTH), s.a + s.xs[i])),
    "partly fixed call": _assign(b=lambda s, i: _layer(s.w, s.b)),
    "literal": _assign(a=lambda s, i: jnp.cos(s.a + 0.1 * i)),
    "numpy constant": _assign(b=lambda s, i: 0.5 * s.b + np.linspace(0, i / 9, WIDTH, dtype=np.float32)),
    "power": _assign(total=lambda s, i: s.total + jnp.sum(jnp.tanh(s.b) ** i)),
    "rotate": _assign(a=lambda s, i: s.b, b=lambda s, i: jnp.sin(s.a + s.b)),
    "look back": _assign(a=lambda s, i: 0.4 * s.a + 0.4 * s.history[max(len(s.history) - 3, 0)]),
    "look far back": _assign(b=lambda s, i: 0.4 * s.b + 0.4 * s.history[len(s.history) // 2]),
    "product": _assign(a=lambda s, i: jnp.tanh(s.a @ s.w / 2)),
    "matrices": _assign(w=lambda s, i: jnp.tanh(s.w @ jnp.outer(s.a, s.xs[i]) + s.w.T / 2)),
    "convolution": _assign(b=lambda s, i: jnp.tanh(jnp.convolve(s.b, s.xs[i], "same"))),
    "lookup": _assign(a=lambda s, i: 0.5 * s.a + s.xs[(s.xs[i, 0] * 60).astype(int)]),
    "piece": _assign(b=lambda s, i: 0.5 * s.b + s.pieces[i].sum(axis=0)),
    "shift": _assign(w=lambda s, i: jnp.sin(jnp.roll(s.w, (i, i // 2), (0, 1)) + jnp.roll(s.xs[i], 1))),
    "layer": _assign(b=lambda s, i: jnp.tanh(s.b * s.layers[i])),
    "sum": _assign(total=lambda s, i: s.total + jnp.sum(s.xs[i] ** 2)),
    "maximum": _assign(total=lambda s, i: jnp.maximum(s.total, jnp.floor(s.xs[i, 0]) + s.w[0, 0])),
    "integer": _assign(count=lambda s, i: s.count + (s.xs[i, 0] > 0) * (i + 1)),
    "hash": _assign(count=lambda s, i: (s.count * 31) ^ (i << 2)),
    "complex": _assign(wave=lambda s, i: s.wave * jnp.exp(1j * s.xs[i])),
    "fill": _assign(table=lambda s, i: s.table.at[i].set(jnp.sin(s.xs[i]))),
    "record": _assign(table=lambda s, i: s.table.at[i, 1].set(s.a[0])),
    "scatter": _assign(table=lambda s, i: s.table.at[i % 4].add(s.b)),
    "table recurrence": _assign(table=lambda s, i: s.table.at[i + 1].set(0.5 * s.table[i] + s.a)),
    "split key": _split_key,
    "fold in": _assign(b=lambda s, i: 0.5 * s.b + jax.random.uniform(jax.random.fold_in(s.key, i))),
    "inner loop": _inner_loop,
    "triangle": _triangle,
    "call": _call,
    "periodic": _periodic,
    "relu": _assign(a=lambda s, i: jax.nn.relu(0.5 * s.a + s.xs[i])),
    "custom vjp": _assign(b=lambda s, i: _damped_sine(s.b + 0.3)),
    "custom jvp": _assign(b=lambda s, i: _scaled_gradient(0.9)(jnp.sin(s.b))),
    "varying rule": _assign(a=lambda s, i: _scaled_gradient(1 - 0.02 * i)(s.a)),
    "inner gradient": _assign(a=lambda s, i: s.a - 0.05 * jax.grad(_loss)(s.a, s.xs[i])),
    "checkpoint": _assign(
        a=lambda s, i: jax.checkpoint(lambda a, xs: jnp.sin(a * (1 + i / 50)) + xs[i])(s.a, s.xs)
    ),
    "cond": _assign(b=lambda s, i: lax.cond(s.xs[i, 0] > 0, lambda b: b * 0.5 + i / 7, jnp.sin, s.b)),
    "scan": _assign(a=lambda s, i: lax.scan(lambda a, w: (jnp.sin(a + w * i / 9), None), s.a, s.w)[0]),
    "while": _assign(count=lambda s, i: lax.while_loop(lambda c: c % 7 != i % 7, lambda c: c + 1, s.count)),
    "collect": lambda s, i: s.collected.append(s.a * s.b),
    "comprehension": lambda s, i: s.collected.append(jnp.array([jnp.sin(e * i) for e in s.xs[i]])),
}
# These make iterations differ in ways that may rightly stop a loop from rolling.
_IRREGULAR = {"varying rule", "triangle", "look far back", "periodic", "look back", "combs"}
_REVERSE_ONLY = {"custom vjp"}

NEAR_MISSES = {
    "odd operation": _assign(a=lambda s, i: -s.a),
    "odd wiring": _assign(a=lambda s, i: s.b, b=lambda s, i: s.a),
    "escape": lambda s, i: s.collected.append(s.b),
    "reset": _assign(a=lambda s, i: s.xs[0]),
}
ODD_CONSTANTS = {"other constant": 0.5, "negative zero": -0.0, "nan": np.nan}

JOINS = {
    "stack": jnp.stack,
    "stack last": lambda items: jnp.stack(items, axis=-1),
    "array": jnp.array,
    "concatenate": jnp.concatenate,
    "sum": sum,
    "reversed": lambda items: jnp.stack(items[::-1]),
    "list": list,
}
ORDERS = {
    "up": lambda n: range(n),
    "down": lambda n: range(n - 1, -1, -1),
    "twice": lambda n: [*range(n // 2), *range(n // 2)],
}
AROUND = (
    "plain",
    "plain",
    "grad inside",
    "grad inside",
    "grad outside",
    "jvp outside",
    "vmap",
    "second order",
)


@dataclass(frozen=True)
class Program:
    trips: int
    order: str
    statements: tuple[str, ...]
    near_miss: str | None
    odd_iteration: int
    join: str
    around: str
    optimize: str

    @property
    def is_regular(self):
        return not _IRREGULAR.intersection(self.statements) and self.near_miss not in NEAR_MISSES

    def __call__(self, xs, w, layers):
        a, table = xs[-1], jnp.zeros((MOST_TRIPS + 1, WIDTH))
        s = State(a, w[0], 0.0, jnp.int32(1), a + 0j, jax.random.key(7), table, xs, w, layers, [a], [a])
        signs = []
        for step, i in enumerate(ORDERS[self.order](self.trips)):
            is_odd = step == self.odd_iteration % self.trips
            for name in self.statements:
                STATEMENTS[name](s, i)
            if self.near_miss in ODD_CONSTANTS:
                constant = ODD_CONSTANTS[self.near_miss] if is_odd else 0.0
                signs.append(1 / (jnp.abs(lax.stop_gradient(xs[i, 0])) * constant))
            elif is_odd and self.near_miss:
                NEAR_MISSES[self.near_miss](s, i)
            s.history.append(s.a)
        smooth = s.a, s.b, s.total + a[0], s.wave.real, s.w, s.table, JOINS[self.join](s.collected)
        return smooth, (s.count, s.key, jnp.array(signs))

    def transformed(self, jit):
        """The program under its transformation, with `jit` inside or outside that."""

        def loss(xs, w, layers, run=self):
            smooth, rest = run(xs, w, layers)
            return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(smooth)), rest

        def gradient(run):
            return lambda *args: jax.value_and_grad(loss, (0, 1, 2), has_aux=True)(*args, run)

        def curvature(xs, w, layers):
            return jax.grad(lambda w: jnp.sum(jax.grad(lambda w: loss(xs, w, layers)[0])(w) ** 2))(w)

        def tangent(*args):
            return jax.jvp(lambda *args: jit(self)(*args)[0], args, args)

        return {
            "plain": lambda: jit(self),
            "grad inside": lambda: jit(gradient(self)),
            "grad outside": lambda: jax.jit(gradient(jit(self))),
            "jvp outside": lambda: jax.jit(tangent),
            "vmap": lambda: jit(
                lambda xs, w, ls: jax.vmap(self, (None, 0, None))(xs, jnp.stack([w, -w]), ls)
            ),
            "second order": lambda: jit(curvature),
        }[self.around]()


def arguments():
    rng = np.random.default_rng(0)
    xs, w, layers = (
        rng.uniform(-1, 1, (rows, WIDTH)).astype(np.float32) for rows in (2 * MOST_TRIPS, WIDTH, MOST_TRIPS)
    )
    return xs, w, list(layers)


@st.composite
def programs(draw):
    statements = tuple(draw(st.lists(st.sampled_from(sorted(STATEMENTS)), min_size=1, max_size=4)))
    forward = not _REVERSE_ONLY.intersection(statements)
    return Program(
        trips=draw(st.sampled_from([12, 16, 9, MOST_TRIPS, 6])),
        order=draw(st.sampled_from(["up", *ORDERS])),
        statements=statements,
        near_miss=draw(st.sampled_from([None, None, None, *NEAR_MISSES, *ODD_CONSTANTS])),
        odd_iteration=draw(st.sampled_from([5, 0, 1, -1, -2])),
        join=draw(st.sampled_from(sorted(JOINS))),
        around=draw(st.sampled_from([name for name in AROUND if forward or name != "jvp outside"])),
        optimize=draw(st.sampled_from(["compile", "compile", "balanced", "run"])),
    )
