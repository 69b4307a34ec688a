"""From what was observed to findings."""

from collections.abc import Iterator
from typing import TypeVar

from reroll.doctor.diagnose.loops import unrolled_loops
from reroll.doctor.diagnose.memory import LineMemory, big_intermediates, memory_by_line
from reroll.doctor.diagnose.recompiles import recompiles
from reroll.doctor.diagnose.sources import Sources
from reroll.doctor.diagnose.timings import faulty_timings
from reroll.doctor.diagnose.tracers import concrete_tracers
from reroll.doctor.diagnose.traffic import discarded_updates, host_syncs, wide_calls
from reroll.doctor.finding import Finding, is_ignored
from reroll.doctor.observe import Observation
from reroll.doctor.observe.patch import warn_of_bug

Item = TypeVar("Item")

# A program that crashed, or that computes the wrong thing, has a worse fault than any slowness.
_URGENCY = {"concrete-tracer": 2, "discarded-update": 1}


def diagnose(seen: Observation, error: BaseException | None) -> tuple[list[Finding], list[LineMemory]]:
    """The findings, worst first and at most one of a kind for each line, and the memory by line."""
    sources = Sources()
    memory = _attempt(memory_by_line(seen.builds))
    analyses = (
        concrete_tracers(error, sources),
        discarded_updates(seen.activity, sources),
        unrolled_loops(seen.builds, sources),
        big_intermediates(memory),
        recompiles(seen),
        wide_calls(seen.activity),
        host_syncs(seen, sources),
        faulty_timings(seen, sources),
    )
    found = [item for analysis in analyses for item in _attempt(analysis)]
    found.sort(key=lambda item: (_URGENCY.get(item.kind, 0), item.seconds), reverse=True)
    worst: dict[tuple[str, str, int], Finding] = {}
    for item in found:
        if not is_ignored(item.kind, item.source):
            worst.setdefault((item.kind, item.file, item.line), item)
    return list(worst.values()), memory


def _attempt(analysis: Iterator[Item]) -> list[Item]:
    """A run may have taken hours, so one failing analysis must not cost the rest of its report."""
    try:
        return list(analysis)
    except Exception as error:
        warn_of_bug(error)
        return []
