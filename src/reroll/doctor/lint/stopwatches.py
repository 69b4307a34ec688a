"""The pairs of clock readings that a program subtracts, to time itself."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from reroll.doctor.lint.flow import Flow
from reroll.doctor.lint.names import spelling

TIME_CLOCKS = tuple(
    name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")
)

_CLOCKS = {f"time.{name}" for name in TIME_CLOCKS} | {"timeit.default_timer", "datetime.datetime.now"}
COMPILING_WORDS = re.compile(
    r"compil(e(?![dr])|ing|ation)|(?<![a-z])(warm|cold|first([ _](call|run|time|step|iter|exec|pass)|\W*$))",
    re.IGNORECASE | re.MULTILINE,
)
_AVERAGES = ("sum", "mean", "fmean", "average")


@dataclass(frozen=True)
class Stopwatch:
    starts: tuple[ast.Call, ...]  # every reading that may be the one subtracted; none if source cannot tell
    stop: ast.Call
    averaged: bool  # whether its repeated timings are added up, so that one bad one spoils them all
    labels: str  # the names and texts that the result is given

    @property
    def is_for_compiling(self) -> bool:
        return bool(COMPILING_WORDS.search(self.labels))

    @property
    def is_for_dispatch(self) -> bool:
        return bool(re.search("dispatch|enqueue|launch", self.labels))


def stopwatches(flow: Flow) -> Iterator[Stopwatch]:
    for difference in flow.all(ast.BinOp):
        # A difference that is compared is a deadline.
        if not isinstance(difference.op, ast.Sub) or isinstance(flow.parents[difference], ast.Compare):
            continue
        starts, stops = _readings(flow, difference.right), _readings(flow, difference.left)
        if stops and (starts or not isinstance(flow.value(difference.right), ast.Constant | ast.BinOp)):
            earlier = [stop for stop in stops if stop.lineno <= difference.lineno]
            stop = max(earlier or stops, key=lambda call: call.lineno)
            statements = _statements_using(flow, difference)
            averaged = any(_adds_up(flow, statement) for statement in statements)
            yield Stopwatch(tuple(starts), stop, averaged, "\n".join(map(_labels, statements)).lower())


def _readings(flow: Flow, node: ast.AST) -> list[ast.Call]:
    """The clock calls whose result `node` may hold."""
    found, pending, seen = [], [node], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, ast.Call) and flow.callee(node) in _CLOCKS:
            found.append(node)
        elif spelling(node):
            pending += map(flow.assigned, flow.bindings(node))
    return found


def _statements_using(flow: Flow, difference: ast.expr) -> list[ast.stmt]:
    """The statement of `difference`, and those that read its variable before it is assigned again."""
    statement = flow.statement(difference)
    if not isinstance(statement, ast.Assign):
        return [statement]
    target = statement.targets[0]
    later = [line for item in flow.bindings(target) if (line := getattr(item, "lineno", 0)) > target.lineno]
    uses = [use for use in flow.uses(target) if spelling(use) and use.lineno >= target.lineno]
    return [statement, *(flow.statement(use) for use in uses if not later or use.lineno < min(later))]


def _adds_up(flow: Flow, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append", value=timings))):
            readers = (flow.callee(flow.parents[use]) for use in flow.uses(timings))
            return any(name.rpartition(".")[2] in _AVERAGES for name in readers)
    return isinstance(statement, ast.AugAssign)


def _labels(statement: ast.stmt) -> str:
    texts = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
    targets = map(ast.unparse, getattr(statement, "targets", ()))
    return "\n".join([*targets, *(text for text in texts if isinstance(text, str))])
