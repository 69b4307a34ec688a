"""A jaxpr as the outlining pass sees it: numbered values, and one object for equal operations."""

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, JaxprEqn, Literal, Var

from reroll import _jax
from reroll.ir.bodies import bodies_of
from reroll.ir.flat import bytes_of, exact_bits, is_symbolic, shape_of
from reroll.ir.keys import Identities
from reroll.ir.primitives import CALLS, PLAIN_PARAMS, SCATTERS, P, call_of, facts_of, trips_of
from reroll.ir.splice import avals_of
from reroll.ir.survey import calls_in
from reroll.targets.costs import OpCost, cost_of

_UPDATES = SCATTERS | P("scatter_sub dynamic_update_slice")
_WITH_COMBINERS = P("reduce reduce_window select_and_scatter")
# Where an array lies, or on which device an operation runs, is the business of the whole program.
_PLACING = P("device_put sharding_constraint layout_constraint reshard shard_map custom_partitioning")
_BROADCASTS = P("broadcast_in_dim iota")
_FEW, _LONGEST_FREE = 3, 8
_MOST_OPENED = 200_000  # equations
_SMALL = 1 << 12  # bytes that cost less to copy than a call does


@dataclass(eq=False, slots=True)
class ArrayType:
    shape: tuple[int, ...]
    nbytes: int
    passes: bool  # whether a compiled body may take or return it


@dataclass(eq=False, slots=True)
class Operation:
    cost: OpCost
    movable: bool  # into a compiled body
    fusible: bool
    shareable: bool  # one run can stand for all on equal operands
    in_place: bool  # XLA may write the result over a big operand, which a compiled body would have to copy


@dataclass(eq=False, slots=True)
class BlockNode:
    eqn: JaxprEqn
    op: Operation
    args: Sequence[int]
    results: Sequence[int]
    callers: tuple[JaxprEqn, ...]  # the calls that were read through to reach it, outermost first
    checkpoint: int  # which backward half of a `jax.checkpoint` it belongs to, or 0
    is_free: bool = False  # a broadcast or a constant number, which XLA stores only to pass it to a call


class Operations:
    """Interns types, operations and bodies. One serves all the jaxprs of a program."""

    def __init__(self, largest: int) -> None:
        """An operation with a result of more than `largest` bytes is left to the tiling pass."""
        self._largest = largest
        self._types: dict[Any, ArrayType] = {}
        self._ops: dict[Hashable, Operation] = {}
        self._bodies: dict[int, tuple[int, list[Operation], Any]] = {}
        self._spellings: dict[Hashable, int] = {}
        self._identities = Identities(lambda body: self._body(body)[0])

    def type_of(self, aval: Any) -> ArrayType:
        if (kind := self._types.get(aval)) is None:
            passes = _can_be_passed(aval)
            kind = self._types[aval] = ArrayType(aval.shape if passes else (), bytes_of(aval), passes)
        return kind

    def of(self, eqn: JaxprEqn) -> Operation:
        primitive, avals = eqn.primitive, avals_of(eqn)
        if primitive is P.pow and type(exponent := eqn.invars[1]) is Literal:
            params: Any = (exact_bits(exponent.val),)  # XLA has quick forms for the exponents that it sees
        elif primitive in PLAIN_PARAMS:
            params = eqn.params.items()
        else:
            call = call_of(eqn)
            told = (item for item in eqn.params.items() if not call.ignores(item[0]))
            params = [(name, self._identities.key(value, eqn)) for name, value in told]
        key = primitive, eqn.ctx, *avals, *params
        return self._ops.get(key) or self._ops.setdefault(key, self._new(eqn, list(map(self.type_of, avals))))

    def _new(self, eqn: JaxprEqn, types: list[ArrayType]) -> Operation:
        facts, count = facts_of(eqn), len(eqn.invars)
        movable = all(kind.passes for kind in types) and not eqn.effects and eqn.primitive not in _PLACING
        largest = max((kind.nbytes for kind in types[count:]), default=0)
        movable, is_big = (
            movable and largest <= self._largest and not _jax.is_annotated(eqn),
            largest > _SMALL,
        )
        inner = [] if facts.pure else [op for body in bodies_of(eqn) for op in self._body(body)[1]]
        if not inner:
            cost = cost_of(eqn, types[:count], types[count:]) if movable else OpCost(kernels=1)
            return Operation(
                cost, movable, facts.fusible, facts.shareable, is_big and eqn.primitive in _UPDATES
            )
        is_known = (
            call_of(eqn).rolls or eqn.primitive is P.custom_linear_solve or eqn.primitive in _WITH_COMBINERS
        )
        return Operation(
            OpCost.total([op.cost for op in inner], times=trips_of(eqn)),
            movable and is_known and all(op.movable for op in inner),
            call_of(eqn).inlines and not eqn.params.get("differentiated") and all(op.fusible for op in inner),
            call_of(eqn).shareable
            and not eqn.params.get("differentiated")
            and all(op.shareable for op in inner),
            is_big and any(op.in_place for op in inner),
        )

    def _body(self, body: Any) -> tuple[int, list[Operation], Any]:
        """A number that is the same for bodies that are spelled the same, and the operations in it."""
        if id(body) not in self._bodies:
            closed = _jax.as_closed(body)
            numbers: dict[Any, Hashable] = {var: at for at, var in enumerate(closed.jaxpr.invars)}
            numbers |= {
                var: ("constant", id(value)) for var, value in zip(closed.jaxpr.constvars, closed.consts)
            }

            def uses(atoms: Sequence[Any]) -> tuple[Hashable, ...]:
                return tuple([self.literal_key(x) if type(x) is Literal else numbers[x] for x in atoms])

            ops, operands = list(map(self.of, closed.eqns)), []
            for eqn in closed.eqns:
                operands.append(uses(eqn.invars))
                numbers.update(zip(eqn.outvars, range(len(numbers), len(numbers) + len(eqn.outvars))))
            spelling = *map(self.type_of, closed.in_avals), *ops, *operands, uses(closed.jaxpr.outvars)
            self._bodies[id(body)] = self._spellings.setdefault(spelling, len(self._spellings)), ops, body
        return self._bodies[id(body)]

    def literal_key(self, literal: Literal) -> Hashable:
        return self.type_of(literal.aval), id(literal.val) if shape_of(literal) else exact_bits(literal.val)


