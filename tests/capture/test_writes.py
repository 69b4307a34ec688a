"""Loops that write in place leave behind what they do under `jax.jit`, whether they are captured or not."""

import collections
import contextlib
import contextvars
import dataclasses
import threading
import types
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from captures import LOG, compared
from jax import lax

from reroll.capture.remarks import Obstacle

N = 12
PROGRAMS = []


def expect(obstacle=None):
    def register(function):
        PROGRAMS.append(pytest.param(function, obstacle and Obstacle[obstacle], id=function.__name__))
        return function

    return register


@dataclasses.dataclass(eq=False)
class Particle:
    at: jax.Array
    clock: float = 0.0

    def step(self, dt):
        self.at = jnp.sin(self.at) + self.clock
        self.clock += dt

    def drifted(self, z):
        return z + self.clock

    @property
    def rate(self):
        self.clock += 1
        return 1 / self.clock


# --- Captured ---


@expect()
def counter_in_a_helper(x, xs):
    state = {"calls": 0}

    def gain():
        state["calls"] += 1
        return 1 / state["calls"]

    for _ in range(N):
        x = x + gain()
    return x, state


@expect()
def property_with_an_effect(x, xs):
    schedule = Particle(x)
    for _ in range(N):
        x = x * schedule.rate
    return x, schedule


@expect()
def objects_that_step(x, xs):
    particles = [Particle(x), Particle(xs[0])]
    while particles[0].clock < 1:
        for each in particles:
            each.step(0.1)
    return particles


@expect()
def parameters_updated_in_place(x, xs):
    params = {"hidden": {"w": x, "b": x + 1}, "out": {"w": xs[0]}}
    for i in range(N):
        slopes = jax.grad(lambda p: jnp.sum(jnp.tanh(p["hidden"]["w"] + p["hidden"]["b"]) * p["out"]["w"]))(
            params
        )
        for name, layer in params.items():
            for key in layer:
                layer[key] -= slopes[name][key] / (i + 1)
    return params


@expect()
def state_that_a_helper_changes_and_returns(x, xs):
    def step(state):
        state.update(x=jnp.sin(state["x"]), n=state["n"] + 1)
        return state

    state = first = {"x": x, "n": 0}
    for _ in range(N):
        state = step(state)
    return state, first


@expect()
def new_keys_keep_their_order(x, xs):
    seen = {"a": None}
    for i in range(N):
        x = x + len(seen)
        if i % 5 == 4:
            seen["b"] = x
        if i == 2:
            seen.setdefault("c", i)
    return seen, x


@expect()
def aliases_see_each_write(x, xs):
    space = types.SimpleNamespace(x=x, t=0)
    fields, kept, previous = vars(space), [], space
    table = [fields, {"t": -1}] * N
    for i in range(N):
        space.t += 1
        space.x = previous.x * 0.5 + table[i]["t"]
        kept.append((space.x, fields))
        previous = space
    return kept


@expect()
def record_changed_through_its_dict(x, xs):
    particle = held = Particle(x)
    fields = vars(particle)
    for i in range(N):
        fields["clock"] = i / 2
        x = x + held.clock
        held = particle
    return x, held


@expect()
def inner_loop_writes(x, xs):
    state = {"x": x, "old": x}
    for i in range(N):
        before = state["x"]
        for j in range(i + 4):
            state["x"] = jnp.sin(state["x"] + xs[j])
        state["x"], state["old"] = state["x"] - state["old"], before
    return state


@expect()
def windows(x, xs):
    slopes, recent, pair = collections.deque(maxlen=3), [], [x, x]
    for _ in range(3 * N):
        slopes.append(jnp.cos(x))
        recent.append(x)
        if len(recent) > 2:
            recent.pop(0)
        pair[0], pair[1] = pair[1], recent[0]
        x = pair[0] + sum(c * f for c, f in zip((0.1, -0.2, 0.3), slopes))
    return x, list(slopes), recent, pair


@expect()
def list_filled_by_index(x, xs):
    path, ahead = [x] + [None] * N, [0.0] * (N + 3)
    for i in range(N):
        path[i + 1] = jnp.sin(path[i])
    for i in reversed(range(N)):
        ahead[i] += path[i] + 0.9 * ahead[i + 1]
    return path, ahead


@expect()
def list_filled_twice_over(x, xs):
    ring = [x, x + 1, x + 2]
    for i in range(N):
        ring[i % 3] = ring[i % 3 - 1] * ring[i % 3]
        if i % 4:
            ring[-1] = jnp.sin(ring[-1])
    return ring


