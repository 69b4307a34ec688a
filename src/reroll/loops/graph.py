"""A jaxpr as the loop pass sees it: parallel lists, so that half a million equations stay cheap.

Types and ops are interned: those that are equal are the same object.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from reroll.ir.primitives import P
from reroll.ir.source import Frame
from reroll.targets.costs import OpCost


@dataclass(eq=False, slots=True)
class ValueType:
    """An abstract value less its weak type, which changes no result once the program is traced."""

    aval: Any
    shape: tuple[int, ...] = ()
    nbytes: int = 0
    stackable: bool = False  # references, tokens and symbolic shapes cannot be rows of an array

    @staticmethod
    def of(aval: Any) -> "ValueType":
        if type(aval) is not jax.core.ShapedArray or not all(isinstance(size, int) for size in aval.shape):
            return ValueType(aval)
        if not (isinstance(aval.dtype, np.dtype) or jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)):
            return ValueType(aval)  # nothing is known about the operations that other extended dtypes allow
        nbytes = math.prod(aval.shape) * aval.dtype.itemsize
        # JAX can index and join arrays with pending sums only in part.
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        pending = spec.unreduced or spec.reduced or manual.unreduced or manual.reduced
        return ValueType(aval, aval.shape, nbytes, aval.dtype != jax.dtypes.float0 and not pending)

    def holds(self, kind: Any) -> bool:
        return self.stackable and jax.dtypes.issubdtype(self.aval.dtype, kind)


@dataclass(eq=False, slots=True)
class Op:
    results: tuple[ValueType, ...]
    cost: OpCost
    pure: bool = True
    effectful: bool = False
    primitive: Any = field(default=None, kw_only=True)  # the one that it applies, if any
    shareable: bool = field(default=True, kw_only=True)  # one run may stand for all on equal operands
    # It cuts, indexes or joins along an axis that may be sharded. Any other way might move data.
    crosses_devices: bool = field(default=False, kw_only=True)

    @property
    def operation(self) -> Any:
        """Equal for ops that differ only in their types and parameters."""
        return self.primitive or type(self)


@dataclass(eq=False, slots=True)
class PrimitiveOp(Op):
    """One of JAX's equations. Operands past its own are the values that vary inside its bodies."""

    lifted: tuple[int, ...] = ()  # which of the bodies' values, in the order that `BodySummary` lists them


@dataclass(eq=False, slots=True)
class Windowed(Op):
    """Works on a block of an array. Its last operands are the block's starts, one for each of `axes`.

    A constant start is in range. A traced one is clamped when the program runs.
    """

    sizes: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()  # those along which the block is smaller than the array


@dataclass(eq=False, slots=True)
class Read(Windowed):
    """`array[block]`, less the axes in `dropped`."""

    dropped: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Write(Windowed):
    """`array.at[block].set(update)` or `.add(update)`. "pad" adds too, and was traced as a padded sum."""

    mode: Literal["set", "add", "pad"] = "set"


@dataclass(eq=False, slots=True)
class ZeroPad(Windowed):
    """Zeros, with `update` in one block."""


@dataclass(eq=False, slots=True)
class Deinterleave(Op):
    """`result[i, j]` is `operand[i::m, j::n]`, padded with zeros."""


@dataclass(eq=False, slots=True)
class Interleave(Op):
    """The inverse of `Deinterleave`."""


@dataclass(eq=False, slots=True)
class Power(Op):
    """`x ** n`, for an operand `n` from 0 to `2**bits - 1`."""

    bits: int = 0


@dataclass(eq=False, slots=True)
class Rotate(Op):
    """`jnp.roll`, with an operand for each axis: the position that comes first in the result."""


@dataclass(eq=False, slots=True)
class Select(Op):
    """`operands[1 + operands[0]]`."""


FEWEST_REPEATS = 3
SUMS = P("add add_any sub")
NOBODY = -1  # in place of a node or a value
INDEX = ValueType.of(jax.core.ShapedArray((), np.dtype(np.int32)))


@dataclass(eq=False, slots=True)
class TraceSite:
    """One call stack in the traced program."""

    frames: tuple[Frame, ...]  # innermost first
    visits: dict[Hashable, int] = field(default_factory=dict)  # how often it ran, in each run of a derivative


@dataclass(eq=False, slots=True)
class Statement:
    """The nodes that play one role at one site: usually one from each iteration of a loop.

    Statements are hints. A poor one costs speed but cannot change a result.
    """

    site: TraceSite
    traced: int = 0  # members, before any were dropped or shared
    absorbed: int = 0  # equations that its members stand for, besides their own
    relatives: dict[Hashable, "Statement"] = field(default_factory=dict)

    def relative(self, role: Hashable) -> "Statement":
        if role not in self.relatives:
            self.relatives[role] = Statement(self.site)
        return self.relatives[role]


def numbered(items: Iterable[Hashable]) -> np.ndarray:
    """Each item's number, where distinct items are counted as they first appear."""
    numbers = collections.defaultdict[Hashable, int](itertools.count().__next__)
    return np.fromiter(map(numbers.__getitem__, items), np.int64)


