"""Which code of one file is traced by JAX, and which runs again and again."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from reroll.doctor.finding import Kind
from reroll.doctor.lint.names import Function, Names, spelling
from reroll.doctor.lint.source import Source

JAX_JITS = {"jax.jit", "jax.pmap", "jax.experimental.pjit.pjit", "equinox.filter_jit", "flax.nnx.jit"}
CONTROL_FLOW = {f"jax.lax.{name}" for name in ("cond", "switch", "scan", "while_loop", "fori_loop", "map")}
_TRANSFORMS = {"grad", "value_and_grad", "vmap", "jacfwd", "jacrev", "jacobian", "hessian", "checkpoint"}
_TRANSFORMS |= {"remat", "partial", "Partial", "filter_grad", "filter_value_and_grad", "filter_vmap"}
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_PASSING_ON = ("enumerate", "reversed", "tqdm.tqdm")
_FEW_TRIPS = 5

Loop = ast.For | ast.While | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True)
class Problem:
    kind: Kind
    node: ast.stmt | ast.expr
    cause: str


@dataclass(frozen=True)
class Jit:
    """One application of `jit`, as a call or as a decorator."""

    node: ast.expr
    name: str
    function: ast.AST
    keywords: tuple[ast.keyword, ...]


class Flow(Names):
    def __init__(self, source: Source) -> None:
        super().__init__(source.tree)
        self.source = source
        self.calls = self.all(ast.Call)
        self.jits = {node: jit for node in self.parents if (jit := self._jit_made_by(node))}

        self._callees: dict[ast.AST, set[ast.AST]] = defaultdict(set)
        for call in self.calls:
            self._callees[self.scope(call)].update(self.functions([call.func]))
        bodies = [jit.function for jit in self.jits.values()]
        for call in self.calls:
            if self.callee(call) in CONTROL_FLOW:
                bodies += self.arguments(call)
        self._traced = self._reachable(self.functions(bodies))
        rolled = (jit.function for jit in self.jits.values() if jit.name not in JAX_JITS)
        self._rolled = self._reachable(self.functions(rolled))
        looped = (call.func for call in self.calls if self.long_loop(call) and not self.is_traced(call))
        self._repeated = self._reachable(self.functions(looped))

    def arguments(self, call: ast.Call) -> list[ast.AST]:
        """The arguments of `call`, with the items of a list in its place."""
        found: list[ast.AST] = []
        for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
            found += argument.elts if isinstance(argument, ast.List | ast.Tuple) else [argument]
        return found

    def functions(self, nodes: Iterable[ast.AST]) -> list[Function]:
        """The `def` or lambda behind each of `nodes` that has one, seen through `grad` and the like."""
        found, pending, seen = [], list(nodes), set()
        while pending:
            node = pending.pop()
            value = self.value(node)
            if value in seen:  # `f = grad(f)`
                found += [binding for binding in self.bindings(node) if isinstance(binding, Function)]
            elif isinstance(value, Function):
                found.append(value)
            elif isinstance(value, ast.Call) and (value in self.jits or self.is_transform(value)):
                seen.add(value)
                pending += value.args[:1]
        return found

    def is_transform(self, node: ast.AST) -> bool:
        return self.callee(node).rpartition(".")[2] in _TRANSFORMS

    def jit_called_by(self, node: ast.AST) -> Jit | None:
        return self.jits.get(self.value(node.func)) if isinstance(node, ast.Call) else None

    def is_traced(self, node: ast.AST) -> bool:
        return not self._traced.isdisjoint(self.ancestors(node))

    def is_rolled(self, node: ast.AST) -> bool:
        return not self._rolled.isdisjoint(self.ancestors(node))

    def is_repeated(self, node: ast.AST) -> bool:
        """Whether `node` runs eagerly in a loop, be it one of its callers'."""
        in_loop = self.long_loop(node) is not None or self.scope(node) in self._repeated
        return in_loop and not self.is_traced(node)

    def loops(self, node: ast.AST) -> list[Loop]:
        """The loops of its own function that repeat `node`, innermost first."""
        found, scope, path = [], self.scope(node), {node}
        for parent in self.ancestors(node):
            if parent is scope:
                break
            if isinstance(parent, Loop) and path.isdisjoint(
                [_iterable(parent), *getattr(parent, "orelse", ())]
            ):
                found.append(parent)
            path.add(parent)
        return found

    def long_loop(self, node: ast.AST) -> Loop | None:
        """The innermost loop around `node` that is not known to be short."""
        return next((loop for loop in self.loops(node) if not self.is_shorter(loop, _FEW_TRIPS)), None)

    def is_shorter(self, loop: Loop, limit: int) -> bool:
        return (trips := self.trips(loop)) is not None and trips < limit

    def trips(self, loop: Loop) -> int | None:
        iterable = self.value(_iterable(loop) or loop)
        if isinstance(iterable, ast.Call) and iterable.args and self.callee(iterable) in _PASSING_ON:
            iterable = self.value(iterable.args[0])
        if isinstance(iterable, ast.List | ast.Tuple):
            return len(iterable.elts) or None  # an empty list is filled later
        if not isinstance(iterable, ast.Call) or self.callee(iterable) not in ("range", "tqdm.trange"):
            return None
        match [self.integer(bound) for bound in iterable.args]:
            case [int(stop)]:
                return max(stop, 0)
            case [int(start), int(stop)]:
                return max(stop - start, 0)
            case [int(start), int(stop), int(step)] if step:
                return max(-((start - stop) // step), 0)
        return None

    def is_conditional(self, node: ast.AST, within: ast.AST) -> bool:
        """Whether an `if` or an `except` between `within` and `node` may skip it."""
        for parent in self.ancestors(node):
            if parent is within:
                break
            if isinstance(parent, ast.If | ast.IfExp | ast.ExceptHandler) and node is not getattr(
                parent, "test", 0
            ):
                return True
            if isinstance(parent, ast.BoolOp) and node is not parent.values[0]:
                return True
            node = parent
        return False

    def _jit_made_by(self, node: ast.AST) -> Jit | None:
        if isinstance(node, ast.FunctionDef):
            jits = (self._jit(decorator, decorator, node) for decorator in node.decorator_list)
            return next(filter(None, jits), None)
        if isinstance(node, ast.Call) and node.args:
            return self._jit(node, node.func, node.args[0], node.keywords)
        return None

    def _jit(
        self, node: ast.expr, maker: ast.AST, function: ast.AST, more: Iterable[ast.keyword] = ()
    ) -> Jit | None:
        keywords, maker = tuple(more), self.value(maker)
        if isinstance(maker, ast.Call):  # `jit(static_argnums=0)` or `partial(jit, ...)`
            keywords += tuple(maker.keywords)
            if maker.args and self.callee(maker) != "functools.partial":
                return None
            maker = maker.args[0] if maker.args else maker.func
        name = self.qualified(maker)
        return Jit(node, name, function, keywords) if name in JAX_JITS or name == "reroll.jit" else None

    def _reachable(self, roots: Iterable[ast.AST]) -> set[ast.AST]:
        found, pending = set(), list(roots)
        while pending:
            if (function := pending.pop()) not in found:
                found.add(function)
                pending += self._callees[function]
        return found


def title(node: ast.AST) -> str:
    """A short name for a function in a message."""
    name = spelling(node) or getattr(node, "attr", None) or getattr(node, "name", None)
    return f"`{name}`" if name else "this function"


def _iterable(loop: Loop) -> ast.expr | None:
    if isinstance(loop, _COMPREHENSIONS):
        return loop.generators[0].iter
    return loop.iter if isinstance(loop, ast.For) else None
