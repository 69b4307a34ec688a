"""Each program here must run every iteration. It does the same under `jax.jit`, and a remark says why."""

import collections
import dataclasses
import itertools
import linecache
import sys
import types
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from captures import LOG, compared
from jax import lax

from reroll.capture.remarks import Obstacle
from reroll.report.capture import describe_obstacle

N = 12
PROGRAMS = []
COUNT = 0


def refused(obstacle, code):
    """`code` is what the remark quotes."""

    def register(function):
        PROGRAMS.append(pytest.param(function, Obstacle[obstacle], code, id=function.__name__))
        return function

    return register


@jax.tree_util.register_pytree_node_class
class Layer:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, z):
        return z

    def tree_flatten(self):
        return (self.weights,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Noisy:
    def __init__(self, z):
        LOG.append("made")
        self.z = z

    def __class_getitem__(cls, key):
        LOG.append(key)
        return 2


# --- Effects ---


@refused("WRITE", "offset += 1")
def numpy_buffer_changed_in_place(x, xs):
    offset = np.zeros(1, np.float32)
    for _ in range(N):
        offset += 1
        x = x + float(offset[0])
    return x, offset


@refused("WRITE", "for i in range(N):")
def global_declared_in_the_loop(x, xs):
    for i in range(N):
        global COUNT
        COUNT = i
        x = x + 1
    return x, COUNT


@refused("WRITE", "calls.append(None)")
def effect_inside_a_transformation(x, xs):
    calls = []

    def energy(z):
        calls.append(None)
        return z * len(calls)

    for _ in range(5):
        x = x - jax.grad(energy)(x[0])
    return x, calls


@refused("OBJECT", "rng.normal")
def numpy_generator(x, xs):
    rng = np.random.default_rng(0)
    for _ in range(N):
        x = x + rng.normal()
    return x, rng.random()


@refused("ITERABLE", "")
def iterator_that_outlives_the_loop(x, xs):
    ticks = itertools.count()
    for _, tick in zip(range(N), ticks):
        x = x + tick
    return x, next(ticks)


@refused("CALL", "print(end='')")
def printing(x, xs):
    for _ in range(N):
        x = x + 1
        print(end="")
    return x


@refused("EFFECT", "write(x)")
def mutable_array(x, xs):
    total = jax.new_ref(x)
    write = jax.jit(lambda z: total.__setitem__(..., total[...] + z))
    for _ in range(N):
        write(x)
    return total[...]


@refused("OBJECT", "jax.tree.map(Noisy, [x])")
def class_that_jax_calls(x, xs):
    for _ in range(N):
        x = jax.tree.map(Noisy, [x])[0].z + 1
    return x


@refused("OBJECT", "Noisy[1]")
def subscript_of_a_class(x, xs):
    for _ in range(N):
        x = x + Noisy[1]
    return x


@refused("CALL", "jax.checkpoint(jnp.sin, policy=lambda *_, **__: False)")
def policy_that_jax_calls_later(x, xs):
    for _ in range(N):
        x = jax.checkpoint(jnp.sin, policy=lambda *_, **__: False)(x)
    return x


# --- Errors and warnings ---


@refused("RAISES", "for i in range(N):")
def error_late_in_the_loop(x, xs):
    rates = [0.5] * (N - 2)
    for i in range(N):
        LOG.append(i)
        x = x * rates[i]


@refused("RAISES", "for i in range(N):")
def error_that_is_caught(x, xs):
    try:
        for i in range(N):
            x = x + 1 / (7 - i)
    except ZeroDivisionError as error:
        return x, i, error.__context__


@refused("RAISES", "for i in range(N):")
def integer_beyond_int32(x, xs):
    for i in range(N):
        x = x + 2 ** (25 + i)


@refused("RAISES", "x + xs[0, :2]")
def shapes_that_do_not_fit(x, xs):
    for i in range(N):
        x = x + xs[0, :2] if i == 9 else x + 1


@refused("RAISES", "jnp.asarray(x, jnp.float64)")
def warning_from_jax(x, xs):
    for _ in range(N):
        x = jnp.asarray(x, jnp.float64) + 1
    return x


@refused("CALL", "warnings.warn('late', stacklevel=1)")
def warning_of_its_own(x, xs):
    for i in range(N):
        x = x + 1
        if i == 9:
            warnings.warn("late", stacklevel=1)
    return x


# --- Containers and closures ---


@refused("ITERABLE", "for depth in pending:")
def list_that_grows_while_it_is_iterated(x, xs):
    for _ in range(N):
        pending = [2]
        for depth in pending:
            x = x + depth
            pending += [depth - 1] if depth else []
    return x


@refused("ITERABLE", "for _, key in enumerate(fields):")
def dict_that_grows_while_it_is_iterated(x, xs):
    for _ in range(N):
        fields, x = {"a": x}, x + 1
        for _, key in enumerate(fields):
            fields[key + "b"] = x


@refused("LIST", "jnp.stack(path)")
def growing_list_read_as_a_whole(x, xs):
    path = [x]
    for _ in range(N):
        path.append(jnp.stack(path).sum(0))
    return path[-1]


@refused("OBJECT", "np.sum(rows[i % 2])")
def growing_list_inside_a_table(x, xs):
    numbers = [1.0]
    rows = [(numbers,), (numbers,)]
    for i in range(N):
        numbers.append(1.0)
        x = x + np.sum(rows[i % 2])
    return x


@refused("CLOSURE", "shift()")
def closure_that_binds_late(x, xs):
    def shift():
        return i

    for i in range(N):  # noqa: B007
        x = x + shift()
    return x


@refused("CLOSURE", "lax.cond(x[0] > 0, scaled, scaled, x)")
def closure_whose_trace_jax_keeps(x, xs):
    for _ in range(5):
        gain, scaled = 1.0, lambda z: z * gain  # noqa: B023
        x, gain = lax.cond(x[0] > 0, scaled, scaled, x), 2.0
        x = lax.cond(x[0] > 0, scaled, scaled, x)
    return x


@refused("WRITE", "state['z']")
def dict_that_changes_after_an_inner_loop_has_kept_it(x, xs):
    for _ in range(5):
        state = {"z": x}
        for _ in range(4):
            best, x = state, 0.9 * x
        state["z"] = x + 1
        x = x + best["z"]
    return x


@refused("OBJECT", "{'rates': rates} | {'step': i}")
def list_inside_a_dict_that_varies(x, xs):
    for i in range(N):
        rates = [1.0]
        options = {"rates": rates} | {"step": i}
        rates.append(2.0)
        x = x + len(options["rates"])
    return x


@refused("CLOSURE", "helper(x)")
def jitted_function_that_reads_a_variable_through_an_object(x, xs):
    gain, options = 1.0, types.SimpleNamespace(gain=lambda: gain)
    helper = jax.jit(lambda z, *, given=options: z * given.gain())
    for _ in range(N):
        gain = 2.0
        x = helper(x)
    return x


@refused("CLOSURE", "helper(x)")
def jitted_function_that_reads_a_list_through_a_module(x, xs):
    module, name = sys.modules[compared.__module__], "LOG"
    helper = jax.jit(lambda z: z + len(getattr(module, name)))
    for i in range(N):
        LOG.append(i)
        x = helper(x)
    return x


@refused("OBJECT", "lax.cond(x[0] > 0, jitted, lambda z: z, x)")
def lasting_function_beside_a_new_one(x, xs):
    jitted = jax.jit(lambda z: z + 1)
    for _ in range(5):
        x = lax.cond(x[0] > 0, jitted, lambda z: z, x)
    return x


@refused("OUTLIVES", "last")
def closure_that_outlives_the_loop(x, xs):
    for _ in range(N):
        x, last = x + 1, lambda: x  # noqa: B023
    return last()


@refused("OUTLIVES", "row")
def view_of_an_array_that_the_body_makes(x, xs):
    for i in range(N):
        row = np.eye(3)[i % 3]
        x = x + row
    return x + row


@refused("OBJECT", "jax.tree.leaves(layer)")
def callable_pytree(x, xs):
    layer = Layer((x, x))
    for _ in range(N):
        x = x + len(jax.tree.leaves(layer))
    return x


@refused("OBJECT", "getattr(layer, 'gain', 1.0)")
def callable_that_jax_hands_back(x, xs):
    def layer(z):
        return z

    layer.gain = 2.0
    for _ in range(5):
        x = jax.vmap(lambda z, layer: z * getattr(layer, "gain", 1.0), (0, None))(x, layer)
    return x


@refused("OBJECT", "make(x)")
def custom_pytree_from_a_jitted_function(x, xs):
    make = jax.jit(lambda z: Layer({"a": z + 1}))
    for _ in range(N):
        layer = make(x)
        x = layer.weights["a"]
    return layer.weights


# --- What is too much, or not known ---


@refused("CALL", "xs.at[-i].set(x, wrap_negative_indices=False)")
def indices_that_do_not_wrap(x, xs):
    for i in range(5):
        xs = xs.at[-i].set(x, wrap_negative_indices=False)
    return xs


@refused("CALL", "z.at[i % 2].mul(z[0], unique_indices=True)")
def product_whose_derivative_is_nan_elsewhere(x, xs):
    def scaled(z):
        for i in range(5):
            z = z.at[i % 2].mul(z[0], unique_indices=True)
        return z

    return jax.jvp(scaled, (x.at[2].set(jnp.inf),), (x,))


@refused("PATHS", "jnp.ones(i)")
def shape_that_changes(x, xs):
    for i in range(N):
        x = -x if i % 2 else x
        x = x + jnp.ones(i).size
    return x


@refused("TOO_BIG", "for i in range(N):")
def large_array_that_many_iterations_use(x, xs):
    tables = [np.zeros(1 << 19, np.float32), np.ones(1 << 19, np.float32)]
    for i in range(N):
        last = x[0] * tables[i % 2]
    return last[0]


@refused("RAISES", "for i in range(N):")
def number_that_overflows_half_precision_late(x, xs):
    for i in range(N):
        last = x.astype(jnp.float16) * 10.0**i
    return last


@refused("LIST", "for i in range(N):")
def growing_list_at_the_end_of_another(x, xs):
    row = []
    grid = [row]
    for i in range(N):
        row.append(x)
        x = x + len(grid[-1])
        if i > N:
            grid.append([])
    return x


class Count(int):
    def __rmul__(self, other):
        return 100.0


class Vector(list):
    def __add__(self, other):
        return self


@refused("OBJECT", "2.0 * count")
def reflected_method_that_python_never_reaches(x, xs):
    count = Count(2)
    for _ in range(N):
        x = x + 2.0 * count
    return x


@refused("WRITE", "vector += [1]")
def inherited_sum_in_place(x, xs):
    vector = Vector()
    for _ in range(N):
        vector += [1]
        x = x + 1
    return x, len(vector)


@refused("WRITE", "pair += np.ones(2)")
def array_added_to_a_list(x, xs):
    for _ in range(N):
        pair = [1.0, 2.0]
        pair += np.ones(2)
        x = x + len(pair)
    return x


Point = collections.namedtuple("Point", "z")


@refused("OBJECT", "best is point")
def identity_of_named_tuples(x, xs):
    best = point = Point(x)
    for _ in range(N):
        best = point = Point(point.z + (best is point))
    return point


@refused("ITERABLE", "numbers")
def order_of_a_set(x, xs):
    for _ in range(N):
        numbers = {1, 9, 17, 0, 8, 16}
        for number in numbers:
            x = 0.5 * x + number
    return x


@refused("RAISES", "lax.dynamic_slice(x, [1 - i], [1], allow_negative_indices=False)")
def start_that_jax_checks_if_it_is_known(x, xs):
    for i in range(N):
        last = lax.dynamic_slice(x, [1 - i], [1], allow_negative_indices=False)
    return last


@refused("CONTEXT", "")
def numpy_that_reports_its_errors(x, xs):
    with np.errstate(all="call", call=lambda kind, _: LOG.append(kind)):
        for _ in range(N):
            x = x + np.float32(1) / np.float32(0)
    return x


@dataclasses.dataclass(frozen=True)
class Hashed:
    def __hash__(self):
        LOG.append("hashed")
        return 0


@refused("OBJECT", "helper(x, static)")
def static_argument_with_a_hash_of_its_own(x, xs):
    helper, static = jax.jit(lambda z, _: z + 1, static_argnums=1), Hashed()
    for _ in range(N):
        x = helper(x, static)
    return x


@refused("CLOSURE", "jitted(i)")
def jitted_function_that_sees_what_a_library_has_set(x, xs):
    rate = optax.cosine_decay_schedule(0.1, N)
    jitted = jax.jit(rate)
    for i in range(N):
        x = x + rate(i) + jitted(i)
    return x


@refused("WRITE", "decay_steps")
def variable_that_a_library_sets_after_the_first_iteration(x, xs):
    rate = optax.cosine_decay_schedule(0.1, N)
    for i in range(N):
        x = x + (rate(i) if i else 1)
    return x


@refused("OBJECT", "sorted([(i, np.zeros(2))])")
def new_array_in_a_list_that_varies(x, xs):
    kept = []
    for i in range(N):
        kept.append(sorted([(i, np.zeros(2))]))
        x = x + 1
    kept[2][0][1][0] = 1.0
    return x, kept


@refused("OBJECT", "jnp.DeviceArray")
def annotation_that_raises(x, xs):
    for _ in range(N):

        def step(z: jnp.DeviceArray):
            return z + 1

        x = step(x)
    return x


@refused("CALL", "list(items=xs)")
def keyword_that_a_builtin_rejects(x, xs):
    for _ in range(N):
        x = x + len(list(items=xs))
    return x


@refused("RAISES", "sum(['a'], '')")
def sum_of_strings(x, xs):
    for _ in range(N):
        x = x + len(sum(["a"], ""))
    return x


@refused("SYNTAX", "match i % 2:")
def unknown_statement(x, xs):
    for i in range(N):
        match i % 2:
            case 0:
                x = x + 1
    return x


@refused("CONTEXT", "")
def looking_for_nan(x, xs):
    with jax.debug_nans():
        for _ in range(N):
            x = x + 1
    return x


@refused("OBJECT", "jax.tree.leaves(model.scale)")
def method_that_is_a_pytree(x, xs):
    class Model(eqx.Module):
        gain: float
        bias: float

        def scale(self, z):
            return z * self.gain

    model = Model(0.5, 1.0)
    for _ in range(N):
        x = x + len(jax.tree.leaves(model.scale))
    return x


@refused("RAISES", "model.scale")
def module_that_warns_of_each_method(x, xs):
    class Model(eqx.Module):
        layer: object

        def scale(self, z):
            return z / 2

    model = Model(jax.vmap(eqx.nn.Linear(3, 3, key=jax.random.key(0))))
    for _ in range(N):
        x = model.scale(x)
    return x


@refused("OBJECT", "jax.checkpoint(layer)")
def module_that_cannot_be_hashed(x, xs):
    layer = eqx.nn.Linear(3, 3, key=jax.random.key(0))
    for _ in range(N):
        x = jax.checkpoint(layer)(x)
    return x


@pytest.mark.parametrize(("function", "obstacle", "code"), PROGRAMS)
def test_it_runs_and_the_remark_says_why(function, obstacle, code, eagerly):
    place, remark = min(compared(function).items())
    assert (remark.obstacle, remark.code) == (obstacle, code)
    if code and obstacle is not Obstacle.OUTLIVES:
        assert code.replace("'", '"') in linecache.getline(remark.place.file, remark.place.line)
        assert describe_obstacle(place, remark).startswith(f"{remark.place}, `{code[:40]}")


def comprehension_that_hides_a_free_variable(x, xs):
    scale = 2.0

    def rows():
        return [[x * scale * i for i in range(N)] for scale in (1.0, 3.0)], scale

    return rows()


def test_a_comprehension_reads_its_own_variable(eagerly):
    compared(comprehension_that_hides_a_free_variable)