def _can_be_passed(aval: Any) -> bool:
    if type(aval) is not jax.core.ShapedArray or is_symbolic(aval) or not aval.size:
        return False
    if aval.memory_space is not jax.memory.Space.Device:
        return False
    if not isinstance(aval.dtype, np.dtype):
        return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
    # XLA packs narrower elements where they enter a program, and a compiled body is one.
    return aval.dtype == bool or (
        aval.dtype != jax.dtypes.float0 and jax.dtypes.itemsize_bits(aval.dtype) >= 8
    )


@dataclass
class BlockGraph:
    """Plain calls are read through, and each use of a free node has a copy of its own."""

    nodes: list[BlockNode] = field(default_factory=list)
    atoms: list[Any] = field(default_factory=list)  # of each value: its variable or literal, or else its type
    types: list[ArrayType] = field(default_factory=list)
    same: list[int] = field(default_factory=list)  # for each value, the first that is known to equal it
    constant: set[int] = field(default_factory=set)  # the values that XLA computes while it compiles
    inputs: range = range(0)
    outputs: list[int] = field(default_factory=list)

    def value_like(self, value: int) -> int:
        """A new value, for the result of a copy of the node that made `value`."""
        self.atoms.append(getattr(self.atoms[value], "aval", self.atoms[value]))
        self.types.append(self.types[value])
        self.same.append(copy := len(self.same))
        if value in self.constant:
            self.constant.add(copy)
        return copy

    def drop_dead(self) -> None:
        used, live = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.eqn.effects or not used.isdisjoint(node.results):
                used.update(node.args)
                live.append(node)
        self.nodes = live[::-1]


def read_program(jaxpr: ClosedJaxpr, operations: Operations) -> BlockGraph:
    reader = _GraphReader(operations)
    program, binders = reader.program, [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]
    values = [reader.value(var, var.aval) for var in binders]
    program.inputs = range(len(values))
    program.constant.update(values[: len(jaxpr.consts)])
    program.outputs = reader.in_use(reader.read(jaxpr.jaxpr, dict(zip(binders, values)), (), 0), 0)
    _merge_duplicates(program)
    return program


