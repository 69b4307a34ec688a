"""A function's code with a hook before each loop. The loop itself stays, and runs unless it is captured.

if SITE.enter(xs):                  # in place of `for x in xs: total += x`
    if SITE.has("total"):
        total = SITE.take("total")
else:
    for x in SITE.iterable():
        total += x
"""

import ast
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from reroll.capture.source import (
    COMPREHENSIONS,
    DEFINITIONS,
    Definition,
    FunctionSyntax,
    Unit,
    body_of,
    bound_names,
    declared_outside,
    definition_of,
    in_scope,
    repeated_part,
)
from reroll.ir.source import Place, nested_codes
from reroll.provenance import Copied

RESULT, EXHAUSTED = ".result", ".exhausted"  # what a hook gives besides variables
CHANGED = ".changed"  # with a number: the variable for what a loop writes to one container

_JOINS = frozenset("stack vstack hstack column_stack array asarray concatenate sum len".split())
ADAPTERS = frozenset({"zip", "enumerate", "reversed", "product", "combinations", "pairwise"})
_SEES_ALL = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint", "f_locals"})
_LOOPS = ast.For, ast.While, ast.AsyncFor, *COMPREHENSIONS
DEEPEST_TAIL = 8  # how far from its end a growing list can be read


@dataclass(eq=False)
class LoopSyntax:
    """A loop, a comprehension or a call that takes one, and what the rest of its function does with it."""

    node: Any
    function: FunctionSyntax
    file: str
    outermost: Any  # the outermost loop around it in its function, or else itself
    is_joined: bool = False  # a comprehension that goes straight to `jnp.stack` or the like

    @functools.cached_property
    def place(self) -> Place:
        return Place(self.file, self.node.lineno)

    @functools.cached_property
    def assigned(self) -> list[str]:
        return bound_names(repeated_part(self.node)) if isinstance(self.node, ast.For | ast.While) else []

    @functools.cached_property
    def is_nest(self) -> bool:
        nodes = list(ast.walk(self.node))
        return sum(isinstance(node, ast.For | ast.While | ast.comprehension) for node in nodes) > 1

    @functools.cached_property
    def sees_all(self) -> bool:
        names = (getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(self.function))
        return not _SEES_ALL.isdisjoint(names)

    @functools.cached_property
    def _inside(self) -> set[int]:
        parts = repeated_part(self.node) if isinstance(self.node, ast.For | ast.While) else [self.node]
        return {id(node) for part in parts for node in ast.walk(part)}

    def is_observed(self, name: str) -> bool:
        """Whether anything but this run of the loop may read the variable."""
        if self.sees_all or name.startswith((RESULT, CHANGED)):
            return True
        if not all(id(use) in self._inside for use, _ in self._uses(name)):
            return True
        if self.outermost is self.node:
            return False
        first = next(part for part in repeated_part(self.node) if name in mentions(part))
        is_set_first = isinstance(first, ast.FunctionDef) and first.name == name
        if isinstance(first, ast.Assign):
            is_set_first = name not in mentions(first.value) and name in bound_names(first.targets)
        return not is_set_first

    def _uses(self, name: str) -> list[tuple[ast.Name, list[Any]]]:
        return _uses_in(self.function).get(name, [])

    def tail_if_joined(self, name: str) -> int | None:
        """If the list `name` has no alias, and afterwards is only joined: how many last items are read."""
        function, depth = self.function, 0
        if self.sees_all or name in declared_outside(function) or name in _parameters(function):
            return None
        end = self.outermost.end_lineno, self.outermost.end_col_offset
        stores = [use for use, _ in self._uses(name) if not isinstance(use.ctx, ast.Load)]
        rebound = (node for node in ast.walk(function) if not isinstance(node, ast.Name))
        if len(stores) != 1 or any(name in (getattr(n, "name", 0), getattr(n, "asname", 0)) for n in rebound):
            return None
        for use, around in self._uses(name):
            is_alone = self.outermost is self.node and id(use) in self._inside
            if any(isinstance(node, (*DEFINITIONS, ast.GeneratorExp)) for node in around):
                return None
            if any(isinstance(node, ast.Call) and comprehension_of(node) for node in around):
                return None  # the interpreter may read it as the start of a sum
            if use in stores:
                if not isinstance(_assigned_value(use, around), ast.List | ast.ListComp):
                    return None
            elif not _is_appended_to(around) and not (is_alone and _is_looked_at(use, around[-1])):
                is_later = (use.lineno, use.col_offset) >= end
                back = _distance_from_end(around[-1])
                is_known = back or _joined_argument(around[-1]) is use
                if not is_later or not is_known or any(isinstance(node, _LOOPS) for node in around):
                    return None
                depth = max(depth, back)
        return depth

    @functools.cached_property
    def target(self) -> str | None:
        """The variable that a comprehension is assigned to."""
        for node in in_scope(body_of(self.function)):
            if isinstance(node, ast.Assign) and node.value is self.node and len(node.targets) == 1:
                return getattr(node.targets[0], "id", None)
        return None


