"""The loop pass: find repeats, choose a form for them, check it and emit it."""

from jax.extend.core import ClosedJaxpr

from reroll.loops.decision import LoopDecision
from reroll.options import Options


def roll_loops(jaxpr: ClosedJaxpr, options: Options) -> tuple[ClosedJaxpr, list[LoopDecision]]:
    return jaxpr, []
