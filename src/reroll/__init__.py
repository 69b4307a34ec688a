"""A drop-in `jax.jit` that rolls Python loops back up."""

from reroll import _jax  # noqa: F401 (first, to refuse an unsupported JAX)
from reroll.benchmark.measure import bench
from reroll.calls.control_flow import cond, fori_loop, scan, switch, while_loop
from reroll.calls.install import install, uninstall
from reroll.calls.jit import jit
from reroll.calls.pack import pack, unpack
from reroll.calls.roll import grad, roll, value_and_grad
from reroll.explanation import explain

__all__ = [
    "bench",
    "cond",
    "explain",
    "fori_loop",
    "grad",
    "install",
    "jit",
    "pack",
    "roll",
    "scan",
    "switch",
    "uninstall",
    "unpack",
    "value_and_grad",
    "while_loop",
]
