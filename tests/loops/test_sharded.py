"""Rolling keeps shardings and adds no communication."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from rolling import assert_same, normal

import reroll
from reroll import _jax

STEPS = 200
COLLECTIVES = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)[-a-z]*\(")


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), axis_types=(kind,))


def assert_like_jax(fn, *args, rolls=True, **options):
    ours, theirs = (jit(fn, **options).lower(*args) for jit in (reroll.jit, jax.jit))
    assert rolls in (None, 2 * len(ours.as_text().splitlines()) < len(theirs.as_text().splitlines()))
    ours, theirs = ours.compile(), theirs.compile()
    assert set(COLLECTIVES.findall(ours.as_text())) <= set(COLLECTIVES.findall(theirs.as_text()))
    results = ours(*args), theirs(*args)
    assert_same(*results, tolerance=1e-4)
    for mine, expected in zip(*map(jax.tree.leaves, results)):
        assert mine.sharding.is_equivalent_to(expected.sharding, mine.ndim)


def relax(h, w):
    for i in range(STEPS):
        h = jnp.tanh(h @ w / 4) + i / STEPS
    return h


def driven(h, xs, w):
    path, out = [], jnp.zeros_like(xs)
    for i, x in enumerate(xs):
        h = jnp.tanh(h @ w / 4 + jnp.sin(x))
        if i % 2:
            h = h - 0.1 * h.mean()
        path.append(h)
        out = out.at[i].set(x * i)
    return jnp.stack(path), out


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def arrays(request):
    with jax.set_mesh(mesh_of(request.param)):
        h, xs = jax.device_put(normal(8, 4), P("x")), jax.device_put(normal(24, 8, 4), P(None, "x"))
        yield h, xs, jax.device_put(normal(4, 4), P())


def test_a_long_loop(arrays):
    assert_like_jax(relax, arrays[0], arrays[2])


def test_rows_read_and_written(arrays):
    assert_like_jax(driven, *arrays)


def test_a_gradient(arrays):
    assert_like_jax(jax.grad(lambda *args: driven(*args)[0].sum(), (0, 1, 2)), *arrays)


def test_shardings_given_to_jit_and_constraints_in_the_body():
    rows = NamedSharding(mesh_of(AxisType.Auto), P("x"))

    def fn(h):
        for _ in range(50):
            h = lax.with_sharding_constraint(jnp.sin(h) * 2, rows)
        return h

    assert_like_jax(fn, normal(8, 4), in_shardings=rows, out_shardings=rows)


def test_arrays_that_may_be_sharded_differently_are_not_stacked():
    mesh = mesh_of(AxisType.Auto)
    arrays = [
        jax.device_put(normal(4, 4), NamedSharding(mesh, P("x") if i % 2 else P(None, "x")))
        for i in range(30)
    ]
    assert_like_jax(lambda arrays: [jnp.sin(jnp.cos(a) * 2) + 1 for a in arrays], arrays, rolls=False)


def exchange(h, xs):
    best = h
    for i, x in enumerate(xs):
        h = (
            jnp.sin(h + x * i)
            + 0.1 * lax.psum(h, "x")
            + lax.ppermute(h, "x", [(j, (j + 1) % 4) for j in range(4)]) / 2
        )
        best = jnp.maximum(best, x)
        last = h * 2
    return last + best


@pytest.mark.parametrize(("check_vma", "differentiate"), [(True, False), (False, False), (True, True)])
def test_collectives_in_shard_map(arrays, check_vma, differentiate):
    fn = jax.shard_map(exchange, in_specs=(P("x"), P(None, "x")), out_specs=P("x"), check_vma=check_vma)
    if not differentiate:
        return assert_like_jax(fn, *arrays[:2])
    # The residuals leave a `shard_map` as separate arrays, which older XLA is too slow to take apart.
    rolls = True if _jax.CPU_REUSES_SLICE_KERNELS else None
    assert_like_jax(jax.grad(lambda *args: fn(*args).sum(), (0, 1)), *arrays[:2], rolls=rolls)


def test_pmap():
    args = normal(4, 3), normal(4, 24, 3)
    ours = jax.pmap(reroll.roll(exchange), "x")
    assert "while" in ours.lower(*args).as_text()
    assert_same(ours(*args), jax.pmap(exchange, "x")(*args), tolerance=1e-4)


def test_the_pieces_of_a_sharded_axis_are_not_read_as_rows():
    def fn(xs):
        h, *pieces = jnp.split(xs, 40)
        for piece in pieces:
            h = 2 * jnp.sin(h + piece)
        return h

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_like_jax(fn, jax.device_put(normal(160), P("x")), rolls=None)
