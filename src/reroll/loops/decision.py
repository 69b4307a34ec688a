"""What became of a loop, and why."""

from dataclasses import dataclass
from typing import Literal

from reroll.graph.source import Place

Form = Literal["scan", "batch", "reduce", "unrolled"]


@dataclass(frozen=True)
class LoopDecision:
    place: Place  # the `for` line
    trips: int
    form: Form
    reason: str
    equations_before: int
    equations_after: int