@expect()
def generator_with_an_effect(x, xs):
    particle = Particle(x)
    return sum((z * particle.rate for z in xs), start=jnp.ones_like(x) * particle.clock), particle


@expect()
def outer_loop_over_the_same_dict(x, xs):
    state = {"gone": 0, "a": x, "b": x + 1, "c": x + 2}
    del state["gone"]
    for key in state:
        for _ in range(N):
            state[key] = jnp.sin(state[key]) + state["a"]
    return state


@expect()
def update_that_reads_its_own_writes(x, xs):
    state = {"a": x, "b": x + 1, "c": x + 2}
    for _ in range(N):
        state.update(zip("bc", state.values()))
        state["a"] = jnp.sin(state["a"]) + state["c"]
    return state


@expect()
def keyword_that_changes_the_starred_argument(x, xs):
    def mean(a, b, by):
        return (a + b) * by

    def bump():
        pair[0] = jnp.sin(pair[0])
        return 0.5

    pair = [x, x + 1]
    for _ in range(N):
        x = x / 2 + mean(*pair, by=bump())
    return x


@expect()
def tuples_from_before_keep_their_identity(x, xs):
    constant, made = (1, x), []
    pair = [constant, x]
    for i in range(N):
        outer = x, i
        for j in range(5):
            pair[1] = x = jnp.sin(x)
            made.append(() + outer if j % 2 else (outer, tuple(constant)))  # noqa: RUF005
    return pair, made, pair[0] is constant, made[0][1] is constant


@expect()
def sum_of_one_object_that_changes(x, xs):
    class Counter(Particle):
        def __radd__(self, other):
            return other + self.clock

    counter = Counter(x)
    for _ in range(N):
        x = x + sum(counter.step(1) or counter for _ in range(3))
    return x


# --- Run as they are ---


@expect("RAISES")
def error_after_some_writes(x, xs):
    state, window = {"n": 0}, [x]
    try:
        for i in range(N):
            state["n"] += 1
            state["last"] = x = x + window.pop() / (6 - i) + 1 / (6 - i)
            window.append(x)
    except ZeroDivisionError:
        return state, window


@expect("CLOSURE")
def jitted_function_that_reads_the_dict(x, xs):
    state = {"gain": 1}
    scaled = jax.jit(lambda z: z * state["gain"])
    for _ in range(N):
        state["gain"] = 2
        x = scaled(x) / 2
        state["gain"] = 3
    return x


@expect("CLOSURE")
def bound_method_whose_trace_is_kept(x, xs):
    particle = Particle(x)
    kept = particle.drifted
    x = lax.cond(True, kept, kept, x)
    for _ in range(N):
        particle.clock += 1
        x = lax.cond(True, particle.drifted, particle.drifted, x)
    return x


@expect("WRITE")
def write_inside_a_transformation(x, xs):
    particle = Particle(x)
    for _ in range(N):
        x = jax.vmap(lambda z: z * particle.rate)(x)
    return x, particle


@expect("WRITE")
def new_key_for_each_iteration(x, xs):
    history = {}
    for i in range(N):
        history[i] = x = jnp.sin(x)
    return history


@expect("ITERABLE")
def loop_over_what_it_changes(x, xs):
    state = dict.fromkeys(range(N), 1.0)
    for value in state.values():
        state[N - 1] += 1
        x = x + value
    return x, state


@expect("ITERABLE")
def key_taken_out_and_put_back(x, xs):
    for _ in range(N):
        one = {"x": x}
        for key in one:
            one[key] = x = one.pop(key) + 1
    return x


@expect("LIST")
def list_read_long_after_it_was_set(x, xs):
    ring = [x] * 10
    for i in range(2 * N):
        ring[i % 10] = ring[i % 10] + i
    return ring


@expect("OBJECT")
def sum_of_a_list_whose_items_read_what_it_fills(x, xs):
    cells = [x] * 40

    class Reader:
        def __radd__(self, other):
            return other + cells[0]

    def put(i):
        cells[0] = xs[i]
        return Reader()

    return sum([put(i) for i in range(N)])


@expect("OBJECT")
def dict_of_one_pair_that_changes(x, xs):
    pair = ["a", x]

    def named(key):
        pair[0] = key
        return pair

    for _ in range(N):
        x = x + len(dict(named(key) for key in "ab"))
    return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Shift:
    by: jax.Array

    def __call__(self, z):
        LOG.append("traced")
        return jnp.sin(z) + self.by