def mentions(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} | set(bound_names([node]))


def _parameters(function: FunctionSyntax) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


@functools.lru_cache(maxsize=64)
def _uses_in(function: FunctionSyntax) -> dict[str, list[tuple[ast.Name, list[Any]]]]:
    """Each mention of each name, with the nodes around it, outermost first."""
    uses: dict[str, list[tuple[ast.Name, list[Any]]]] = {}
    pending: list[tuple[Any, list[Any]]] = [(node, []) for node in body_of(function)]
    while pending:
        node, around = pending.pop()
        if isinstance(node, ast.Name):
            uses.setdefault(node.id, []).append((node, around))
        else:
            inner = [*around, node]
            pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    return uses


def _assigned_value(target: ast.expr, around: list[Any]) -> Any:
    match around[-2:]:
        case [*_, ast.Assign([only], value) | ast.AnnAssign(only, _, value)] if only is target:
            return value
        case [ast.Assign([ast.Tuple(names) as only], ast.Tuple(values)), parent] if parent is only:
            if not any(isinstance(each, ast.Starred) for each in (*names, *values)):
                return dict(zip(names, values)).get(target)
    return None


def _is_appended_to(around: list[Any]) -> bool:
    match around[-2:]:
        case [ast.Call(called, arguments), ast.Attribute(_, method) as parent] if called is parent:
            return method == "append" or (
                method == "insert" and list(map(ast.unparse, arguments[:1])) == ["0"]
            )
    return False


def _is_looked_at(use: ast.Name, parent: Any) -> bool:
    """Whether the interpreter, which knows what `len` is, can see all that becomes of the list."""
    is_length = isinstance(parent, ast.Call) and ast.unparse(parent) == f"len({use.id})"
    return is_length or (isinstance(parent, ast.Subscript) and parent.value is use)


def _distance_from_end(node: Any) -> int:
    match node:
        case ast.Subscript(ast.Name(), ast.UnaryOp(ast.USub(), ast.Constant(int(back))), ast.Load()):
            return back if back <= DEEPEST_TAIL else 0
    return 0


def _last_name(node: Any) -> str | None:
    """That of `a.b.c`."""
    if isinstance(node, ast.Attribute):
        return node.attr if _last_name(node.value) else None
    return node.id if isinstance(node, ast.Name) else None


def _joined_argument(node: Any) -> Any:
    return (
        node.args[0] if isinstance(node, ast.Call) and node.args and _last_name(node.func) in _JOINS else None
    )


def comprehension_of(node: Any) -> Any:
    """The one that `node` is, sums or lists."""
    match node:
        case ast.Call(ast.Name("list" | "tuple"), [ast.GeneratorExp() as listed], []):
            return listed
        case ast.Call(ast.Name("sum"), [ast.GeneratorExp() as summed, _], []):
            return summed
        case ast.Call(ast.Name("sum"), [ast.GeneratorExp() as summed], [ast.keyword("start")]):
            return summed
        case ast.Call(ast.Name("sum"), [ast.GeneratorExp() | ast.ListComp() as summed, *start], []):
            return (
                summed if len(start) < 2 and all(isinstance(each, ast.Constant) for each in start) else None
            )
    return node if isinstance(node, ast.ListComp) else None


# --- Rewriting ---


