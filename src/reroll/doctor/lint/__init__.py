"""The faults that can be seen in source, without running it."""

from reroll.doctor.lint import compiles, timings, values
from reroll.doctor.lint.flow import Flow, Problem

_RULES = (
    compiles.unrolled_loops,
    compiles.jits_in_loops,
    compiles.fresh_closures,
    compiles.changing_arguments,
    values.discarded_updates,
    values.host_syncs,
    timings.faulty_timings,
)


def lint(flow: Flow) -> list[Problem]:
    """The problems of one file that no comment suppresses, in source order."""
    found = {problem for rule in _RULES for problem in rule(flow)}
    kept = [problem for problem in found if not flow.source.ignores(problem.kind, problem.node)]
    return sorted(kept, key=lambda problem: (problem.node.lineno, problem.node.col_offset, problem.kind))
