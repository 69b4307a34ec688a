"""From what was observed to findings."""

from reroll.doctor.diagnose.programs import LineMemory, big_intermediates, unrolled_loops
from reroll.doctor.diagnose.recompiles import recompiles
from reroll.doctor.diagnose.sources import Sources
from reroll.doctor.diagnose.timings import faulty_timings
from reroll.doctor.diagnose.tracers import concrete_tracers
from reroll.doctor.diagnose.traffic import discarded_updates, host_syncs, wide_calls
from reroll.doctor.finding import Finding, is_ignored
from reroll.doctor.observe import Observation

# A program that crashed, or that computes the wrong thing, has a worse fault than any slowness.
_URGENCY = {"concrete-tracer": 2, "discarded-update": 1}


def diagnose(seen: Observation, memory: list[LineMemory], error: BaseException | None) -> list[Finding]:
    """The findings, worst first, with one of each kind for a line at most."""
    sources = Sources()
    found = [
        *concrete_tracers(error, sources),
        *discarded_updates(seen.activity, sources),
        *unrolled_loops(seen.builds),
        *big_intermediates(memory),
        *recompiles(seen),
        *wide_calls(seen.activity),
        *host_syncs(seen, sources),
        *faulty_timings(seen, sources),
    ]
    found.sort(key=lambda item: (_URGENCY.get(item.kind, 0), item.seconds), reverse=True)
    worst: dict[tuple[str, str, int], Finding] = {}
    for item in found:
        if not is_ignored(item.kind, item.source):
            worst.setdefault((item.kind, item.file, item.line), item)
    return list(worst.values())