def elided(items: Sequence[Any], show: Callable[[Any], str], most: int = 40) -> list[str]:
    """Each item as text, or only the first and last ones if there are more than `most`."""
    if len(items) <= most:
        return list(map(show, items))
    ends = most // 2
    return [*map(show, items[:ends]), f"... {len(items) - 2 * ends} more", *map(show, items[-ends:])]


class Graph:
    """Values are numbered. A node has the number of its first result; its other results follow."""

    def __init__(self) -> None:
        self.types: list[Any] = []
        self.producers: list[int] = []
        self.ops: list[Any] = []
        self.args: list[tuple[int, ...]] = []
        self.eqns: list[Any] = []
        self.statements: list[Any] = []
        self.constants: dict[int, np.ndarray] = {}
        self.negative_zeros: set[int] = set()  # arrays that, added to any other, change none of its bits
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.nodes: list[int] = []  # in program order
        self.has_shards = False  # whether any of its arrays may be sharded
        self._interned: dict[Hashable, int] = {}

    def __str__(self) -> str:
        nodes = ["  " + line for line in elided(self.nodes, self.format_node)]
        inputs, outputs = self.format_values(self.inputs), self.format_values(self.outputs)
        return "\n".join([f"graph({inputs})", *nodes, f"  return {outputs}"])

    def format_node(self, node: int) -> str:
        op = self.ops[node]
        name = op.primitive.name if type(op) is PrimitiveOp else type(op).__name__.lower()
        kinds = " ".join(kind.aval.str_short(short_dtypes=True) for kind in op.results)
        results, args = self.format_values(self.results(node)), self.format_values(self.args[node])
        return f"{results}: {kinds} = {name}({args})"

    def format_values(self, values: Sequence[int]) -> str:
        def one(value: int) -> str:
            is_number = value in self.constants and not self.constants[value].shape
            return str(self.constants[value]) if is_number else "_" if value == NOBODY else f"%{value}"

        return ", ".join(elided(values, one, most=4))

    def add_value(self, kind: ValueType, producer: int = NOBODY) -> int:
        self.types.append(kind)
        self.producers.append(producer)
        self.ops.append(None)
        self.args.append(())
        self.eqns.append(None)
        self.statements.append(None)
        return len(self.types) - 1

    def add_input(self, kind: ValueType) -> int:
        self.inputs.append(self.add_value(kind))
        return self.inputs[-1]

    def add_node(self, op: Op, args: tuple[int, ...], eqn: JaxprEqn, statement: Statement) -> int:
        node, results = len(self.types), op.results
        self.types.append(results[0] if results else None)
        self.producers.append(node)
        self.ops.append(op)
        self.args.append(args)
        self.eqns.append(eqn)
        self.statements.append(statement)
        self.nodes.append(node)
        if len(results) > 1:
            for kind in results[1:]:
                self.add_value(kind, node)
        return node

    def constant(self, kind: ValueType, array: np.ndarray) -> int:
        # Compare bits: 0.0 == -0.0, but their reciprocals differ.
        key = kind, array.tobytes()
        value = self._interned.get(key)
        if value is None:
            value = self._interned[key] = self.add_value(kind)
            self.constants[value] = array
        return value

    def index(self, number: int) -> int:
        value = self._interned.get(number)
        if value is None:
            value = self._interned[number] = self.constant(INDEX, np.asarray(number, np.int32))
        return value

    def negative_zero(self, kind: ValueType) -> int:
        self.negative_zeros.add(value := self.add_value(kind))
        return value

    def results(self, node: int) -> range:
        return range(node, node + len(self.ops[node].results))

    def table(self, values: Any) -> np.ndarray | None:
        """The stacked contents of `values`, if all of them are constants."""
        constants = self.constants
        try:
            return np.array([constants[value] for value in values])
        except KeyError:
            return None

    def operands(self, nodes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each operand of each of `nodes` in turn, and the position of the node that takes it."""
        args = list(map(self.args.__getitem__, nodes))
        values = np.fromiter(itertools.chain.from_iterable(args), np.int64)
        return values, np.arange(len(args)).repeat(np.fromiter(map(len, args), np.int64))

    # Those below are read only once every node is in. Constants may still be added after that.

    @functools.cached_property
    def producer_array(self) -> np.ndarray:
        return np.array(self.producers)

    def edges(self, nodes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each of `operands`, the positions in `nodes` of its producer, or NOBODY, and of its taker."""
        values, takers = self.operands(nodes)
        producers, given = self.producer_array[values], np.array(nodes)
        order = given.argsort(kind="stable")
        nearest = order[given[order].searchsorted(producers).clip(max=len(given) - 1)]
        return np.where(given[nearest] == producers, nearest, NOBODY), takers

    @functools.cached_property
    def uses(self) -> np.ndarray:
        """How often each value is an operand or an output."""
        used = itertools.chain(self.outputs, *map(self.args.__getitem__, self.nodes))
        return np.bincount(np.fromiter(used, np.int64), minlength=len(self.types))
