"""The interpreter's frames, and the parts of a call that Python itself does best."""

import __future__

import ast
import copy
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

from reroll.capture.hooks import RESULT
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.session import UNBOUND
from reroll.capture.source import FunctionSyntax, body_of, bound_names, declared_outside, in_scope


@dataclass(eq=False)
class Scope:
    file: str
    name: str
    globals: dict[str, Any]
    builtins: dict[str, Any]
    cells: dict[str, CellType]  # of the real function that it is, or is inside
    names: frozenset[str] = frozenset()  # its own variables
    variables: dict[str, Any] = field(default_factory=dict)
    parent: "Scope | None" = None
    path: Any = None  # the one that made it
    key: Hashable = None  # that of its first loop

    def inner(self, name: str, names: frozenset[str], variables: dict[str, Any], path: Any) -> "Scope":
        return Scope(self.file, name, self.globals, self.builtins, self.cells, names, variables, self, path)

    def home_of(self, name: str) -> "Scope | None":
        return self if name in self.names else self.parent and self.parent.home_of(name)

    def outside(self, name: str, contents: Callable[[CellType], Any]) -> Any:
        if name in self.cells:
            return contents(self.cells[name])
        if type(self.globals) is not dict:
            raise Refusal(Obstacle.OBJECT)
        return self.globals[name] if name in self.globals else self.builtins.get(name, UNBOUND)


@functools.lru_cache(maxsize=1024)
def locals_of(function: FunctionSyntax) -> frozenset[str]:
    body = body_of(function)
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Global) for node in in_scope(body)):
        raise Refusal(Obstacle.SYNTAX)
    parameters = (node.arg for node in _bare(function.args) if node)
    return frozenset({RESULT, *parameters, *bound_names(body)} - declared_outside(function))


def annotation_names(function: ast.FunctionDef, scope: Scope) -> list[ast.expr]:
    """The names that a `def` looks up for its annotations. The rest is skipped, so it must do nothing."""
    if scope.globals.get("annotations") is __future__.annotations:
        return []
    annotations = [*(each.annotation for each in _bare(function.args) if each), function.returns]
    nodes = [node for annotation in annotations if annotation for node in ast.walk(annotation)]
    if any(isinstance(node, ast.Call | ast.NamedExpr) for node in nodes):
        raise Refusal(Obstacle.SYNTAX)
    return [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]


def _bare(arguments: ast.arguments) -> list[ast.arg | None]:
    return [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]


@functools.lru_cache(maxsize=1024)
def _binder(function: FunctionSyntax) -> Any:
    arguments = copy.copy(function.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    names = [each.arg for each in _bare(arguments) if each]
    body = ast.Dict(list(map(ast.Constant, names)), [ast.Name(name, ast.Load()) for name in names])
    tree = ast.fix_missing_locations(ast.Expression(ast.Lambda(arguments, body)))
    return eval(compile(tree, "<binder>", "eval"), {}).__code__


def bind_arguments(function: FunctionSyntax, defaults: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    binder = FunctionType(_binder(function), {}, None, defaults[0])
    binder.__kwdefaults__ = defaults[1]
    return binder(*args, **kwargs)


def called_at(node: Any, scope: Scope) -> Callable[..., Any]:
    """`lambda f, args, kwargs: f(*args, **kwargs)`, as if it stood at `node`."""
    return _trampoline(node, scope.file, scope.name)


@functools.lru_cache(maxsize=4096)
def _trampoline(node: Any, file: str, name: str) -> Callable[..., Any]:
    tree = ast.parse("lambda f, args, kwargs: f(*args, **kwargs)", mode="eval")
    for each in ast.walk(tree):
        ast.copy_location(each, node)
    code = eval(compile(tree, file, "eval"), {}).__code__
    return FunctionType(
        code.replace(co_name=name.rpartition(".")[2], co_qualname=name), {"__name__": __name__}
    )


@functools.lru_cache(maxsize=256)
def desugared(node: Any, sums: bool) -> tuple[ast.For, frozenset[str]]:
    """A comprehension as a loop over ".0" that builds ".made", and the loop's variables."""
    made = ast.Name(".made", ast.Load())
    body: Any
    if sums:
        added = ast.Call(ast.Name(".add", ast.Load()), [made, node.elt], [])
        body = ast.Assign([ast.Name(".made", ast.Store())], added)
    elif isinstance(node, ast.DictComp):
        body = ast.Assign([ast.Subscript(made, node.key, ast.Store())], node.value)
    else:
        body = ast.Expr(ast.Call(ast.Attribute(made, "append", ast.Load()), [node.elt], []))
    for clause in reversed(node.generators):
        if clause.is_async:
            raise Refusal(Obstacle.SYNTAX)
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        body = ast.For(
            clause.target,
            ast.Name(".0", ast.Load()) if clause is node.generators[0] else clause.iter,
            [body],
            [],
        )
    loop = ast.fix_missing_locations(ast.copy_location(body, node))
    return loop, frozenset({".0", ".made", ".add", RESULT, *bound_names([loop])})