@expect("OBJECT")
def callable_pytree_whose_trace_is_kept(x, xs):
    shift = Shift(x)
    for _ in range(N):
        shift.by += 1
        x = jax.checkpoint(shift)(x)
    return x


@expect("OBJECT")
def callable_pytree_that_jax_would_call_unseen(x, xs):
    shift = Shift(x)
    for _ in range(N):
        x, _ = jax.jvp(shift, (x,), (x,))
    return x


@expect("CLOSURE")
def decorated_function_given_twice(x, xs):
    state = {"gain": 1.0}
    for _ in range(N):
        shifted = jax.named_scope("shift")(lambda z: jnp.sin(z) + state["gain"])
        x = lax.cond(x[0] > 0, shifted, shifted, x)
        state["gain"] = 3 - state["gain"]
        x = lax.cond(x[0] > 0, shifted, shifted, x)
    return x


@expect("CLOSURE")
def jitted_function_that_reads_through_a_proxy(x, xs):
    particle = Particle(x)
    proxy = weakref.proxy(particle)
    shifted = jax.jit(lambda z: jnp.sin(z) + proxy.at)
    for _ in range(N):
        particle.at += 1
        x = shifted(x)
    return x


@expect("WRITE")
def attributes_in_another_kind_of_dict(x, xs):
    particle = Particle(x)
    particle.__dict__ = collections.OrderedDict(vars(particle))
    for _ in range(N):
        particle.step(1)
    return particle


@expect("WRITE")
def key_that_comes_and_goes_during_an_outer_loop(x, xs):
    state = {"gone": 0, "a": x, "b": x + 1}
    del state["gone"]
    for key in state:
        LOG.append(key)
        for _ in range(N):
            state["spare"] = x = jnp.sin(x)
        del state["spare"]
    return x


@expect("CALL")
def failed_change_of_a_deque_during_an_outer_loop(x, xs):
    window = collections.deque([1, 2])
    for value in window:
        with contextlib.suppress(TypeError):
            for i in range(N):
                x = jnp.sin(x) + value
                if i == 6:
                    window.append()
    return x


SETTINGS = contextvars.ContextVar("settings")


@expect("CLOSURE")
def jitted_function_that_reads_a_context_variable(x, xs):
    state = {"gain": x}
    SETTINGS.set(state)
    scaled = jax.jit(lambda z: z * SETTINGS.get()["gain"])
    for _ in range(N):
        state["gain"] += 1
        x = jnp.sin(scaled(x))
    return x


@expect("CLOSURE")
def jitted_function_that_imports_what_the_loop_extends(x, xs):
    @jax.jit
    def scaled(z):
        from captures import LOG as entries

        return z * len(entries)

    for i in range(N):
        LOG.append(i)
        x = jnp.sin(scaled(x))
    return x


@expect("CLOSURE")
def jitted_function_that_imports_from_a_library(x, xs):
    @jax.jit
    def scaled(z):
        from pytest import settings

        return z * settings["gain"]

    with mock.patch("pytest.settings", {"gain": x}, create=True) as state:
        for _ in range(N):
            state["gain"] += 1
            x = jnp.sin(scaled(x))
    return x


@expect("OBJECT")
def dead_tracer_that_is_overwritten(x, xs):
    particle = Particle(x)
    jax.make_jaxpr(particle.step)(1.0)
    for _ in range(N):
        particle.at = x = jnp.sin(x)
    return x


@expect("OBJECT")
def dead_tracers_that_are_only_moved(x, xs):
    dead, state = [], {"last": x}
    jax.make_jaxpr(lambda rows: dead.extend(rows))(xs)
    for i in range(N):
        state["last"], x = dead[i], jnp.sin(x)
    return x


@pytest.mark.parametrize(("function", "obstacle"), PROGRAMS)
def test_it_is_the_same(function, obstacle, eagerly):
    remarks = [
        each for each in compared(function).values() if not each or each.obstacle is not Obstacle.SHORT
    ]
    found = {each and each.obstacle for each in remarks}
    assert obstacle in found and (obstacle or len(found) == 1), remarks


def test_no_other_thread_can_see_the_interpreters_values(eagerly):
    started, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: started.set() or done.wait())
    thread.start()
    started.wait()
    try:
        (remark,) = compared(counter_in_a_helper).values()
    finally:
        done.set()
        thread.join()
    assert remark.obstacle is Obstacle.WRITE
