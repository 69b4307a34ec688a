"""Findings about functions that were compiled again and again."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from reroll.doctor.finding import Finding, Kind, finding
from reroll.doctor.observe import Observation
from reroll.doctor.observe.arguments import Aspect, Value
from reroll.doctor.observe.builds import CONTROL_FLOW, Build, BuildLog
from reroll.doctor.observe.stack import Stack, place_in

_FEW = 5  # fewer compiles are never reported
_MANY = 10  # from here they are, even if each program is then reused
_REUSE = 2  # calls a compile
_MANY_EAGER = 12  # a model's layers need a small program for each of their shapes,
_MANY_EAGER_IN_LIBRARY = 40  # and a library makes all of them from one line of the user's
_MANY_WRAPPERS = 20
_VALUES_SHOWN = 4


@dataclass
class _Series:
    """The compiles of one function from one line."""

    name: str
    builds: list[Build]

    @property
    def seconds(self) -> float:
        return sum(build.seconds() for build in self.builds[1:])

    def changes(self) -> dict[Aspect, list[Value]]:
        """The distinct values of each aspect of the arguments that has several."""
        values: dict[Aspect, dict[Value, None]] = defaultdict(dict)
        for build in self.builds:
            for aspect, value in (build.arguments or {}).items():
                values[aspect][value] = None
        return {aspect: list(seen) for aspect, seen in values.items() if len(seen) > 1}


def recompiles(seen: Observation) -> Iterator[Finding]:
    by_line: dict[tuple[Stack, str, object], list[Build]] = defaultdict(list)
    for build in seen.builds.all:
        if build.arguments is not None and build.reached("compile"):
            by_line[build.stack[:1], build.name, build.code].append(build)
    calls: Counter[tuple[str, object]] = Counter()
    for (_, name), tally in seen.activity.calls.items():
        calls[name, tally.code] += tally.count
    eager, explained = [], []
    for (_, name, code), builds in by_line.items():
        series, first = _Series(name, builds), builds[0]
        is_reused = calls[name, code] >= _REUSE * sum(build.reached("compile") for build in builds)
        if not first.is_own:
            if len(builds) >= (_MANY_EAGER_IN_LIBRARY if first.via_library else _MANY_EAGER):
                eager.append(series)
        elif len(builds) >= (_MANY if is_reused else _FEW):
            explained.append(_explain(series))
    yield from explained
    # In `f(x[:n])` the slice compiles too, but the finding that names the argument of `f` says more.
    lines = {(item.file, item.line) for item in explained}
    yield from (item for item in _eager_churn(eager) if (item.file, item.line) not in lines)
    yield from _rewrapped(seen.builds)


def _explain(series: _Series) -> Finding:
    last, count, changes = series.builds[-1], len(series.builds), series.changes()
    place, compiled = place_in(last.stack), f"`{series.name}` was compiled {count:,} times"
    if _is_wrapped_anew(series) and (maker := last.maker) is not None and maker.by_user:
        cause = f"{compiled}, because this line jits a new function each time that it runs."
        return finding("jit-in-loop", place_in(maker.stack), cause, series.seconds)
    if Aspect("function", "") in changes:
        return finding(
            "jit-in-loop", place, f"{compiled}, each time as a newly jitted function.", series.seconds
        )

    # New functions explain any number of compiles, so they are blamed only if the data does not.
    data = {aspect: values for aspect, values in changes.items() if aspect.role != "function"}
    aspect = max(data, key=lambda aspect: (len(data[aspect]), aspect.role == "shape"), default=None)
    functions = [aspect.name for aspect in changes if aspect.role == "function"]
    is_fresh = bool(functions) or _is_wrapped_anew(series)
    if aspect is not None and (not is_fresh or len(data[aspect]) > count / 2):
        kind: Kind = "shape-churn" if aspect.role == "shape" else "static-arg-churn"
        return finding(kind, place, f"{compiled}, because {_change(aspect, data[aspect])}.", series.seconds)
    if functions and series.name not in CONTROL_FLOW:
        cause = f"{compiled}, because its static argument `{functions[0]}` is a new function each time."
        return finding(
            "fresh-closure", place, cause, series.seconds, "Define the function once, outside the loop."
        )
    cause = f"{compiled}: JAX knows a function by its identity, and this call gets a new one each time."
    return finding("fresh-closure", place, cause, series.seconds)


def _is_wrapped_anew(series: _Series) -> bool:
    wrappers = {(build.maker, build.wrapper) for build in series.builds}
    return len(wrappers) > len(series.builds) / 2


def _change(aspect: Aspect, values: list[Value]) -> str:
    shown = ", ".join(value.text for value in values[:_VALUES_SHOWN])
    shown += f", ... {values[-1].text}" if len(values) > _VALUES_SHOWN else ""
    if aspect.role == "shape":
        return f"`{aspect.name}` came in {len(values):,} shapes: {shown}"
    return f"the static part of `{aspect.name}` took {len(values):,} values: {shown}"


def _eager_churn(every_series: list[_Series]) -> Iterator[Finding]:
    """One finding for each loop: a size that changes makes every operation after it compile too."""
    loops: list[list[_Series]] = []
    end = 0.0
    for series in sorted(every_series, key=lambda series: series.builds[1].spans[0].start):
        if not loops or series.builds[1].spans[0].start > end:
            loops.append([])
        loops[-1].append(series)
        end = max(end, series.builds[-1].spans[-1].end)
    for loop in loops:
        first, changes = loop[0], loop[0].changes()
        if not changes:
            continue
        aspect = max(changes, key=lambda aspect: (len(changes[aspect]), aspect.role == "shape"))
        count = sum(len(series.builds) for series in loop)
        cause = (
            f"Operations outside jit compile for each new shape, and from this line on they did so {count:,} "
            f"times. In `{first.name}`, {_change(aspect, changes[aspect])}."
        )
        yield finding(
            "shape-churn", place_in(first.builds[0].stack), cause, sum(item.seconds for item in loop)
        )


def _rewrapped(log: BuildLog) -> Iterator[Finding]:
    """`jit(f)(x)` in a loop compiles once if `f` is the same, but pays for a new wrapper every time."""
    for (_, name), maker in log.makers.items():
        if maker.by_user and maker.repeats >= _MANY_WRAPPERS:
            cause = f"`{name}` was wrapped in jit {maker.count:,} times, where once would do."
            yield finding("jit-in-loop", place_in(maker.stack), cause, maker.seconds)
