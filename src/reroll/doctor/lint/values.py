"""Lint rules for results that are thrown away, or fetched too often."""

import ast
from collections.abc import Iterator

from reroll.doctor.lint.flow import Flow, Loop, Problem
from reroll.doctor.lint.names import Function

UPDATES = ("set", "add", "subtract", "multiply", "mul", "divide", "power", "min", "max", "apply")
DISCARDED = "JAX arrays never change: `.at[...]` returns a new array, and this line throws it away."

_FETCHES = {"float", "int", "bool", "print", "jax.device_get", "numpy.asarray", "numpy.array"}
_FETCHES |= {"numpy.isnan", "numpy.isfinite", "math.isnan", "math.isfinite"}
_MANY_FETCHES = 50


def discarded_updates(flow: Flow) -> Iterator[Problem]:
    for call in flow.calls:
        if (_is_update(flow, call) or _only_returns_update(flow, call)) and _is_dropped(flow, call):
            yield Problem("discarded-update", call, DISCARDED)


def host_syncs(flow: Flow) -> Iterator[Problem]:
    reported: set[ast.stmt] = set()
    for node in flow.parents:
        for site, value in _fetches(flow, node):
            loop = next(iter(flow.loops(value)), None)
            if not loop or flow.is_shorter(loop, _MANY_FETCHES) or flow.is_traced(site):
                continue
            statement = flow.statement(site)
            if statement in reported or flow.is_conditional(site, loop) or _follows_continue(site, loop):
                continue
            if _is_jit_result(flow, value, loop):
                reported.add(statement)
                yield Problem("host-sync", site, "Python waits for the device here on every iteration.")


def _is_update(flow: Flow, call: ast.Call) -> bool:
    if not isinstance(call.func, ast.Attribute) or call.func.attr not in UPDATES:
        return False
    match flow.value(call.func.value):
        case ast.Subscript(value=ast.Attribute(attr="at", value=array)):
            # A `Ref` is updated in place. Source shows that only by how it is made, or named.
            name = getattr(array, "id", None) or getattr(array, "attr", "")
            return "ref" not in (name.split("_")[-1], flow.callee(flow.value(array)).split("_")[-1])
    return False


def _only_returns_update(flow: Flow, call: ast.Call) -> bool:
    """Whether `call` is of a helper that does nothing but return an updated array."""
    match flow.value(call.func):
        case ast.FunctionDef(body=[*before, ast.Return(value=ast.Call() as result)], decorator_list=[]):
            documented = all(
                isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant) for item in before
            )
            return documented and _is_update(flow, result)
    return False


def _is_dropped(flow: Flow, value: ast.expr) -> bool:
    parent = flow.parents[value]
    if isinstance(parent, ast.ListComp | ast.IfExp) and value is not getattr(parent, "test", None):
        return _is_dropped(flow, parent)
    if isinstance(parent, ast.Expr):
        timed = any(value.lineno in lines for _, lines in flow.source.timed)
        return parent not in flow.source.displayed and not timed and not _is_meant_to_raise(flow, parent)
    target, scope = flow.target(value), flow.scope(value)
    if not isinstance(target, ast.Name) or target.id.startswith("_") or not isinstance(scope, Function):
        return False
    if any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(scope)):
        return False
    # A local variable that nothing else reads, as in a helper that updates its argument and returns nothing.
    inside = set(ast.walk(value))
    return not _is_meant_to_raise(flow, value) and not any(
        use not in inside
        and (use.lineno >= value.lineno or flow.loops(value) or flow.scope(use) is not scope)
        for use in flow.uses(target)
    )


def _is_meant_to_raise(flow: Flow, node: ast.AST) -> bool:
    managers = (
        item for parent in flow.ancestors(node) if isinstance(parent, ast.With) for item in parent.items
    )
    return any(word in ast.unparse(item).lower() for item in managers for word in ("raises", "warns"))


def _fetches(flow: Flow, node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Each expression that `node` brings to the host, with the place to report."""
    match node:
        case ast.Call(func=ast.Attribute(attr="item" | "tolist", value=value)):
            return [(node, value)]
        case ast.Call() if flow.callee(node) in _FETCHES:
            return [(node, argument) for argument in node.args]
        case ast.FormattedValue(value=value):
            return [(value, value)]
        case ast.If(test=test) | ast.While(test=test):
            return [(test, test)]
    return []


def _follows_continue(site: ast.expr, loop: Loop) -> bool:
    return any(isinstance(node, ast.Continue) and node.lineno < site.lineno for node in ast.walk(loop))


def _is_jit_result(flow: Flow, value: ast.AST, loop: Loop) -> bool:
    """Whether `value` is computed from what a jitted function returns on each iteration of `loop`."""
    pending = [value]
    while pending:
        match node := pending.pop():
            case ast.Call() if flow.jit_called_by(node):
                return True
            case ast.Call(
                func=ast.Attribute(attr="sum" | "mean" | "max" | "min" | "any" | "all", value=array)
            ) if not flow.callee(node):
                pending.append(array)
            case ast.Call() if flow.callee(node).startswith(("jax.numpy.", "abs")):
                pending += node.args
            case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]):
                pending += [node.left, *node.comparators]
            case ast.BinOp() | ast.UnaryOp() | ast.Subscript():
                pending += ast.iter_child_nodes(node)
            case ast.Name():
                for binding in flow.bindings(node):
                    made = (
                        getattr(flow.statement(binding), "value", None) if binding in flow.parents else None
                    )
                    if made and flow.jit_called_by(made) and flow.loops(made)[:1] == [loop]:
                        return True
    return False
