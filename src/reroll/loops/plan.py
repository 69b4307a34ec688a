"""The steps that compute a graph. `find` proposes them, `cost` selects among them, `emit` traces them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reroll.ir.primitives import P
from reroll.loops.graph import NOBODY, Graph
from reroll.targets.costs import OpCost

LONGEST_CARRY = 4  # iterations; what is older comes from a history buffer


@dataclass(frozen=True, eq=False)
class Invariant:
    """The same outer value on every iteration."""

    value: int


@dataclass(frozen=True, eq=False)
class PerIteration:
    """One outer value for each iteration; NOBODY where the iteration does not need it."""

    values: np.ndarray


@dataclass(eq=False)
class Carried:
    """What the body's `source` was one iteration earlier. Longer lags are chains of these."""

    source: int
    initial: int = NOBODY  # an outer value


@dataclass(eq=False)
class History:
    """What the body's `source` was on an earlier iteration, which `iterations` gives for each."""

    source: int
    iterations: np.ndarray


BodyInput = Invariant | PerIteration | Carried | History


@dataclass(frozen=True, eq=False)
class LiveOut:
    """The outer `values` that a value of the body stands for, on the iterations that are used later."""

    iterations: np.ndarray
    values: np.ndarray


@dataclass(eq=False)
class Batch:
    """Independent nodes of one operation, computed at once."""

    nodes: list[int]


@dataclass(eq=False)
class Reduce:
    """A chain of one associative operation, of which only the end is used."""

    nodes: list[int]
    initial: int
    terms: list[int]


@dataclass(eq=False)
class Fill:
    """A chain of writes to blocks of one array that do not overlap, of which only the end is used."""

    nodes: list[int]


@dataclass(eq=False)
class Loop:
    """A body that runs `trips` times. Only `nodes` ties it to an unrolled program."""

    trips: int
    body: Graph
    inputs: dict[int, BodyInput]  # where each input of the body comes from
    live_outs: dict[int, LiveOut]  # by value of the body
    steps: list["Step"]  # the body's own plan
    batched: bool = False  # all iterations at once, instead of a scan
    unroll: int = 1
    threaded: int | None = None  # an input or output to put a barrier on, so that XLA uses several threads
    nodes: list[int] = field(default_factory=list)  # those that it replaces, if it was ever unrolled

    @functools.cached_property
    def cost(self) -> OpCost:
        """The cost of one iteration."""
        return OpCost.total([self.body.ops[node].cost for node in self.body.nodes])

    @property
    def moved(self) -> int:
        """How many values enter or leave on each iteration."""
        return len(self.live_outs) + sum(not isinstance(given, Invariant) for given in self.inputs.values())

    @property
    def carried_bytes(self) -> int:
        carried = (value for value, given in self.inputs.items() if isinstance(given, Carried))
        return sum(self.body.types[value].nbytes for value in carried)

    @property
    def final_values(self) -> list[int]:
        """The outer values that a scan ends with in its carry, and so need not collect."""
        if self.batched:
            return []
        ages = dict.fromkeys(self.live_outs, 0)  # how many of its latest iterations are held
        for given in self.inputs.values():
            age = 0
            while isinstance(given, Carried) and age < len(self.inputs):
                source, age = given.source, age + 1
                ages[source] = max(ages.get(source, 0), age)
                given = self.inputs.get(source)  # type: ignore[assignment]
        held = (
            live_out.values[live_out.iterations >= self.trips - max(ages[source], len(live_out.values) == 1)]
            for source, live_out in self.live_outs.items()
        )
        return [value for values in held for value in values.tolist()]


Rolled = Batch | Reduce | Fill | Loop
Step = int | Rolled  # a bare node stays as it was traced


JOINS = P("stack concatenate")


def is_join(graph: Graph, node: int) -> bool:
    """Whether `node` joins so many values that it is better given them as rows of one array."""
    op = graph.ops[node]
    return len(graph.args[node]) > 2 and op.primitive in JOINS and not op.crosses_devices


def columns(graph: Graph, step: Step) -> list[Sequence[int]]:
    """The lists of values that `step` takes as stacked arrays."""
    match step:
        case Loop():
            per_iteration = (given for given in step.inputs.values() if isinstance(given, PerIteration))
            return [given.values[given.values != NOBODY].tolist() for given in per_iteration]
        case Reduce():
            return [step.terms]
        case Batch() if is_join(graph, step.nodes[0]):
            return [[arg for node in step.nodes for arg in graph.args[node]]]
        case Batch() | Fill():
            first = 1 if isinstance(step, Fill) else 0  # the array that is filled is not stacked
            every = list(zip(*map(graph.args.__getitem__, step.nodes)))[first:]
            return [column for column in every if column.count(column[0]) < len(column)]
        case _:
            return [graph.args[step]] if is_join(graph, step) else []


def used_apart(graph: Graph, steps: Sequence[Step]) -> list[int]:
    """The values that the unrolled steps take one by one."""
    singles = (step for step in steps if isinstance(step, int) and not is_join(graph, step))
    return [arg for node in singles for arg in graph.args[node]]
