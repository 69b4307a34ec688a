"""Findings about the compiled programs themselves, from the passes' own analyses."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import humanize

from reroll.doctor.finding import Finding, finding
from reroll.doctor.observe.builds import Build, BuildLog
from reroll.doctor.observe.stack import is_user_file, place_in
from reroll.graph.bodies import count_equations
from reroll.graph.source import Place
from reroll.loops import roll_loops
from reroll.memory.buffers import bytes_of, largest_array
from reroll.memory.estimate import estimate
from reroll.options import Options

# A loop is reported if it passes either pair of limits: trips, and equations.
_LONG_LOOPS = ((20, 200), (8, 3000))
_SHOWN_BYTES = 1_000_000
_BIG_BYTES = 128_000_000
_BIG_RATIO = 8  # to the program's largest argument or result


@dataclass(frozen=True)
class LineMemory:
    """The largest intermediate array that a line makes."""

    place: Place
    function: str
    type: str
    size: int  # bytes
    interface: int  # bytes of the largest array that goes in or comes out
    seconds: float  # that its program's first run took


def unrolled_loops(log: BuildLog) -> Iterator[Finding]:
    by_call: dict[tuple[object, str], list[Build]] = defaultdict(list)
    for build in log.all:
        by_call[build.stack[:1], build.name].append(build)
    for builds in by_call.values():
        sizes = {build: sum(map(count_equations, build.jaxprs)) for build in builds}
        largest = max(builds, key=sizes.__getitem__)
        if sizes[largest] < _LONG_LOOPS[0][1]:
            continue
        equations: Counter[Place] = Counter()
        trips: Counter[Place] = Counter()
        for jaxpr in largest.jaxprs:
            for loop in roll_loops(jaxpr, Options())[1]:
                equations[loop.place] += loop.equations_before  # a gradient has two runs of one loop
                trips[loop.place] = max(trips[loop.place], loop.trips)
        for place, count in equations.items():
            if any(trips[place] >= least and count >= size for least, size in _LONG_LOOPS):
                cause = (
                    f"Tracing `{largest.name}` unrolled {trips[place]:,} iterations of this loop into "
                    f"{count:,} operations, each of which is compiled."
                )
                share = min(count / sizes[largest], 1.0)
                yield finding("unrolled-loop", place, cause, share * sum(build.seconds() for build in builds))


def memory_by_line(log: BuildLog) -> list[LineMemory]:
    """Largest first."""
    found = [*_inside_programs(log), *_between_eager_operations(log)]
    largest: dict[Place, LineMemory] = {}
    for line in sorted(found, key=lambda line: -line.size):
        if line.size >= _SHOWN_BYTES:
            largest.setdefault(line.place, line)
    return list(largest.values())


def big_intermediates(memory: list[LineMemory]) -> Iterator[Finding]:
    # The lines of one function that work on the big array have one cause, and one remedy.
    by_function: dict[str, list[LineMemory]] = defaultdict(list)
    for line in memory:
        if line.size >= max(_BIG_BYTES, _BIG_RATIO * line.interface):
            by_function[line.function].append(line)
    for lines in by_function.values():
        line = min(lines, key=lambda line: (-line.size, line.place))
        cause = (
            f"This line makes a {line.type} of {humanize.naturalsize(line.size)}, although no input or "
            f"result is larger than {humanize.naturalsize(line.interface)}."
        )
        yield finding("big-intermediate", line.place, cause, line.seconds)


def _first_run(build: Build) -> float:
    return build.first_run.seconds if build.first_run else 0.0


def _largest(avals: list[object]) -> int:
    return max(map(bytes_of, avals), default=0)


def _inside_programs(log: BuildLog) -> Iterator[LineMemory]:
    for build in log.all:
        for jaxpr in build.jaxprs:
            if largest_array(jaxpr) < _SHOWN_BYTES:
                continue
            interface = _largest(
                [*jaxpr.in_avals, *jaxpr.out_avals, *(var.aval for var in jaxpr.jaxpr.constvars)]
            )
            for buffer in estimate(jaxpr).buffers:
                # A function of JAX's is traced once, and keeps the line of its first caller.
                place = (
                    buffer.place
                    if build.is_own and is_user_file(buffer.place.file)
                    else place_in(build.stack)
                )
                yield LineMemory(place, build.name, buffer.type, buffer.size, interface, _first_run(build))


def _between_eager_operations(log: BuildLog) -> Iterator[LineMemory]:
    """Without `jit`, an intermediate is one operation's result, which a later one reduces again."""
    programs = [(build, jaxpr) for build in log.all if not build.is_own for jaxpr in build.jaxprs]
    sizes = [(_largest(jaxpr.in_avals), _largest(jaxpr.out_avals)) for _, jaxpr in programs]
    reduced = [(given, made) for given, made in sizes if given >= max(_SHOWN_BYTES, _BIG_RATIO * made)]
    for (build, jaxpr), (given, made) in zip(programs, sizes):
        results = [result for operand, result in reduced if _BIG_RATIO * operand >= made >= operand]
        arrays = sum(len(getattr(aval, "shape", ())) > 0 for aval in jaxpr.in_avals)
        if results and arrays > 1 and made >= _BIG_RATIO * given:  # else it is data, such as `ones(shape)`
            aval = max(jaxpr.out_avals, key=bytes_of)
            kind = f"{aval.dtype}[{','.join(map(str, aval.shape))}]"
            yield LineMemory(
                place_in(build.stack), build.name, kind, made, max(given, min(results)), _first_run(build)
            )