class _GraphReader:
    def __init__(self, operations: Operations) -> None:
        self.program, self._operations = BlockGraph(), operations
        self._literals: dict[Hashable, int] = {}
        self._free: dict[int, tuple[BlockNode, int]] = {}  # with the number of free nodes that it takes
        self._first: dict[Hashable, BlockNode] = {}
        self._checkpoints = 0

    def value(self, atom: Any, aval: Any) -> int:
        program = self.program
        program.atoms.append(atom)
        program.types.append(self._operations.type_of(aval))
        program.same.append(number := len(program.same))
        return number

    def _literal(self, literal: Literal) -> int:
        if (key := self._operations.literal_key(literal)) not in self._literals:
            self._literals[key] = self.value(literal, literal.aval)
            self.program.constant.add(self._literals[key])
        return self._literals[key]

    def read(
        self, jaxpr: Any, env: dict[Var, int], callers: tuple[JaxprEqn, ...], checkpoint: int
    ) -> list[int]:
        lengths = collections.Counter(
            len(eqn.params["jaxpr"].eqns) for eqn in calls_in(jaxpr) if _barred(eqn)
        )

        def opens(eqn: JaxprEqn) -> bool:
            """A checkpoint is opened only so that the numbers in it may differ from those in its likes."""
            is_alone = _barred(eqn) and lengths[len(eqn.params["jaxpr"].eqns)] == 1
            return not is_alone and len(self.program.nodes) < _MOST_OPENED and _can_be_opened(eqn)

        for eqn in jaxpr.eqns:
            args = [self._literal(atom) if type(atom) is Literal else env[atom] for atom in eqn.invars]
            if eqn.primitive in CALLS and opens(eqn):
                results = self._open(eqn, args, callers, checkpoint)
            else:
                results = self._add(eqn, args, callers, checkpoint)
            env.update(zip(eqn.outvars, results))
        return [self._literal(atom) if type(atom) is Literal else env[atom] for atom in jaxpr.outvars]

    def _open(
        self, eqn: JaxprEqn, args: list[int], callers: tuple[JaxprEqn, ...], checkpoint: int
    ) -> Sequence[int]:
        body, callers = _jax.as_closed(next(bodies_of(eqn))).jaxpr, (*callers, eqn)
        if barred := _barred(eqn):
            self._checkpoints += 1
            checkpoint = checkpoint or self._checkpoints
            held = [eqn.invars[at] for at in barred]
            barrier = _jax.equation(P.optimization_barrier, held, [Var(atom.aval) for atom in held], {}, eqn)
            for at, value in zip(
                barred, self._add(barrier, self.in_use([args[at] for at in barred], 0), callers, checkpoint)
            ):
                args[at] = value
        return self.read(body, dict(zip(body.invars, args)), callers, checkpoint)

    def _add(
        self, eqn: JaxprEqn, args: list[int], callers: tuple[JaxprEqn, ...], checkpoint: int
    ) -> Sequence[int]:
        program, op = self.program, self._operations.of(eqn)
        is_constant = program.constant.issuperset(args) and eqn.primitive is not P.iota
        size = 0
        is_number = is_constant and len(eqn.outvars) == 1 and not shape_of(eqn.outvars[0])
        if op.movable and op.fusible and (is_number or eqn.primitive in _BROADCASTS):
            size = 1 + sum(self._free[arg][1] for arg in args if arg in self._free)
        is_free = 0 < size <= _LONGEST_FREE
        args = args if is_free else self.in_use(args, checkpoint)
        results = [
            self.value(var.aval if callers or type(var) is DropVar else var, var.aval) for var in eqn.outvars
        ]
        node = BlockNode(eqn, op, args, results, callers, checkpoint, is_free)
        if not eqn.effects and op.shareable:
            first = self._first.setdefault((op, *[program.same[arg] for arg in args]), node)
            for value, earlier in zip(results, first.results):
                program.same[value] = earlier
        if is_constant:
            program.constant.update(results)
        if is_free:
            self._free[results[0]] = node, size
        else:
            program.nodes.append(node)
        return results

    def in_use(self, values: Sequence[int], checkpoint: int) -> list[int]:
        """`values`, with a new copy of each free one."""
        if self._free.keys().isdisjoint(values):
            return list(values)
        copies = {
            value: self._copy(value, checkpoint) for value in dict.fromkeys(values) if value in self._free
        }
        return [copies.get(value, value) for value in values]

    def _copy(self, value: int, checkpoint: int) -> int:
        program, (node, _) = self.program, self._free[value]
        args, copy = self.in_use(node.args, checkpoint), program.value_like(value)
        program.same[copy] = program.same[value]
        program.nodes.append(
            BlockNode(node.eqn, node.op, args, [copy], node.callers, checkpoint, is_free=True)
        )
        return copy


def _merge_duplicates(program: BlockGraph) -> None:
    """Compute once what is computed a few times, as XLA will. What every layer computes stays in each."""
    same = program.same
    computed = [node for node in program.nodes if node.results and not node.is_free]
    counts = collections.Counter(same[node.results[0]] for node in computed)
    merged = [
        node for node in computed if same[value := node.results[0]] != value and counts[same[value]] <= _FEW
    ]
    names = {value: same[value] for node in merged for value in node.results}
    if names:
        for node in program.nodes:
            if not names.keys().isdisjoint(node.args):
                node.args = [names.get(arg, arg) for arg in node.args]
        program.outputs = [names.get(value, value) for value in program.outputs]
        program.drop_dead()


def _can_be_opened(eqn: JaxprEqn) -> bool:
    if not call_of(eqn).inlines or eqn.effects or (eqn.primitive is P.jit and not _jax.is_plain_call(eqn)):
        return False
    body = _jax.as_closed(next(bodies_of(eqn)))
    return not body.consts and not any(type(atom) is Literal for atom in body.jaxpr.outvars)


def _barred(eqn: JaxprEqn) -> list[int]:
    """The operands that the backward half of a `jax.checkpoint` hides from XLA behind a barrier."""
    if eqn.primitive is not P.remat2 or not eqn.params["differentiated"]:
        return []
    hides = eqn.params["prevent_cse"]
    return [at for at in range(len(eqn.invars)) if (hides[at] if isinstance(hides, tuple) else hides)]
