"""From a jaxpr to a graph, in which what varies between iterations is an operand and not a parameter."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from reroll import _jax
from reroll.ir.primitives import P, outlined_p
from reroll.ir.survey import calls_in
from reroll.loops.graph import FEWEST_REPEATS, NOBODY, SUMS, Graph, Op, PrimitiveOp, Read, Statement, Write
from reroll.loops.read import patterns, windows
from reroll.loops.read.builder import GraphBuilder, ReadScope, Statements
from reroll.loops.read.hoisting import Hoister
from reroll.loops.read.interning import InnerValue, Interner
from reroll.loops.read.sharding import Shardings
from reroll.provenance import is_program_file
from reroll.targets.costs import OpCost


def read_graph(
    jaxpr: ClosedJaxpr, interner: Interner, shardings: Shardings | None = None
) -> tuple[Graph, list[Any]]:
    """The graph, and the values of the inputs that it has before those of `jaxpr`."""
    hoister = Hoister(interner)

    def read() -> GraphBuilder:
        reader = _JaxprReader(interner, hoister, shardings)
        reader.read(jaxpr)
        _lift_inner_values(reader.graph, reader.inner)
        _drop_dead(reader.graph)
        _read_unwritten_blocks_early(reader.graph)
        _sink_rows(reader.graph, reader.unstacked)
        _share_repeated_work(reader.graph, _equal_values(reader.graph))
        return reader

    reader = read()
    if hoister.choose(reader.graph):
        reader = read()
    _set_last_terms_apart(reader.graph)
    return reader.graph, reader.opaque


# --- The prefilter ---

_WIDE = 32  # operands and results
FEWEST_SIZES = 6  # that an axis takes on one line, for its loop to count as ragged


def may_repeat(jaxpr: ClosedJaxpr) -> bool:
    """Whether `jaxpr` is worth reading, judged quickly from its call stacks."""
    if any(map(is_wide_call, calls_in(jaxpr))):
        return True
    if len(jaxpr.eqns) < FEWEST_REPEATS:
        return False
    visits: dict[Any, int] = {}
    for traceback, length in _runs(jaxpr):
        visits[traceback] = count = visits.get(traceback, 0) + 1
        if max(count, length) >= FEWEST_REPEATS:
            return True
    # The levels of a recursion all differ in their call stacks, but the deepest repeats a frame.
    stacks = (traceback.raw_frames() for traceback in visits if traceback)
    codes, offsets = max(stacks, key=lambda stack: len(stack[0]), default=((), ()))
    frames = ((id(code), offset) for code, offset in zip(codes, offsets) if is_program_file(code.co_filename))
    return max(collections.Counter(frames).values(), default=0) >= FEWEST_REPEATS


def is_wide_call(eqn: JaxprEqn) -> bool:
    """Many operands and results are often those of a loop, which can only be seen from both sides at once."""
    wide = len(eqn.invars) + len(eqn.outvars) >= _WIDE
    return wide and eqn.primitive is P.jit and _jax.is_plain_call(eqn)


def passes_residuals_of_a_loop(eqn: JaxprEqn) -> bool:
    """Whether a call is the forward or backward half of a derivative, and mostly a loop."""
    few, many = sorted((len(eqn.invars), len(eqn.outvars)))
    if many < 2 * few or not _jax.transforms_in(eqn.source_info.name_stack.stack):
        return False
    runs = list(_runs(eqn.params["jaxpr"]))
    visits = collections.Counter(traceback for traceback, _ in runs)
    looped = sum(length for traceback, length in runs if visits[traceback] > FEWEST_REPEATS)
    return 2 * looped > len(eqn.params["jaxpr"].eqns)


def _runs(jaxpr: ClosedJaxpr) -> Iterator[tuple[Any, int]]:
    """The call stack of each operation that was traced, and how many equations it became."""
    tracebacks = (eqn.source_info.traceback for eqn in jaxpr.eqns if eqn.primitive is not outlined_p)
    stretches = (list(stretch) for _, stretch in itertools.groupby(tracebacks, id))
    return ((stretch[0], len(stretch)) for stretch in stretches)


# --- Reading ---

_MOST_INLINED = 600_000  # equations


def _bodies_to_inline(scope: ReadScope) -> set[int]:
    """The ids of the bodies to read through. One that is called in a loop is read many times over."""
    calls: dict[int, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in filter(is_wide_call, scope.eqns):
        calls[id(eqn.params["jaxpr"])].append(eqn)
    return {
        body
        for body, eqns in calls.items()
        if len(eqns) < FEWEST_REPEATS or passes_residuals_of_a_loop(eqns[0])
    }


class _JaxprReader(GraphBuilder):
    def __init__(self, interner: Interner, hoister: Hoister, shardings: Shardings | None) -> None:
        super().__init__(interner, shardings)
        self._hoister = hoister
        self._to_inline = functools.cache(_bodies_to_inline)
        self._inlined = 0  # equations

    def read(self, closed: ClosedJaxpr) -> None:
        graph = self.graph
        arguments = [graph.add_value(self.interner.type_of(var.aval)) for var in closed.jaxpr.invars]
        graph.outputs = self._read(closed, arguments, ReadScope(Statements(), closed.jaxpr.eqns))
        graph.inputs += arguments

    def _read(self, closed: ClosedJaxpr, arguments: Sequence[int], scope: ReadScope) -> list[int]:
        env = dict(zip(closed.jaxpr.invars, arguments))
        for var, const in zip(closed.jaxpr.constvars, closed.consts):
            env[var] = self._constant(var.aval, const)
        literal, outer, self.scope = self._literal, self.scope, scope
        for eqn in self._hoister.split(scope.eqns):
            args = tuple([literal(atom) if type(atom) is Literal else env[atom] for atom in eqn.invars])
            crosses = self._shardings is not None and self._shardings.crosses_devices(eqn)
            results = None
            if not crosses:
                for pattern in _PATTERNS.get(eqn.primitive, ()):
                    if (results := pattern(self, eqn, args)) is not None:
                        break
            if results is None and eqn.primitive is P.jit:
                results = self._inline(eqn, args, scope)
            if results is None:
                results = self.add_plain(eqn, args, crosses)
            if not isinstance(results, int):
                env.update(zip(eqn.outvars, results))
            elif len(eqn.outvars) == 1:
                env[eqn.outvars[0]] = results
            else:
                env.update(zip(eqn.outvars, self.graph.results(results)))
        self.scope = outer
        if self._shardings and any(map(self._shardings.split_axes, env)):
            self.graph.has_shards = True
        return [literal(atom) if type(atom) is Literal else env[atom] for atom in closed.jaxpr.outvars]

    def _inline(self, eqn: JaxprEqn, args: tuple[int, ...], scope: ReadScope) -> list[int] | None:
        body = eqn.params["jaxpr"]
        if id(body) not in self._to_inline(scope) or not is_wide_call(eqn):
            return None
        if self._inlined + len(body.eqns) > _MOST_INLINED:
            return None
        self._inlined += len(body.eqns)
        statement: Statement = scope.statements.of(eqn, _CALL)
        if statement not in scope.callees:
            scope.callees[statement] = ReadScope(Statements(statement.site), ())
        shared = scope.callees[statement]
        if (statement, id(body)) not in scope.callees:
            eqns = _jax.named_within(body.eqns, eqn)
            scope.callees[statement, id(body)] = ReadScope(shared.statements, eqns, shared.callees)
        return self._read(body, args, scope.callees[statement, id(body)])


_CALL = Op((), OpCost(), primitive=P.jit)
_TABLES: tuple[Any, ...] = windows.PATTERNS, patterns.PATTERNS
# For each primitive, the patterns to try in turn.
_PATTERNS = {key: [table[key] for table in _TABLES if key in table] for key in itertools.chain(*_TABLES)}


# --- Canonicalising ---

_MOST_STORED_TERMS = 1 << 17  # bytes; below this, storing them costs less than one more equation


def _lift_inner_values(graph: Graph, inner: dict[int, tuple[InnerValue, ...]]) -> None:
    """Make operands of the values that differ between otherwise equal bodies, and of no others."""
    by_op: dict[PrimitiveOp, list[int]] = collections.defaultdict(list)
    for node in inner:
        by_op[graph.ops[node]].append(node)
    for op, nodes in by_op.items():
        first, *others = {id(inner[node]): inner[node] for node in nodes}.values()
        lifted = {k for other in others for k, item in enumerate(other) if item.bits != first[k].bits}
        if lifted:
            wider = dataclasses.replace(op, lifted=tuple(sorted(lifted)))
            for node in nodes:
                values = [inner[node][k] for k in wider.lifted]
                graph.ops[node] = wider
                graph.args[node] += tuple(graph.constant(item.kind, item.array) for item in values)


def _drop_dead(graph: Graph) -> None:
    used, live = set(graph.outputs), []
    ops, args = graph.ops, graph.args
    for node in reversed(graph.nodes):
        if (
            node in used
            or ops[node].effectful
            or (len(ops[node].results) > 1 and not used.isdisjoint(graph.results(node)))
        ):
            used.update(args[node])
            live.append(node)
    graph.nodes = live[::-1]


def _read_unwritten_blocks_early(graph: Graph) -> None:
    """Where a loop fills a new array and reads each block only to overwrite it, read from the new array.

    The writes then no longer wait for each other. Padded writes are like this.
    """
    args, ops = graph.args, graph.ops
    chains: dict[int, list[int]] = {}  # the writes so far, by the last one
    for node in graph.nodes:
        if type(op := ops[node]) is Write and op.mode == "set":
            if (array := args[node][0]) in chains and ops[array] is op:
                chains[node] = chains.pop(array)
                chains[node].append(node)
            elif ops[array] and ops[array].primitive is P.broadcast_in_dim:
                chains[node] = [node]
    long = [chain for chain in chains.values() if len(chain) >= FEWEST_SIZES]
    readers: dict[int, list[int]] = {node: [] for chain in long for node in chain[:-1]}
    for node in graph.nodes if long else ():
        for arg in args[node]:
            if arg in readers and type(ops[node]) is not Write:
                readers[arg].append(node)
    for chain in long:
        op, starts = ops[chain[0]], graph.table(start for node in chain for start in args[node][2:])
        reads = [readers[node] for node in chain[:-1]]
        is_overwritten = (
            len(own) == 1
            and type(ops[own[0]]) is Read
            and ops[own[0]].sizes == op.sizes
            and args[own[0]][1:] == args[write][2:]
            for own, write in zip(reads, chain[1:])
        )
        if (
            starts is not None
            and op.axes
            and all(is_overwritten)
            and are_apart(starts.reshape(len(chain), -1), op)
        ):
            for (read,) in reads:
                args[read] = args[chain[0]][0], *args[read][1:]


def are_apart(starts: np.ndarray, op: Write) -> bool:
    """Whether the blocks at `starts` are different cells of one grid."""
    cells, offsets = np.divmod(starts - starts.min(axis=0), [op.sizes[axis] for axis in op.axes])
    return not offsets.any() and len(set(map(tuple, cells.tolist()))) == len(starts)


def _sink_rows(graph: Graph, unstacked: set[int]) -> None:
    """Move each row of an `unstack` into the iteration that first uses it."""
    if not unstacked:
        return
    waiting, order, statements = unstacked.intersection(graph.nodes), [], graph.statements
    home = {row: statements[row].site for row in waiting}
    for node in graph.nodes:
        if node in unstacked:
            continue
        if not waiting.isdisjoint(graph.args[node]):
            joins = len(graph.args[node]) > 4
            for position, arg in enumerate(graph.args[node]):
                if arg in waiting:
                    waiting.remove(arg)
                    statements[arg] = statements[node].relative(
                        (home[arg], graph.ops[arg], joins or position)
                    )
                    order.append(arg)
        order.append(node)
    graph.nodes = order + sorted(waiting)


def _equal_values(graph: Graph) -> dict[int, int]:
    """For each value that is known to equal an earlier one of its statement, the first of those."""
    args, ops, statements = graph.args, graph.ops, graph.statements
    same: dict[int, int] = {}
    first: dict[Any, int] = {}
    for node in graph.nodes:
        op, own = ops[node], args[node]
        if op.shareable:
            own = tuple(map(same.get, own, own)) if same else own
            leader = first.setdefault((statements[node], op, own), node)
            if leader != node:
                for offset in range(len(op.results)):
                    same[node + offset] = leader + offset
    return same


def _share_repeated_work(graph: Graph, same: dict[int, int]) -> None:
    """Compute once what a statement computes over and over, as XLA would in the unrolled program.

    A statement with only a few duplicates keeps them, since dropping those would make its loop irregular.
    """
    args, statements, producers = graph.args, graph.statements, graph.producers
    duplicates = list(filter(same.__contains__, graph.nodes))
    repeats = collections.Counter(map(statements.__getitem__, duplicates))
    sizes = collections.Counter(map(statements.__getitem__, graph.nodes)) if repeats else repeats
    shared = {statement for statement, count in repeats.items() if 3 * count > sizes[statement]}
    if not shared:
        return
    renamed = {value: first for value, first in same.items() if statements[producers[value]] in shared}
    stale = renamed.keys()
    graph.nodes = list(itertools.filterfalse(renamed.__contains__, graph.nodes))
    for node in graph.nodes:
        if not stale.isdisjoint(own := args[node]):
            args[node] = tuple(map(renamed.get, own, own))
    graph.outputs = [renamed.get(value, value) for value in graph.outputs]
    if len(shared) < len(repeats):
        _drop_dead(graph)


def _set_last_terms_apart(graph: Graph) -> None:
    """Give the last addition of a sum its own statement if its term is unlike the others, as in a gradient.

    That term comes after the loop. The whole sum would have to wait for it, and store all its other terms.
    """
    statements, producers = graph.statements, graph.producers
    own = list(map(statements.__getitem__, graph.nodes))
    sizes, lasts = collections.Counter(own), dict(zip(own, graph.nodes))
    odd = {}
    for statement, node in lasts.items():
        if graph.ops[node].primitive in SUMS:
            sources = {statements[producers[arg]] for arg in graph.args[node] if producers[arg] != NOBODY}
            if statement in sources and any(sizes[source] == 1 for source in sources):
                odd[node] = sizes[statement] * graph.types[node].nbytes
    # The sums of one loop run together, so a small one would hold up the others.
    if sum(odd.values()) > _MOST_STORED_TERMS:
        for node in odd:
            statements[node] = statements[node].relative("last")
