"""The passes, in order: a traced program in, a rewritten program and the decisions out."""

from dataclasses import dataclass

from jax.extend.core import ClosedJaxpr

from reroll.loops import roll_loops
from reroll.loops.decision import LoopDecision
from reroll.options import Options, disabled


@dataclass(frozen=True)
class Rewrite:
    jaxpr: ClosedJaxpr
    loops: tuple[LoopDecision, ...] = ()


def rewrite(jaxpr: ClosedJaxpr, options: Options) -> Rewrite:
    """Rewrite `jaxpr`. Where nothing changes, the result holds the very same object."""
    if disabled():
        return Rewrite(jaxpr)
    rolled, loops = roll_loops(jaxpr, options)
    return Rewrite(rolled, tuple(loops))
