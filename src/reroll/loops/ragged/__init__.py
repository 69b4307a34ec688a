"""The padding pass: it gives the iterations of a ragged loop one shape, so that the loop pass can roll them.

This file only looks for such loops. The stages are imported once one is found.
"""

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll import _jax
from reroll.errors import RewriteWarning
from reroll.ir.bodies import map_bodies, map_calls
from reroll.ir.collector import collecting_rarely
from reroll.ir.failure import kept_as_traced
from reroll.ir.primitives import CALLS, P, trips_of
from reroll.ir.source import place_of
from reroll.ir.survey import calls_in, examples_in
from reroll.loops.ragged.surroundings import Surroundings
from reroll.loops.read import FEWEST_SIZES, is_wide_call
from reroll.loops.remarks import PaddingOutcome
from reroll.options import Job


def pad_loops(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, list[PaddingOutcome]]:
    """`jaxpr` with its ragged loops padded, or the same object if none would then roll and pay."""
    if job.target.devices > 1:
        return jaxpr, []
    padder = _Padder(Surroundings(job.target.program or jaxpr, job.target), job)
    return padder.pad(jaxpr, runs=1), padder.outcomes


@dataclass
class _Padder:
    around: Surroundings
    job: Job
    outcomes: list[PaddingOutcome] = field(default_factory=list)
    done: dict[int, tuple[ClosedJaxpr | None, Any]] = field(default_factory=dict)  # None: unchanged

    def pad(self, jaxpr: ClosedJaxpr, runs: int) -> ClosedJaxpr:
        # The two halves of a loop's derivative must be padded alike, so they are seen at once.
        halves = list(filter(is_wide_call, calls_in(jaxpr)))
        halves = [
            eqn for eqn in halves if len(halves) < FEWEST_SIZES and _ragged_equation(eqn.params["jaxpr"])
        ]
        example = _ragged_equation(jaxpr) or next(iter(halves), None)
        if example and not _jax.uses_refs(jaxpr) and not self.around.is_sharded:
            from reroll.loops.ragged.stages import pad_body

            try:
                with collecting_rarely():
                    jaxpr, outcomes = pad_body(jaxpr, halves, self.around, self.job, runs)
                self.outcomes += outcomes
            except RewriteWarning:  # a filter made it an error
                raise
            except Exception as error:
                kept_as_traced(place_of(example), error)
        return map_calls(jaxpr, lambda eqn: self._inside(eqn, runs) if eqn.primitive in CALLS else eqn)

    def _inside(self, eqn: JaxprEqn, runs: int) -> JaxprEqn:
        if not CALLS[eqn.primitive].rolls or eqn.primitive is P.shard_map:
            return eqn

        def pad(body: ClosedJaxpr) -> ClosedJaxpr:
            if id(body.eqns) not in self.done:
                with _jax.context_of_bodies(eqn):
                    padded = self.pad(body, runs * trips_of(eqn))
                    if padded is not body and padded.consts:
                        padded = _jax.with_constants_enclosed(padded)
                self.done[id(body.eqns)] = None if padded is body else padded, body
            padded_before, original = self.done[id(body.eqns)]
            same_constants = list(map(id, body.consts)) == list(map(id, original.consts))
            return padded_before if padded_before and same_constants else body

        return map_bodies(eqn, pad)


def _ragged_equation(jaxpr: ClosedJaxpr) -> JaxprEqn | None:
    """One whose call stack traced its primitive on many shapes."""
    if len(jaxpr.eqns) < FEWEST_SIZES:
        return None
    shapes: dict[Hashable, set[Hashable]] = collections.defaultdict(set)
    seen: set[Hashable] = set()
    for eqn in examples_in(jaxpr):
        ends = tuple([getattr(atom.aval, "shape", ()) for atom in eqn.invars[:2] + eqn.outvars[:1]])
        if (key := (eqn.primitive, ends)) not in seen:
            seen.add(key)
            (known := shapes[eqn.source_info.traceback, eqn.primitive, *map(len, ends)]).add(ends)
            if len(known) >= FEWEST_SIZES:
                return eqn
    return None
