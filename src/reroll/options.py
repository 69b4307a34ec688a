"""What a user may ask of the passes, where the program will run, and the mark that carries the request."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, get_args

import jax
from jax.extend.core import ClosedJaxpr

Optimize = Literal["balanced", "compile", "run"]
Cache = bool | Literal["source"]

REWRITE_EVENT = "/reroll/rewrite_duration"  # tells `jax.monitoring` listeners when the passes run


@dataclass(frozen=True)
class Options:
    optimize: Optimize = "balanced"
    reorder_sums: bool = False
    memory_limit: int | None = None  # bytes
    capture: bool = True

    def __post_init__(self) -> None:
        if self.optimize not in get_args(Optimize):
            raise ValueError(f"optimize={self.optimize!r} is not known. Use 'balanced', 'compile' or 'run'.")
        for name in ("reorder_sums", "capture"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name}={value!r} is not a bool. Use True or False.")


class OwnOptions(Options):
    """Those of a function that departs from what `install` was given. They hold inside a caller too."""


@dataclass
class Installed:
    """What `install` was given, which stands for each option that a function does not give itself."""

    options: Options = Options()
    cache: Cache = True


installed = Installed()


@dataclass(frozen=True)
class Target:
    """What lowering knows about where a program will run, and its jaxpr does not show."""

    platform: str
    devices: int = 1  # over how many XLA may spread an array, unseen by the array's type
    # With several devices, the sharded axes of each input; None where XLA chooses.
    split_axes: tuple[frozenset[int] | None, ...] = ()
    split_results: tuple[frozenset[int] | None, ...] = ()
    donated: frozenset[tuple[tuple[int, ...], Any]] = frozenset()  # the shapes and dtypes of donated inputs
    program: ClosedJaxpr | None = None  # the whole that those describe, when only a part is rewritten

    @staticmethod
    def default() -> "Target":
        device = jax.config.jax_default_device
        return Target(getattr(device, "platform", device) or jax.default_backend())


@dataclass(frozen=True)
class Job:
    """All that a pass is told besides the program."""

    options: Options
    target: Target
    reports: bool = True  # whether anyone will read the remarks
    # The padding pass plans a program in order to judge it, and leaves the plan here for the loop pass.
    plans: dict[ClosedJaxpr, Any] = field(default_factory=dict, compare=False, repr=False)


class Mark(str):
    """The name of a jitted function or of a scope that asks for reroll.

    JAX carries this very object through tracing and every transformation, to where the program is lowered.
    """

    options: Options
    origin: Hashable = None  # it shares executables with the functions of this origin; None for with none
    on_disk: bool = False
    lengths: Any = None  # a jitted function's `LengthHistory`
    captures: dict[Hashable, Any]  # by the types of a trace's inputs: why loops were not captured

    issued: ClassVar[set[Options]] = set()

    @classmethod
    def of(cls, name: str, options: Options, origin: Hashable = None, on_disk: bool = False) -> "Mark":
        mark = cls(name)
        mark.options, mark.origin, mark.on_disk = options, origin, on_disk
        mark.captures = {}
        cls.issued.add(options)
        return mark

    def __reduce__(self) -> tuple[object, ...]:
        return Mark.of, (str(self), self.options)  # an origin is a code object, which cannot be pickled


def disabled() -> bool:
    """Whether `REROLL_DISABLE` turns every rewrite and cache off."""
    return os.environ.get("REROLL_DISABLE", "") not in ("", "0")


def debugging() -> bool:
    """Whether `REROLL_DEBUG` asks the passes to print what they make."""
    return os.environ.get("REROLL_DEBUG", "") not in ("", "0")