class _Rewriter:
    """Copies a tree, since the interpreter needs the original."""

    def __init__(self, file: str, site_for: Callable[[LoopSyntax], object]) -> None:
        self._file, self._site_for = file, site_for
        self.sites: dict[str, object] = {}
        self._function: FunctionSyntax | None = None
        self._outermost: Any = None
        self._lists: dict[str, ast.expr] = {}  # those that may stay a stacked array, each with a site

    def visit(self, node: Any) -> Any:
        if not isinstance(node, ast.AST):
            return list(map(self.visit, node)) if isinstance(node, list) else node
        before = self._function, self._outermost, self._lists
        try:
            if isinstance(node, DEFINITIONS):
                return self._definition(node)
            if self._function is None:
                return self._copy(node)
            if isinstance(node, _LOOPS) or comprehension_of(node):
                self._outermost = self._outermost or node
            return self._in_function(node)
        finally:
            self._function, self._outermost, self._lists = before

    def _copy(self, node: Any, **given: Any) -> Any:
        new = copy.copy(node)
        for name, value in ast.iter_fields(node):
            setattr(new, name, given[name] if name in given else self.visit(value))
        return new

    def _definition(self, node: Any) -> Any:
        self._function = node if isinstance(node, FunctionSyntax) else None
        self._outermost, self._lists = None, {}
        new = copy.copy(node)
        new.body = self.visit(node.body)
        if isinstance(node, ast.FunctionDef):  # a hook may assign a variable that its loop declares
            start = int(ast.get_docstring(node) is not None)
            new.body[start:start] = (
                n for n in in_scope(node.body) if isinstance(n, ast.Global | ast.Nonlocal)
            )
        return new

    def _in_function(self, node: Any) -> Any:
        if isinstance(node, ast.For | ast.While):
            return self._loop(node)
        if isinstance(node, ast.Global | ast.Nonlocal):
            return _at(ast.Pass(), node)
        if comprehension_of(node):
            return self._expression(node)
        argument = _joined_argument(node)
        if isinstance(argument, ast.ListComp):
            return self._expression(argument, node)
        if isinstance(argument, ast.Name) and argument.id in self._lists:
            return self._joining(self._lists[argument.id], node, self.visit(node.args))
        if _distance_from_end(node) and node.value.id in self._lists:
            return self._copy(node, value=_call(self._lists[node.value.id], "tail", node, node.value))
        return self._copy(node)

    def _site(self, node: Any, is_joined: bool = False) -> tuple[LoopSyntax, ast.expr]:
        assert self._function is not None
        region = LoopSyntax(node, self._function, self._file, self._outermost or node, is_joined)
        self.sites[name := f"<reroll site {len(self.sites)}>"] = self._site_for(region)
        site = ast.Constant(name)
        names = [region.target] if isinstance(node, ast.ListComp) and region.target else []
        names += filter(None, map(_list_that_grows, ast.walk(node)))
        self._lists.update((name, site) for name in names if region.tail_if_joined(name) is not None)
        return region, site

    def _lazily(self, site: ast.expr, iterable: Any) -> Any:
        """`zip(a, b)` would cut an array into its rows at once."""
        if isinstance(iterable, ast.Call) and _last_name(iterable.func) in ADAPTERS:
            arguments = [self._lazily(site, argument) for argument in iterable.args]
            return self._copy(iterable, func=_call(site, "lazy", iterable, iterable.func), args=arguments)
        return self.visit(iterable)

    def _loop(self, node: ast.For | ast.While) -> Any:
        region, site = self._site(node)
        header = node.iter if isinstance(node, ast.For) else node.test

        def when(question: str, name: str, *body: Any) -> ast.stmt:
            test = _call(site, question, header, ast.Constant(name))
            return _at(ast.If(test, [_at(each, header) for each in body], []), header)

        def taken(name: str) -> ast.expr:
            return _call(site, "take", header, ast.Constant(name))

        after = [
            when("has", name, ast.Assign([ast.Name(name, ast.Store())], taken(name)))
            for name in region.assigned
        ]
        inside = list(in_scope(node.body))
        deleted = {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Del)}
        after += [when("drops", name, ast.Delete([ast.Name(name, ast.Del())])) for name in sorted(deleted)]
        if any(isinstance(each, ast.Return) for each in inside):
            after.append(when("has", RESULT, ast.Return(taken(RESULT))))
        orelse = self.visit(node.orelse)
        after.append(when("take", EXHAUSTED, *orelse or [ast.Pass()]))
        if isinstance(node, ast.While):
            return _at(ast.If(_call(site, "enter", header), after, [self._copy(node, orelse=orelse)]), node)
        entered = _call(site, "enter", header, self._lazily(site, header))
        loop = self._copy(node, iter=_call(site, "iterable", header), orelse=orelse)
        return _at(ast.If(entered, after, [loop]), node)

    def _expression(self, node: Any, join: ast.Call | None = None) -> Any:
        comprehension = comprehension_of(node)
        first, *others = comprehension.generators
        if any(
            isinstance(each, ast.NamedExpr | ast.Await) or getattr(each, "is_async", 0)
            for each in ast.walk(node)
        ):
            return self._copy(join or node)
        _, site = self._site(node, is_joined=join is not None)
        entered = _call(site, "enter", node, self._lazily(site, first.iter))
        self._outermost = self._outermost or node
        generators = [self._copy(first, iter=_call(site, "iterable", first.iter)), *self.visit(others)]
        plain, taken = (
            self._copy(comprehension, generators=generators),
            _call(site, "take", node, ast.Constant(RESULT)),
        )
        if node is not comprehension:
            plain = self._copy(node, args=[plain, *node.args[1:]])
        if join:
            plain = self._copy(join, args=[plain, *self.visit(join.args[1:])])
            taken = self._joining(site, join, [taken, *plain.args[1:]])
        return _at(ast.IfExp(entered, taken, plain), join or node)

    def _joining(self, site: ast.expr, join: ast.Call, args: list[ast.expr]) -> ast.expr:
        """`SITE.joining(function)(*args)()`."""
        prepared = self._copy(join, func=_call(site, "joining", join, join.func), args=args)
        return _at(ast.Call(prepared, [], []), join)


