"""A drop-in `jax.jit` that rolls Python loops back up."""

from reroll.calls.jit import jit
from reroll.calls.roll import grad, roll, value_and_grad

__all__ = [
    "grad",
    "jit",
    "roll",
    "value_and_grad",
]
