"""What the names of one file refer to."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Node = TypeVar("Node", bound=ast.AST)

_MAX_ALIASES = 20  # ends the walk through `a = b; b = a`, or through a name's many bindings
_STAR_EXPORTS = {
    "jax": ("jit", "pmap", "grad", "value_and_grad", "vmap", "lax", "device_get", "block_until_ready"),
    "jax.lax": ("cond", "switch", "scan", "while_loop", "fori_loop"),
    "time": ("time", "perf_counter", "monotonic"),
}


def spelling(node: ast.AST) -> str | None:
    """The variable that `node` is, as `x` or `self.x`."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


class Names:
    """The bindings and uses of each variable, by scope and without regard to order."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._imports: dict[ast.AST, str] = {}
        self._bindings: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        self._uses: dict[tuple[ast.AST, str], list[ast.expr]] = defaultdict(list)
        for node in self.parents:
            self._bind(node)
        for node in self.parents:
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and isinstance(node.ctx, ast.Load)
                and spelling(node)
            ):
                self._uses[self._variable(node)].append(node)

    def all(self, kind: type[Node]) -> list[Node]:
        return [node for node in self.parents if isinstance(node, kind)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> ast.AST:
        """The function in whose body `node` is, or the module."""
        for parent in self.ancestors(node):
            if isinstance(parent, Function) and node not in getattr(parent, "decorator_list", ()):
                return parent
            node = parent
        return self.tree

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(item for item in (node, *self.ancestors(node)) if isinstance(item, ast.stmt))

    def bindings(self, node: ast.AST) -> list[ast.AST]:
        """Every target, parameter, import and `def` that binds the variable `node`."""
        return self._bindings.get(self._variable(node), [])

    def uses(self, node: ast.AST) -> list[ast.expr]:
        """Every read of the variable that `node` is or defines."""
        return self._uses.get(self._variable(node), [])

    def assigned(self, target: ast.AST) -> ast.AST:
        """The expression that is assigned to `target`, or else `target` itself."""
        parent = self.parents.get(target)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) and parent.value:
            return parent.value
        if isinstance(parent, ast.Tuple):
            values = self.assigned(parent)
            if (
                values is not parent
                and isinstance(values, ast.Tuple)
                and len(values.elts) == len(parent.elts)
            ):
                return dict(zip(parent.elts, values.elts)).get(target, target)  # type: ignore[call-overload]
        return target

    def target(self, value: ast.AST) -> ast.expr | None:
        """What `value` is assigned to."""
        parent = self.parents.get(value)
        if isinstance(parent, ast.Assign):
            return parent.targets[0]
        return parent.target if isinstance(parent, ast.AnnAssign | ast.NamedExpr) else None

    def value(self, node: ast.AST) -> ast.AST:
        """The expression, import or `def` behind `node`, where only one can be."""
        for _ in range(_MAX_ALIASES):
            bindings = self.bindings(node) if spelling(node) else []
            if len(bindings) > _MAX_ALIASES:
                break
            values = [self.assigned(binding) for binding in bindings]
            if len(values) == 2 and isinstance(values[1], ast.Call) and isinstance(values[0], Function):
                return values[1]  # `f = jit(f)`
            if len({self._imports.get(value, value) for value in values}) != 1 or values[0] is node:
                break
            node = values[0]
        return node

    def qualified(self, node: ast.AST) -> str:
        """The dotted name of an imported or built-in object, such as `jax.numpy.sum`; else empty."""
        attributes: list[str] = []
        for _ in range(_MAX_ALIASES):
            node = self.value(node)
            if not isinstance(node, ast.Attribute):
                break
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and not self.bindings(node):
            return ".".join([node.id, *attributes])
        return ".".join([self._imports[node], *attributes]) if node in self._imports else ""

    def callee(self, node: ast.AST) -> str:
        return self.qualified(node.func) if isinstance(node, ast.Call) else ""

    def integer(self, node: ast.AST) -> int | None:
        """The value of an integer literal, a name for one, or simple arithmetic on them."""
        match self.value(node):
            case ast.Constant(value=int(number)):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return -number
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() as op, right=right):
                match self.value(left), self.value(right):
                    case ast.Constant(value=int(a)), ast.Constant(value=int(b)):
                        return (
                            a * b if isinstance(op, ast.Mult) else a + b if isinstance(op, ast.Add) else a - b
                        )
        return None

    def _owner(self, node: ast.AST) -> ast.AST:
        return next((item for item in self.ancestors(node) if isinstance(item, ast.ClassDef)), self.tree)

    def _variable(self, node: ast.AST) -> tuple[ast.AST, str]:
        name = spelling(node) or getattr(node, "name", "")
        if name.startswith("self."):
            return self._owner(node), name
        scope = self.scope(node)
        while scope is not self.tree and (scope, name) not in self._bindings:
            scope = self.scope(scope)
        return scope, name

    def _bind(self, node: ast.AST) -> None:
        parent = self.parents[node]
        if isinstance(node, ast.alias):
            self._bind_import(node, parent)
        elif isinstance(node, ast.arg):
            self._bindings[self.scope(node), node.arg].append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            in_class = isinstance(parent, ast.ClassDef)
            key = (parent, f"self.{node.name}") if in_class else (self.scope(node), node.name)
            self._bindings[key].append(node)
        elif (name := spelling(node)) and isinstance(getattr(node, "ctx", None), ast.Store):
            self._bindings[self._owner(node) if "." in name else self.scope(node), name].append(node)

    def _bind_import(self, alias: ast.alias, statement: ast.AST) -> None:
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            names = _STAR_EXPORTS.get(module, ()) if alias.name == "*" else (alias.name,)
            bound = {alias.asname or name: f"{module}.{name}" for name in names}
        else:
            package = alias.name.partition(".")[0]
            bound = {alias.asname: alias.name} if alias.asname else {package: package}
        for name, qualified in bound.items():
            binding = ast.alias(qualified)  # one node a name, since `*` binds several
            self._imports[binding] = qualified
            self._bindings[self.scope(alias), name].append(binding)
