"""Adding nodes to a graph, each with a statement that follows from the call stack that traced it."""

import collections
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from reroll import _jax
from reroll.ir.source import position_at
from reroll.loops.graph import Graph, Op, Statement, TraceSite, ValueType
from reroll.loops.read.interning import InnerValue, Interner, as_constant
from reroll.loops.read.sharding import Shardings

# One call of a library function rarely applies an operation more often than this; a loop does.
_MOST_ROLES = 12


class Statements:
    """The statements of one jaxpr, at one place where it is called."""

    def __init__(self, caller: TraceSite | None = None) -> None:
        self._outer = caller.frames if caller else ()
        self._by_traceback: dict[Any, TraceSite] = {}
        self._by_positions: dict[Hashable, TraceSite] = {}
        self._positions: dict[tuple[int, int], Hashable] = {}
        self._by_origin: dict[Hashable, dict[Hashable, Statement]] = collections.defaultdict(dict)
        # Of the equation before:
        self._traceback: Any = self
        self._stack: Any = ()
        self._phase: tuple[str, ...] = ()
        self._site = TraceSite(())
        self._statements: dict[Hashable, Statement] = {}  # those of its site and phase
        self._roles: dict[Hashable, int] = {}

    def of(self, eqn: JaxprEqn, op: Hashable) -> Statement:
        """The statement of `eqn`. Equations must be asked about in order."""
        source = eqn.source_info
        traceback, stack = source.traceback, source.name_stack.stack
        is_visit, is_renamed = traceback is not self._traceback, stack != self._stack
        if is_renamed:
            self._stack, self._phase = stack, _phase(stack)
        # A derivative or an inlined call turns one operation into several that share a traceback.
        if is_visit or is_renamed:
            site = self._site = self._by_traceback.get(traceback) or self._find_site(traceback)
            site.visits[self._phase] = site.visits.get(self._phase, 0) + is_visit
            self._statements = self._by_origin[site, self._phase]
            self._traceback, self._roles, role = traceback, {op: 0}, 0
        else:
            role = self._roles[op] = min(self._roles.get(op, -1) + 1, _MOST_ROLES)
        key = (op, role) if role else op
        statement = self._statements.get(key)
        if statement is None:
            statement = self._statements[key] = Statement(self._site)
        statement.traced += 1
        return statement

    def _find_site(self, traceback: Any) -> TraceSite:
        codes, offsets = traceback.raw_frames() if traceback is not None else ([], [])
        depth = _jax.frames_inside_trace(codes)
        keys = list(zip(map(id, codes[:depth]), offsets))
        positions = self._positions
        if not all(map(positions.__contains__, keys)):
            for key, code in zip(keys, codes):
                if key not in positions:
                    # The offset of a call changes as Python specialises it; its place in the source does not.
                    dispatches = code.co_filename in _jax.DISPATCH_FILES
                    positions[key] = None if dispatches else (key[0], position_at(code, key[1]))
        # Without repeated frames, the levels of a recursion are one site.
        identity = tuple(dict.fromkeys(filter(None, map(positions.__getitem__, keys))))
        if identity not in self._by_positions:
            frames = itertools.chain(zip(codes[:depth], offsets), self._outer)
            self._by_positions[identity] = TraceSite(tuple(frames))
        site = self._by_traceback[traceback] = self._by_positions[identity]
        return site


@functools.lru_cache(maxsize=1024)
def _phase(name_stack: tuple[Any, ...]) -> tuple[str, ...]:
    """Which run of a derivative an equation is in. A checkpoint repeats the forward run under a name."""
    repeated = (entry.name for entry in name_stack if entry.name == "rematted_computation")
    return *_jax.transforms_in(name_stack), *repeated


Args = tuple[int, ...]


@dataclass(eq=False)
class ReadScope:
    """One jaxpr being read: the program, or a call that is inlined into it."""

    statements: Statements
    eqns: Sequence[JaxprEqn]
    callees: dict[Any, "ReadScope"] = field(default_factory=dict)


def _can_be_constant(kind: ValueType) -> bool:
    return kind.holds(np.number) and kind.aval.sharding.mesh.empty


class GraphBuilder:
    def __init__(self, interner: Interner, shardings: Shardings | None) -> None:
        self.interner = interner
        self.graph = Graph()
        self.inner: dict[int, tuple[InnerValue, ...]] = {}  # by node
        self.unstacked: set[int] = set()  # reads that are placed, and get a statement, by their first use
        self.made: dict[Any, Any] = {}  # operations that are not JAX's own, by what defines them
        self.scope = ReadScope(Statements(), ())
        self.opaque: list[Any] = []  # the constants that became inputs, since their contents are not read
        self._opaque_values: dict[int, int] = {}
        self._shardings = shardings if shardings and shardings.exist else None
        self._origins: dict[int, int] = {}  # for values that follow from constants: the first one made alike
        self._absorbed = 0

    def _literal(self, atom: Literal) -> int:
        kind = self.interner.type_of(atom.aval)
        if kind.shape or not kind.stackable:
            return self._constant(atom.aval, atom.val)
        return self.graph.constant(kind, np.asarray(atom.val, kind.aval.dtype))

    def _constant(self, aval: Any, value: Any) -> int:
        kind = self.interner.type_of(aval)
        if (array := as_constant(value, kind)) is not None:
            return self.graph.constant(kind, array)
        if id(value) not in self._opaque_values:
            self.opaque.append(value)
            self._opaque_values[id(value)] = self.graph.add_input(kind)
        return self._opaque_values[id(value)]

    def add_plain(self, eqn: JaxprEqn, args: Args, crosses_devices: bool = False) -> int:
        """Add `eqn` as it was traced."""
        types = self.graph.types
        op, inner = self.interner.describe(eqn, [types[arg] for arg in args])
        if op.pure and len(op.results) == 1 and not (kind := op.results[0]).nbytes and _can_be_constant(kind):
            # Whatever made it, as with `x[i, :0]` on each first iteration of an inner loop.
            return self.absorb(self.graph.constant(kind, np.zeros(kind.shape, kind.aval.dtype)))
        if crosses_devices:
            # A constant index into a sharded axis must stay constant, so each makes an op of its own.
            indices = [self._origin(arg) for arg in args if types[arg].holds(np.integer)]
            key = op, *indices, *[item.bits for item in inner if item.kind.holds(np.integer)]
            if key not in self.made:
                self.made[key] = replace(op, pure=False, crosses_devices=True)
            op = self.made[key]
        node = self.add(op, args, eqn)
        if inner:
            self.inner[node] = inner
        return node

    def _origin(self, value: int) -> int | None:
        return value if value in self.graph.constants else self._origins.get(value)

    def add(self, op: Op, args: tuple[int, ...], eqn: JaxprEqn) -> int:
        statement = self.scope.statements.of(eqn, op)
        if self._absorbed:
            statement.absorbed += self._absorbed
            self._absorbed = 0
        node = self.graph.add_node(op, args, eqn, statement)
        if self._shardings and None not in (origins := tuple(map(self._origin, args))):
            first = self.made.setdefault(("origin", op, origins), node)
            self._origins.update(zip(self.graph.results(node), itertools.count(first)))
        return node

    def absorb(self, value: int) -> int:
        """Count an equation that needs no node of its own."""
        self._absorbed += 1
        return value
