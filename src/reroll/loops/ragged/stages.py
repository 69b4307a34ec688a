"""The stages of the padding pass, for one jaxpr."""

import collections
import statistics
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll import _jax
from reroll.ir.demand import computes_on_arrays
from reroll.ir.source import Place
from reroll.loops import Planned
from reroll.loops.cost.estimate import CostModel
from reroll.loops.ragged.canonical import inline_ragged_calls, respell_blocks
from reroll.loops.ragged.cost import Baseline, estimate_joining, estimate_padding, judge, plan_padded
from reroll.loops.ragged.cotangents import with_cotangents_joined
from reroll.loops.ragged.emit import emit_padded
from reroll.loops.ragged.frames import Frames
from reroll.loops.ragged.groups import join_groups
from reroll.loops.ragged.program import as_joined_program, as_program
from reroll.loops.ragged.surroundings import Surroundings
from reroll.loops.remarks import NoPaddingRule, Padded, PaddingLoses, PaddingOutcome, place_of_loop
from reroll.options import Job, debugging
from reroll.targets import costs_on
from reroll.targets.costs import SLOWEST
from reroll.verify.padding import PaddedStep, verify_padding
from reroll.verify.respelling import verify_respelling
from reroll.verify.segments import verify_joining

_BUCKETS = 2, 3, 4
_SMALLEST_BUCKET = 6  # iterations, on average
_MOST_WASTE = 16  # padded elements for each traced one, beyond which a plan is not worth making


def pad_body(
    jaxpr: ClosedJaxpr, halves: Sequence[JaxprEqn], around: Surroundings, job: Job, runs: int
) -> tuple[ClosedJaxpr, list[PaddingOutcome]]:
    """`jaxpr` padded, if that pays, and what became of each ragged loop. It runs `runs` times in a call."""
    source = with_cotangents_joined(inline_ragged_calls(around.masks.as_selects(jaxpr), halves))
    spelled = respell_blocks(source)
    frames = Frames(spelled.eqns)
    verdict: Padded | PaddingLoses | None = None
    if frames.framed:
        # It only matters for the loops that are not padded.
        skips = computes_on_arrays(_jax.with_equations(spelled, frames.regular))
        costs = costs_on(job.target.platform)
        model = CostModel(costs, job.options.optimize, runs, **(around.skipped_work if skips else {}))
        ragged = [eqn for eqn in spelled.eqns if id(eqn) in frames.framed]
        baseline = Baseline(ragged, frames.regular, model)
        verdict, program = _joined(spelled, frames, baseline, job) or _padded(spelled, frames, baseline, job)
        if program and spelled is not source:
            verify_respelling(source, spelled)
        jaxpr = program or jaxpr
    return jaxpr, _outcomes(frames, verdict) if job.reports else []


def _joined(
    jaxpr: ClosedJaxpr, frames: Frames, baseline: Baseline, job: Job
) -> tuple[Padded, ClosedJaxpr] | None:
    """The program with its groups end to end, if it has such and that pays."""
    # Elsewhere a segment sum adds its terms in an order that differs from call to call.
    if job.target.platform != "cpu" or not (joined := join_groups(jaxpr, frames)):
        return None
    estimate, model = estimate_joining(joined, baseline), baseline.model
    if debugging():
        print(f"joined: {estimate}", file=sys.stderr)
    verdict = judge(estimate, Padded(waste=1, buckets=1, joined=True), model)
    if not isinstance(verdict, Padded) or estimate.held > model.costs.spare_bytes:
        return None
    verify_joining(jaxpr, joined.steps, joined.tables)
    program = as_joined_program(jaxpr, joined)
    return None if _jax.has_forbidden_constants(program) else (verdict, program)


def _padded(
    jaxpr: ClosedJaxpr, frames: Frames, baseline: Baseline, job: Job
) -> tuple[Padded | PaddingLoses, ClosedJaxpr | None]:
    verdict, best = _best_trial(jaxpr, frames, baseline, job)
    if not best or not isinstance(verdict, Padded):
        return verdict, None
    verify_padding(jaxpr, best.steps, best.results)
    job.plans[best.program] = best.planned
    return verdict, best.program


class _PaddingTrial(NamedTuple):
    program: ClosedJaxpr
    steps: Sequence[PaddedStep | JaxprEqn]
    results: Sequence[Any]
    planned: Planned


def _best_trial(
    jaxpr: ClosedJaxpr, frames: Frames, baseline: Baseline, job: Job
) -> tuple[Padded | PaddingLoses, _PaddingTrial | None]:
    """That with the fewest buckets that pays, or else that with one. Each bucket is compiled apart."""
    ragged, model = baseline.eqns, baseline.model

    def attempt(
        buckets: int, waste: float, growths: list[float]
    ) -> tuple[Padded | PaddingLoses, _PaddingTrial | None]:
        if slowdown := baseline.hopeless_slowdown(growths, lambda: frames.never_shared(ragged)):
            return PaddingLoses(waste, slowdown), None
        steps, results = emit_padded(jaxpr, frames)
        program = as_program(jaxpr, steps, results, job.target.platform)
        planned = plan_padded(program, baseline, job)
        estimate = estimate_padding(planned, baseline, {id(step) for step in steps}, buckets)
        if debugging():
            print(f"{buckets} buckets: {estimate}", file=sys.stderr)
        return judge(estimate, Padded(waste, buckets), model), _PaddingTrial(program, steps, results, planned)

    frames.choose(buckets=1)
    most, growths = frames.waste(ragged)
    if most > _MOST_WASTE:
        return PaddingLoses(most), None
    verdict, trial = attempt(1, most, growths)
    if isinstance(verdict, Padded) or not (verdict.slowdown or verdict.nbytes):
        return verdict, trial
    trips = statistics.median_high(len(framed.statement.members) for framed in frames.framed.values())
    for buckets in [count for count in _BUCKETS if count * _SMALLEST_BUCKET <= trips]:
        frames.choose(buckets)
        waste, growths = frames.waste(ragged)
        # At best, the time falls as the waste does.
        may_pay = (verdict.slowdown or 1) * waste / most <= SLOWEST
        if may_pay and isinstance((outcome := attempt(buckets, waste, growths))[0], Padded):
            return outcome
    return verdict, None


def _outcomes(frames: Frames, verdict: Padded | PaddingLoses | None) -> list[PaddingOutcome]:
    places, sizes = {site: place_of_loop(site) for site in frames.sizes}, collections.Counter[Place]()
    for site, size in frames.sizes.items():
        sizes[places[site]] += size
    remarks: dict[Place, Padded | PaddingLoses | NoPaddingRule] = {
        places[statement.site]: NoPaddingRule(obstacle.members[0].primitive.name)
        for statement, obstacle in frames.blocked.items()
    }
    if verdict:
        judged = dict.fromkeys([places[framed.statement.site] for framed in frames.framed.values()], verdict)
        # A loop that is padded only in part cannot roll, and the operation without a rule is to blame.
        remarks = remarks | judged if isinstance(verdict, Padded) else judged | remarks
    ragged = {*frames.blocked, *(framed.statement for framed in frames.framed.values())}
    trips = {
        place: statistics.median_high(len(one.members) for one in ragged if places[one.site] == place)
        for place in remarks
    }
    return [PaddingOutcome(place, remark, trips[place], sizes[place]) for place, remark in remarks.items()]