def _list_that_grows(node: Any) -> str | None:
    match node:
        case ast.Attribute(ast.Name(name), "append" | "insert"):
            return name
    return None


def _at(new: Any, old: Any) -> Any:
    """`new`, in the place of `old` unless it has one."""
    return new if hasattr(new, "lineno") else ast.copy_location(new, old)


def _call(site: ast.expr, method: str, at: Any, *arguments: ast.expr) -> ast.expr:
    return _at(ast.Call(ast.Attribute(copy.copy(site), method, ast.Load()), list(arguments), []), at)


def _with_sites(code: CodeType, sites: dict[str, object]) -> CodeType:
    def swap(constant: Any) -> Any:
        if type(constant) is CodeType:
            return _with_sites(constant, sites)
        return sites.get(constant, constant) if type(constant) is str else constant

    return code.replace(co_consts=tuple(map(swap, code.co_consts)))


class Hooked(Copied):
    """What each code object with hooks holds as its last constant."""

    def __init__(self, original: CodeType, definition: Definition | None) -> None:
        super().__init__(original)
        self.definition = definition

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


def _tagged(code: CodeType, unit: Unit) -> CodeType:
    node = unit.node_of(code)
    constants = [_tagged(each, unit) if type(each) is CodeType else each for each in code.co_consts]
    namesakes = (each for each in unit.codes if each.co_name == code.co_name and unit.node_of(each) is node)
    tag = Hooked(next(namesakes, code), Definition(unit, node) if node else None)
    return code.replace(co_consts=(*(constants or [None]), tag))


def has_hooks(code: CodeType) -> bool:
    return bool(code.co_consts) and type(code.co_consts[-1]) is Hooked


def definition_behind(code: CodeType) -> Definition | None:
    """As `definition_of`, for code with hooks too."""
    return code.co_consts[-1].definition if has_hooks(code) else definition_of(code)


def _uses_numba(unit: Unit) -> bool:
    """It compiles a function's bytecode, and fails on a hook."""
    imports = [each for each in unit.imports if "numba" in ast.unparse(each)]
    return not mentions(unit.statement).isdisjoint(["numba", "njit", *bound_names(imports)])


@functools.lru_cache(maxsize=256)
def _hooked_unit(unit: Unit, site_for: Callable[[LoopSyntax], object]) -> dict[FunctionSyntax, CodeType]:
    if _uses_numba(unit):
        return {}
    rewriter = _Rewriter(unit.file, site_for)
    try:
        module = unit.compile(ast.fix_missing_locations(rewriter.visit(unit.statement)))
    except RecursionError:  # as for a generated sum of hundreds of terms
        return {}
    codes = nested_codes(_tagged(_with_sites(module, rewriter.sites), unit))
    return {found.node: code for code in codes if (found := definition_behind(code))}


def with_hooks(code: CodeType, site_for: Callable[[LoopSyntax], object]) -> CodeType | None:
    """None if the source of `code` is not to be had, or takes no hooks."""
    definition = definition_of(code)
    hooked = definition and _hooked_unit(definition.unit, site_for).get(definition.node)
    return hooked if hooked and hooked.co_freevars == code.co_freevars else None
