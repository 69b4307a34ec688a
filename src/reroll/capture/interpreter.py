"""Python's statements and expressions, run with no effect on the program. Unlisted syntax is refused."""

import ast
import functools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import jax

from reroll.capture.calls import Caller
from reroll.capture.carrier import Carrier
from reroll.capture.changes import Changes, Writes
from reroll.capture.hooks import RESULT, comprehension_of, definition_behind
from reroll.capture.loops import ENDLESS, Flow, LoopRunner, Unread
from reroll.capture.native import Native
from reroll.capture.operators import Operators
from reroll.capture.recorder import PathRecorder
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.scopes import Scope, annotation_names, bind_arguments, called_at, desugared, locals_of
from reroll.capture.session import UNBOUND, active
from reroll.capture.source import FunctionSyntax, bound_names, repeated_part
from reroll.capture.values import NUMBERS, Host, Items, Method, Routine, is_array, is_immutable, is_numpy, now
from reroll.ir.source import Place, nested_codes
from reroll.provenance import is_library_file

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt",
    ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
}  # fmt: skip
_CONSUMERS = sum, list, tuple, dict, set, min, max, sorted  # they use a generator up at once
_FEWEST_TRIPS = 16  # of an inner loop that is not written out
_MOST_UNROLLED = 1024


class Interpreter:
    def __init__(
        self, unrolled: set[Any], writes: Writes, check_function: Callable[..., None], trap: Any
    ) -> None:
        self.rec = rec = PathRecorder()
        self.state, self.changes = Carrier(rec), Changes(rec, writes)
        self.ops = Operators(rec, self.state, self.changes)
        native = Native(self.ops, functools.partial(check_function, deeply=True), trap)
        self.calls = Caller(self.ops, native, self._call_function)
        rec.call, rec.run = self.calls.call, self._run
        self._unrolled, self._check_function = unrolled, check_function
        self.inner_sites: list[Any] = []  # the inner loops under way
        self.inner_places: set[Place] = set()  # of all inner loops

    def _run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call it from a frame at the present line, which its equations then name."""
        result = called_at(self.rec.site, self.rec.scope)(function, args, kwargs)
        if not self.rec.sandbox.stayed_pure():
            raise Refusal(Obstacle.EFFECT)
        return result

    def begin(self, node: Any, scope: Scope) -> None:
        self._at(node, scope)

    def place(self) -> tuple[Place | None, str]:
        """The syntax that is being interpreted."""
        node = self.rec.site
        return (
            (Place(self.rec.scope.file, node.lineno), ast.unparse(node).partition("\n")[0])
            if node
            else (None, "")
        )

    def _at(self, node: Any, scope: Scope) -> None:
        self.rec.site, self.rec.scope = node, scope

    # --- Functions ---

    def _call_function(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        code = function.__code__
        self._check_function(function)
        if active.on_interpreted:
            for each in nested_codes(code):  # its lambdas and comprehensions are interpreted too
                active.on_interpreted(each, function.__globals__)
        if (definition := definition_behind(code)) is None:
            raise Refusal(Obstacle.NO_SOURCE)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        outer = Scope(code.co_filename, code.co_qualname, function.__globals__, function.__builtins__, cells)  # type: ignore[attr-defined]
        defaults = function.__defaults__, function.__kwdefaults__
        return self._invoke(definition.node, outer, code.co_qualname, defaults, *args, **kwargs)

    def _invoke(
        self, node: FunctionSyntax, outer: Scope, name: str, defaults: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        variables = bind_arguments(node, defaults, args, kwargs)
        if node.args.kwarg:
            self.rec.made(variables[node.args.kwarg.arg])
        scope, before = (
            outer.inner(name, locals_of(node), variables, self.rec.path),
            (self.rec.site, self.rec.scope),
        )
        if isinstance(node, ast.Lambda):
            result = self._run(self.value, node.body, scope)
        else:
            returns = self._run(self.block, node.body, scope) is Flow.RETURN
            result = self._load(RESULT, scope) if returns else None
        self._at(*before)
        return result

    def _closure(self, node: FunctionSyntax, scope: Scope) -> Routine:
        named = zip(node.args.kwonlyargs, node.args.kw_defaults)
        defaults = tuple(self.value(each, scope) for each in node.args.defaults)
        keywords = {name.arg: self.value(each, scope) for name, each in named if each}
        name = getattr(node, "name", "<lambda>")
        return self.rec.made(
            Routine(functools.partial(self._invoke, node, scope, name, (defaults, keywords)))
        )

    # --- Variables ---

    def _load(self, name: str, scope: Scope) -> Any:
        home = scope.home_of(name)
        value = home.variables.get(name, UNBOUND) if home else scope.outside(name, self.rec.contents)
        if home and type(value) is Unread:
            value = home.variables[name] = value.load()
        if value is UNBOUND:
            raise Refusal(Obstacle.RAISES)
        return value

    def _store(self, name: str, value: Any, scope: Scope) -> None:
        home, path = scope.home_of(name), self.rec.path
        if home and (home.path is path or (home is scope and home.variables is path.variables)):
            home.variables[name] = value
        elif not home and name in scope.cells and is_library_file(scope.file):  # so not the loop's frame's
            self.rec.settle(scope.cells[name], value)
        else:
            raise Refusal(Obstacle.WRITE)

    def assign(self, target: Any, value: Any, scope: Scope) -> None:
        self._at(target, scope)
        match target:
            case ast.Name(name):
                self._store(name, value, scope)
            case ast.Tuple(targets) | ast.List(targets):
                items = self.ops.listed(value)
                star = next((at for at, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
                if star is not None and (end := len(items) - len(targets) + star + 1) >= star:
                    items[star:end] = [self.rec.made(items[star:end])]
                for each, item in zip(targets, items, strict=True):
                    self.assign(each.value if isinstance(each, ast.Starred) else each, item, scope)
            case ast.Attribute(owner, name) if not _is_mangled(name):
                self._apply(target, scope, self.calls.attributes.set, self.value(owner, scope), name, value)
            case ast.Subscript(owner, index):
                self._apply(target, scope, self.ops.set_item, *self._values([owner, index], scope), value)
            case _:
                raise Refusal(Obstacle.SYNTAX)

    def _apply(
        self, node: Any, scope: Scope, operation: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._at(node, scope)
        return operation(*args, **kwargs)

    # --- Statements ---

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> Flow:
        for statement in statements:
            self.rec.spend()
            self._at(statement, scope)
            if (flow := self._statement(statement, scope) or Flow.NEXT) is not Flow.NEXT:
                return flow
        return Flow.NEXT

    def _statement(self, node: ast.stmt, scope: Scope) -> Flow | None:
        match node:
            case ast.Assign(targets, value):
                is_unpacked = len(targets) == 1 and isinstance(targets[0], ast.Tuple)
                result = self._consumed(value, scope) if is_unpacked else self.value(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.AnnAssign(ast.Name() as target, _, value):
                if value:
                    self.assign(target, self.value(value, scope), scope)
            case ast.AugAssign(target, op, value):
                self._augment(node, target, _OPERATORS[type(op)], value, scope)
            case ast.Expr(value):
                self.value(value, scope)
            case ast.If(test, body, orelse):
                return self.block(body if self._test(test, scope) else orelse, scope)
            case ast.For() | ast.While():
                flow = self._inner_loop(node, scope)
                return (
                    self.block(node.orelse, scope)
                    if flow in (Flow.NEXT, Flow.DONE)
                    else flow
                    if flow is Flow.RETURN
                    else None
                )
            case ast.Return(value):
                scope.variables[RESULT] = value and self.value(value, scope)
                return Flow.RETURN
            case ast.Break():
                return Flow.BREAK
            case ast.Continue():
                return Flow.CONTINUE
            case ast.Assert(test):
                if __debug__ and not self._test(test, scope):
                    raise Refusal(Obstacle.RAISES)
            case ast.Delete(targets) if all(isinstance(each, ast.Name) for each in targets):
                for target in targets:
                    self._load(target.id, scope)  # type: ignore[attr-defined]
                    self.assign(target, UNBOUND, scope)
            case ast.FunctionDef(name, decorator_list=decorators):
                self._values(annotation_names(node, scope), scope)  # one may be missing
                wrappers, function = self._values(decorators, scope), self._closure(node, scope)
                for wrapper in reversed(wrappers):
                    function = self._apply(node, scope, self.calls.call, wrapper, function)
                self._store(name, function, scope)
            case ast.Try(body, _, orelse, []):  # any exception ends the attempt, so no handler ever runs
                return (
                    flow if (flow := self.block(body, scope)) is not Flow.NEXT else self.block(orelse, scope)
                )
            case ast.With([ast.withitem(ast.Call(called, [ast.Constant(str(name))], []), None)], body):
                if self.value(called, scope) is not jax.named_scope:
                    raise Refusal(Obstacle.CALL)
                with jax.named_scope(name):
                    return self.block(body, scope)
            case ast.Pass() | ast.Nonlocal() | ast.Global():
                pass
            case _:
                raise Refusal(Obstacle.RAISES if isinstance(node, ast.Raise) else Obstacle.SYNTAX)
        return None

    def _augment(self, node: ast.stmt, target: Any, name: str, value: ast.expr, scope: Scope) -> None:
        ops = self.ops
        if isinstance(target, ast.Name):
            old, store = self._load(target.id, scope), functools.partial(self.assign, target, scope=scope)
        elif isinstance(target, ast.Subscript):
            place = self._values([target.value, target.slice], scope)
            old, store = ops.item(*place), functools.partial(ops.set_item, *place)
        elif _is_mangled(target.attr):
            raise Refusal(Obstacle.SYNTAX)
        else:
            attributes, place = self.calls.attributes, [self.value(target.value, scope), target.attr]
            old, store = attributes.get(*place), functools.partial(attributes.set, *place)
            if old is UNBOUND:
                raise Refusal(Obstacle.RAISES)
        store(self._apply(node, scope, ops.binary, name, old, self.value(value, scope), in_place=True))

    def _test(self, node: ast.expr, scope: Scope) -> bool:
        return bool(self._apply(node, scope, self.ops.truth, self.value(node, scope)))

    # --- Loops ---

    def iteration(self, node: Any, scope: Scope, items: Items | None, number: Any) -> Flow:
        self._at(node, scope)
        if items is not None:
            self.assign(node.target, items.at(number), scope)
        elif not self._test(node.test, scope):
            return Flow.DONE
        return self.block(node.body, scope)

    def loop(self, node: Any, scope: Scope, items: Items | None) -> LoopRunner:
        """Make ready to run `node` by paths."""
        path = self.rec.path
        key: Hashable = path.key, node, path.inner[node]
        path.inner[node] += 1
        scope.key = scope.key or key
        for name in _appended_names(node):
            home = scope.home_of(name)
            if (
                type(found := home.variables.get(name) if home else scope.outside(name, self.rec.contents))
                is list
            ):
                if id(found) in path.made:
                    self.state.adopt(found, (key, name), node if path.parent else None)
                elif not path.parent:
                    self.state.adopt(found, id(found))
        names = [*bound_names(repeated_part(node)), RESULT]
        if any(scope.home_of(name) is not scope for name in names):
            raise Refusal(Obstacle.WRITE)
        names += self.changes.by_name
        iterate = functools.partial(self.iteration, node, scope, items)
        return LoopRunner(self.rec, self.state, self.changes, key, scope.key, scope.variables, names, iterate)

    def _inner_loop(self, node: Any, scope: Scope) -> Flow:
        rec = self.rec
        self.inner_places.add(Place(scope.file, node.lineno))
        items = (
            self._apply(node.iter, scope, self.ops.items, self.value(node.iter, scope))
            if isinstance(node, ast.For)
            else None
        )
        trips = ENDLESS if items is None else items.length
        is_long = type(trips) is Host or trips >= _FEWEST_TRIPS  # type: ignore[operator]
        if is_long and node not in self._unrolled and rec.sandbox.is_innermost and not rec.in_transformation:
            self.inner_sites.append(node)
            flow = self.loop(node, scope, items).run_inside(trips)
            if items and not items.is_intact():
                raise Refusal(Obstacle.ITERABLE)
            self.inner_sites.pop()
            return flow
        for number in range(rec.fixed(trips)):
            if number >= _MOST_UNROLLED or (items and now(trips) > _MOST_UNROLLED):
                raise Refusal(Obstacle.TOO_BIG)
            if (flow := self.iteration(node, scope, items, number)) not in (Flow.NEXT, Flow.CONTINUE):
                return flow
        if items and not items.is_intact():  # the last iteration has added to it
            self._at(node, scope)
            raise Refusal(Obstacle.ITERABLE)
        return Flow.NEXT

    def comprehension(self, node: Any, scope: Scope, start: Any = UNBOUND) -> tuple[ast.For, Scope]:
        """Its loop, and a scope for it. That still lacks the first iterable, ".0"."""
        loop, names = desugared(node, start is not UNBOUND)
        is_dict = isinstance(node, ast.DictComp)
        variables = {".made": self.rec.made({} if is_dict else []) if start is UNBOUND else start}
        variables[".add"] = Routine(
            functools.partial(self.calls.add_to_sum, is_listed=isinstance(node, ast.ListComp))
        )
        return loop, scope.inner(scope.name, names, variables, self.rec.path)

    def start_of(self, summing: ast.Call, scope: Scope) -> Any:
        """What `sum` starts from. Python has the iterator by then, so this may change nothing."""
        rec, given = self.rec, [*summing.args[1:], *(each.value for each in summing.keywords)]
        with rec.read_only():
            start = self.value(given[0], scope) if given else 0
        if not (is_array(now(start)) or is_numpy(now(start)) or type(now(start)) in NUMBERS):
            raise Refusal(Obstacle.OBJECT)
        return start

    def _comprehended(self, node: Any, scope: Scope, summing: ast.Call | None = None) -> Any:
        iterable = self.value(node.generators[0].iter, scope)
        loop, inner = self.comprehension(node, scope, self.start_of(summing, scope) if summing else UNBOUND)
        inner.variables[".0"] = iterable
        self._inner_loop(loop, inner)
        return self._load(".made", inner)

    # --- Expressions ---

    def _values(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self._apply(node, scope, self.ops.listed, self._consumed(node.value, scope))
            else:
                values.append(self.value(node, scope))
        return values

    def _consumed(self, node: ast.expr, scope: Scope) -> Any:
        return (
            self._comprehended(node, scope) if isinstance(node, ast.GeneratorExp) else self.value(node, scope)
        )

    def value(self, node: ast.expr, scope: Scope) -> Any:
        ops, rec = self.ops, self.rec
        self._at(node, scope)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if not _is_mangled(name):
                return self._load(name, scope)
            case ast.BinOp(left, op, right):
                return self._apply(
                    node, scope, ops.binary, _OPERATORS[type(op)], *self._values([left, right], scope)
                )
            case ast.Call():
                return self._call(node, scope)
            case ast.Attribute(owner, name) if not _is_mangled(name):
                if (
                    found := self._apply(
                        node, scope, self.calls.attributes.get, self.value(owner, scope), name
                    )
                ) is UNBOUND:
                    raise Refusal(Obstacle.RAISES)
                return found
            case ast.Subscript(owner, index):
                return self._apply(node, scope, ops.item, *self._values([owner, index], scope))
            case ast.Slice(lower, upper, step):
                return slice(*(each and self.value(each, scope) for each in (lower, upper, step)))
            case ast.Tuple(items):
                return tuple(self._values(items, scope))
            case ast.List(items):
                return rec.made(self._values(items, scope))
            case ast.Dict(keys, values):
                made = rec.made({})
                for key, value in zip(keys, values):
                    pair = self._values([key, value] if key else [value], scope)
                    self.calls.call(Method(made, "update"), (tuple(pair),) if key else self._mapping(pair[0]))
                return made
            case ast.UnaryOp(ast.Not(), operand):
                return not self._test(operand, scope)
            case ast.UnaryOp(op, operand):
                return self._apply(node, scope, ops.unary, _OPERATORS[type(op)], self.value(operand, scope))
            case ast.BoolOp(op, [*leading, last]):
                for each in leading:
                    if self._apply(each, scope, ops.truth, result := self.value(each, scope)) == isinstance(
                        op, ast.Or
                    ):
                        return result
                return self.value(last, scope)
            case ast.Compare():
                return self._compare(node, scope)
            case ast.IfExp(test, body, orelse):
                return self.value(body if self._test(test, scope) else orelse, scope)
            case ast.Lambda():
                return self._closure(node, scope)
            case ast.NamedExpr(target, value) if ".made" not in scope.names:
                self.assign(target, result := self.value(value, scope), scope)
                return result
            case ast.ListComp() | ast.DictComp():
                return self._comprehended(node, scope)
            case ast.SetComp() | ast.Set():
                items = (
                    self._values(node.elts, scope)
                    if isinstance(node, ast.Set)
                    else self._comprehended(node, scope)
                )
                return self._apply(node, scope, self.calls.call, set, items)
            case ast.JoinedStr(parts):
                return ops.evaluate("''.join({})", self._values(parts, scope))
            case ast.FormattedValue(value, -1, spec):
                return ops.evaluate(
                    "format({}, {})", self.value(value, scope), self.value(spec, scope) if spec else ""
                )
        raise Refusal(Obstacle.SYNTAX)

    def _mapping(self, value: Any) -> dict[Any, Any]:
        if type(now(value)) is not dict:
            raise Refusal(Obstacle.OBJECT)
        return self.ops.opened(value)

    def _compare(self, node: ast.Compare, scope: Scope) -> Any:
        ops, left = self.ops, self.value(node.left, scope)
        for op, other in zip(node.ops, node.comparators):
            right = self.value(other, scope)
            self._at(node, scope)
            if isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                found = (
                    ops.identical(left, right)
                    if isinstance(op, ast.Is | ast.IsNot)
                    else ops.contains(right, left)
                )
                result = ops.truth(found) == isinstance(op, ast.Is | ast.In)
            else:
                result = ops.binary(_OPERATORS[type(op)], left, right)
            if other is not node.comparators[-1] and not ops.truth(result):
                break
            left = right
        return result

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        function = self.value(node.func, scope)
        if function is sum and (summed := comprehension_of(node)) and summed not in self._unrolled:
            self.inner_sites.append(summed)
            total = self._comprehended(summed, scope, node)
            self.inner_sites.pop()
            return total
        if (
            any(function is each for each in _CONSUMERS)
            and len(node.args) == 1
            and not node.keywords
            and not isinstance(node.args[0], ast.Starred)
        ):
            args = [self._consumed(node.args[0], scope)]
            is_looked_at = isinstance(node.args[0], ast.GeneratorExp) and (
                function is sum or function is dict
            )
            if is_looked_at and not all(map(is_immutable, args[0])):  # each before the next is made
                raise Refusal(Obstacle.OBJECT)
        elif len(node.args) == 1 and isinstance(node.args[0], ast.Starred) and node.keywords:
            iterable = self.value(node.args[0].value, scope)
            kwargs = self._keywords(node, scope)  # Python takes a lone iterable apart only after these
            args = self._apply(node.args[0], scope, self.ops.listed, iterable)
            return self._apply(node, scope, self.calls.call, function, *args, **kwargs)
        else:
            args = self._values(node.args, scope)
        return self._apply(node, scope, self.calls.call, function, *args, **self._keywords(node, scope))

    def _keywords(self, node: ast.Call, scope: Scope) -> dict[str, Any]:
        kwargs = dict[str, Any]()
        for keyword in node.keywords:
            value = self.value(keyword.value, scope)
            kwargs = dict(**kwargs, **({keyword.arg: value} if keyword.arg else self._mapping(value)))
        return kwargs


def _is_mangled(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


@functools.lru_cache(maxsize=256)
def _appended_names(loop: Any) -> list[str]:
    """The variables that look like lists which `loop` extends. Any other is found out by trying."""
    names = set()
    for node in ast.walk(loop):
        match node:
            case ast.Attribute(ast.Name(name), "append" | "extend" | "insert") | ast.AugAssign(
                ast.Name(name)
            ):
                names.add(name)
    return sorted(names)
