import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import reroll

X = jnp.arange(8.0)


@pytest.mark.parametrize("size", [8, 40_000])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray, lambda w: jax.device_put(w, jax.devices()[1])])
def test_a_lambda_made_anew_reuses_the_executable(array, size, counts):
    def run(s):
        w = array(np.full(size, s, np.float32))
        f = reroll.jit(lambda x: jax.nn.relu(x * w) + s)
        results = [f(np.full(size, x, np.float32)) for x in (1, 2, 3)]  # the third takes JAX's fast path
        assert not any(result.committed for result in results)
        return [np.asarray(result)[0] for result in results]

    run(1.0), run(2.0)
    counts.reset()
    assert [run(s) for s in (3.0, 4.0)] == [[6, 9, 12], [8, 12, 16]]
    assert counts.requests == 0


def test_an_unchanged_lambda_compiles_once(counts):
    for _ in range(3):
        assert np.asarray(reroll.jit(lambda x: x * 7)(X))[1] == 7
    assert counts.requests == 1


def test_older_functions_keep_their_values():
    functions = [reroll.jit(lambda x, s=s: x * s) for s in (2.0, 3.0, 4.0)]
    assert [f(1.0) for f in functions * 3] == [2, 3, 4] * 3


def test_closed_over_keys_are_lifted():
    def draw(jit, key):
        f = jit(lambda x: x + jax.random.key_data(key).sum())
        return f(0.0), f(1.0), f(2.0)

    for key in [jax.random.key(0), jax.random.key(1), jax.device_put(jax.random.key(2), jax.devices()[1])]:
        np.testing.assert_allclose(draw(reroll.jit, key), draw(jax.jit, key), rtol=1e-6)


def test_static_arguments_stay_literals():
    def bucket(y, width):
        return jnp.floor(y / width)

    y = jnp.arange(41.0 * 200)
    ours, theirs = reroll.jit(bucket, static_argnums=1), jax.jit(bucket, static_argnums=1)
    for width in (7.0, 41.0):
        np.testing.assert_array_equal(ours(y, width), theirs(y, width))


def test_donation_and_shardings_hold_after_lifting(counts):
    split = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))
    for s in (1.0, 2.0, 3.0):
        step = reroll.jit(lambda kept, x: kept + x * s, donate_argnums=1, out_shardings=split)  # noqa: B023
        kept = jax.device_put(np.ones(8, np.float32), split)
        for _ in range(3):
            x = jax.device_put(np.ones(8, np.float32), split)
            result = step(kept, x)
            assert (x.is_deleted(), kept.is_deleted(), result.sharding) == (True, False, split)
            np.testing.assert_array_equal(result, 1 + s)
    assert counts.requests == 2


def test_a_constant_changed_in_place_is_not_reused():
    def run(scale, x):
        return reroll.jit(lambda x: jax.lax.mul(x, scale))(x)

    scale = np.array(2, np.float32)
    assert run(scale, np.float32(1)) == 2
    scale[...] = 5
    assert run(np.array(2, np.float32), jax.device_put(np.float32(1), jax.devices()[1])) == 2


def test_no_array_is_kept_alive():
    def run(s):
        w = jnp.full(8, s)
        reroll.jit(lambda x: x * w)(X)
        return weakref.ref(w)

    references = [run(s) for s in (1.0, 1.0, 2.0)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_jax_jit_is_left_alone(counts, folder):
    reroll.jit(lambda x: x - 1)(X)
    for _ in range(2):
        jax.jit(lambda x: x - 2)(X)
    assert counts.compiles == 3
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("call", [lambda f, x: reroll.jit(f)(x), lambda f, x: reroll.cond(True, f, abs, x)])
def test_a_changing_literal_keeps_a_precision_that_was_enabled_inside(call):
    def offset_by(tiny):
        def offset(x):
            with jax.enable_x64(True):
                return (x.astype(np.float64) + (1 + tiny) - 1).astype(np.float32)

        return offset

    values = [1e-10, 2e-10, 3e-10]
    np.testing.assert_allclose([call(offset_by(tiny), np.float32(0)) for tiny in values], values, rtol=1e-4)


def test_lifted_constants_pass_the_transfer_guard():
    with jax.transfer_guard("disallow"):
        functions = [reroll.jit(lambda x, s=s: x * s) for s in (2.0, 3.0, 4.0)]
        results = [f(X) for f in functions * 3]
    np.testing.assert_array_equal(results, np.outer([2, 3, 4] * 3, X))


def test_a_function_that_shares_a_program_reaches_jaxs_fast_path():
    functions = [reroll.jit(lambda x, s=s: x * s) for s in (2.0, 2.0, 3.0)]
    for f in functions * 2:
        f(X)
    with jax.no_tracing():  # which refuses every call that leaves the fast path
        assert [np.asarray(f(X))[1] for f in functions] == [2, 2, 3]
