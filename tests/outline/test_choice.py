"""The choice between a loop, an outlined call and leaving alone, at the default costs, and its reasons."""

from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from outlining import block, calls_in, loss, model
from rolling import lowered_jaxpr, primitives, rolled_jaxpr

import reroll
from reroll import _jax, outline
from reroll.lowering.regions import rewrite_marked
from reroll.options import Job, Options, Target
from reroll.outline.repeats import find_repeats
from reroll.report.blocks import describe_block


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def layers(depth, width):
    return [{"w": array(width, width), "v": array(width, width), "b": array(width)}] * depth


WIDE = layers(24, 512), array(64, 512)
LOOP_LINE = model.__code__.co_firstlineno + 1


def test_wide_layers_are_outlined_and_never_read_as_a_loop():
    with mock.patch("reroll.loops.read_graph", wraps=reroll.loops.read_graph) as read:
        ours = rolled_jaxpr(jax.grad(loss), *WIDE)
    assert len(calls_in(ours)) >= 46
    assert not {"scan", "stack", "concatenate"} & set(primitives(ours))
    assert max((len(call.args[0].eqns) for call in read.call_args_list), default=0) < 300


def test_explain_gives_the_line_and_what_a_loop_would_stack():
    (loop,) = reroll.explain(model, *WIDE).loops
    assert (loop.form, loop.trips, loop.place.line) == ("outlined", 24, LOOP_LINE)
    assert "a loop would stack 50.6 MB" in loop.reason
    assert loop.equations_after * 10 < loop.equations_before


def test_a_long_loop_over_the_same_weights_still_rolls():
    (loop,) = reroll.explain(lambda layer, x: model([layer] * 100, x), WIDE[0][0], WIDE[1]).loops
    assert loop.form == "scan"


def test_many_narrow_layers_still_roll():
    fn = lambda layers, x: model(layers, x, lambda layer, x: jnp.tanh(x @ layer["w"] + layer["b"]))  # noqa: E731
    (loop,) = reroll.explain(fn, layers(200, 8), array(4, 8)).loops
    assert loop.form == "scan"


def test_repeats_without_a_loop_are_outlined_too():
    def fn(layers, x):
        a, b, c = (layers[at::3] for at in range(3))
        return model(c, model(b, model(a, x)))

    assert len(calls_in(rolled_jaxpr(fn, *WIDE))) == 24


@pytest.mark.parametrize(("donated", "form"), [((), "outlined"), ((0, 1), "unrolled")])
def test_an_update_of_donated_weights_stays_in_place(donated, form):
    adam = optax.adam(1e-3)

    def step(layers, state, x):
        updates, state = adam.update(jax.grad(loss)(layers, x), state)
        return optax.apply_updates(layers, updates), state

    jitted = reroll.jit(step, donate_argnums=donated)
    loops = reroll.explain(jitted, WIDE[0], jax.eval_shape(adam.init, WIDE[0]), WIDE[1]).loops
    blocks, update = (
        [loop for loop in loops if (loop.place.line == LOOP_LINE) is own] for own in (True, False)
    )
    assert {loop.form for loop in blocks} == {"outlined"}
    assert [loop.form for loop in update] == [form]
    assert ("copied into the donated" in update[0].reason) == bool(donated)


def test_work_that_the_copies_share_is_not_repeated():
    def fn(layers, x):
        shared = lambda i: jnp.linalg.matrix_power(layers[i % 2]["v"], 8)  # noqa: E731
        return [block(layer, x @ shared(i)) for i, layer in enumerate(layers)]

    assert all(
        primitives(call.params["jaxpr"]).count("dot_general") <= 3
        for call in calls_in(rolled_jaxpr(fn, *WIDE))
    )
    assert any("would repeat work" in loop.reason for loop in reroll.explain(fn, *WIDE).loops)


def test_a_memory_limit_rules_it_out():
    loops = reroll.explain(model, *WIDE, memory_limit="1GB").loops
    assert {loop.form for loop in loops} == {"unrolled"}
    assert any("not outlined, since memory_limit is set" in loop.reason for loop in loops)


def test_a_gpu_is_left_alone():
    traced = _jax.without_dead_code(jax.make_jaxpr(model)(layers(48, 512), WIDE[1]))
    done = rewrite_marked(traced, Options(), Target("cuda"), reports=True)
    assert not calls_in(done.jaxpr)
    assert "measured to pay only on a CPU" in describe_block(done.remarks[-1]).reason


@pytest.mark.parametrize("widths", [[512] * 3, range(100, 130)], ids=["short", "no repeats"])
def test_a_program_with_nothing_to_gain_is_not_read(widths):
    def fn(parts):
        return [block(layer, x) for layer, x in parts]

    args = ([(layers(1, width)[0], array(width + 1, width)) for width in widths],)
    with mock.patch.object(outline, "read_program") as read:
        rolled_jaxpr(fn, *args)
    assert not read.called


@pytest.mark.parametrize(("last", "is_read"), [(jnp.exp, False), (jax.lax.cumsum, True)])
def test_one_elementwise_expression_is_not_read(last, is_read):
    def fn(x):
        for _ in range(200):
            x = last(jnp.sin(x))
        return x

    jaxpr = jax.make_jaxpr(fn)(array(4))
    with mock.patch.object(outline, "read_program", wraps=outline.read_program) as read:
        outline.outline_blocks(jaxpr, Job(Options(), Target.default()))
    assert read.called == is_read


def test_the_lowered_program_hardly_grows_with_depth():
    shallow, deep = (lowered_jaxpr(reroll.jit(jax.grad(loss)), layers(n, 512), WIDE[1])[1] for n in (16, 64))
    lines, pins = (deep.as_text().count(x) - shallow.as_text().count(x) for x in ("\n", "@LayoutConstraint"))
    assert lines - pins <= 4 * 48
    assert pins <= 9 * 48  # one for each matrix that a layer's two calls return


def repeats(text):
    kinds = [None if letter == "." else ord(letter) for letter in text]
    found = find_repeats(kinds, [1] * len(text), lambda weight, count: (count - 1) * weight - count - 1)
    return sorted((text[starts[0] :][:length], len(starts)) for starts, length in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x" + "abcd" * 6 + "y", [("abcd", 6)]),
        ("abcxabcy" * 6, [("abcxabcy", 6)]),
        ("abcd" * 5 + "z" + "efgh" * 5, [("abcd", 5), ("efgh", 5)]),
        ("abcd." * 5, [("abcd", 5)]),
        ("abcd1abcd2abcd3abcd4", [("abcd", 4)]),
        ("aaaaab" * 8, [("aaaaab", 8)]),
        ("abcdefgh", []),
    ],
)
def test_repeats(text, expected):
    assert repeats(text) == expected


def test_work_that_a_constant_rejects_is_not_done():
    def sometimes_sorted(layers, x):
        for i, layer in enumerate(layers):
            x = block(layer, x)
            x = jnp.where(i == 5, jnp.sort(jnp.tile(x, 64))[:, ::64], x)
        return x

    calls = calls_in(rolled_jaxpr(sometimes_sorted, *WIDE))
    assert not any("sort" in primitives(call.params["jaxpr"]) for call in calls)
    loops = reroll.explain(sometimes_sorted, *WIDE).loops
    assert any("unused side of a where" in loop.reason for loop in loops)
