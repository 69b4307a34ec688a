"""What a user may ask of the passes."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

Optimize = Literal["balanced", "compile", "run"]


@dataclass(frozen=True)
class Options:
    optimize: Optimize = "balanced"
    reorder_sums: bool = False
    memory_limit: int | None = None  # bytes
    devices: int = 1  # how many devices the shardings given to `jit` span, which a jaxpr does not show

    def __post_init__(self) -> None:
        if self.optimize not in get_args(Optimize):
            raise ValueError(f"optimize={self.optimize!r} is not known. Use 'balanced', 'compile' or 'run'.")
        if not isinstance(self.reorder_sums, bool):
            raise TypeError(f"reorder_sums={self.reorder_sums!r} is not a bool. Use True or False.")


def disabled() -> bool:
    """Whether `REROLL_DISABLE` turns every rewrite and cache off."""
    return os.environ.get("REROLL_DISABLE", "") not in ("", "0")
