"""From a Python call to a jaxpr, and from the jaxpr's outputs back to the call's result."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from reroll import _jax


@dataclass(frozen=True)
class Holes:
    """A pytree with some of its leaves taken out."""

    treedef: Any
    leaves: list[Any]
    positions: list[int]

    def fill(self, values: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for position, value in zip(self.positions, values, strict=True):
            leaves[position] = value
        return self.treedef.unflatten(leaves)


def take(tree: Any, wanted: Callable[[Any], bool]) -> tuple[list[Any], Holes]:
    """The `wanted` leaves of `tree`, and the rest of it."""
    leaves, treedef = jax.tree.flatten(tree)
    positions = [position for position, leaf in enumerate(leaves) if wanted(leaf)]
    taken = [leaves[position] for position in positions]
    for position in positions:
        leaves[position] = None
    return taken, Holes(treedef, leaves, positions)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


@dataclass(frozen=True)
class TracedCall:
    jaxpr: ClosedJaxpr
    inputs: list[Any]  # the argument leaves that the jaxpr takes
    result: Holes  # the jaxpr's outputs fill it


def trace_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_input: Callable[[Any], bool] = is_tracer,
) -> TracedCall:
    """Trace `fn` once. Leaves that are not inputs reach it as they are, and so do whole arguments."""
    arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}
    inputs: list[Any] = []
    holes: dict[int | str, Holes] = {}
    parameters = dict(enumerate(positional_names(fn)))
    input_names: list[str] = []
    for name, argument in arguments.items():
        taken, rest = take(argument, is_input)
        if taken:
            inputs += taken
            holes[name] = rest
            root = name if isinstance(name, str) else parameters.get(name, f"args[{name - len(parameters)}]")
            paths = jax.tree.leaves_with_path(argument)
            input_names += [root + jax.tree_util.keystr(paths[position][0]) for position in rest.positions]
    results: list[Holes] = []

    def flat(*tracers: Any) -> list[Any]:
        supply = iter(tracers)
        filled = arguments | {
            name: rest.fill([next(supply) for _ in rest.positions]) for name, rest in holes.items()
        }
        positional = [filled[position] for position in range(len(args))]
        outputs, rest = take(fn(*positional, **{name: filled[name] for name in kwargs}), is_tracer)
        results.append(rest)
        return outputs

    _jax.describe_as(flat, fn, input_names)
    return TracedCall(jax.make_jaxpr(flat)(*inputs), inputs, results.pop())


def positional_names(fn: Callable[..., Any]) -> list[str]:
    """The names of the parameters that `fn` takes by position, as far as Python knows them."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return []
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
