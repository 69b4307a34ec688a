"""The loop pass: read, plan, emit and verify a jaxpr, and then each body nested in it."""

import dataclasses
import functools
import itertools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from reroll import _jax
from reroll.errors import RewriteWarning
from reroll.ir.bodies import count_equations, map_bodies, map_calls
from reroll.ir.collector import collecting_rarely
from reroll.ir.demand import Demand
from reroll.ir.failure import kept_as_traced
from reroll.ir.folding import Folding
from reroll.ir.masks import Masks
from reroll.ir.primitives import call_of, trips_of
from reroll.ir.source import UNKNOWN, place_of
from reroll.ir.splice import SETTLED, is_settled
from reroll.ir.survey import scope_names
from reroll.loops.cost.estimate import CostModel
from reroll.loops.emit import emit_plan, is_emitted_loop, written_out
from reroll.loops.find import plan_graph
from reroll.loops.graph import FEWEST_REPEATS, Graph
from reroll.loops.plan import Step
from reroll.loops.printing import format_plan
from reroll.loops.read import may_repeat, read_graph
from reroll.loops.read.interning import Interner
from reroll.loops.read.sharding import Shardings
from reroll.loops.remarks import LoopOutcome, PassFailed, Reason, SiteRemarks, outcomes, undone
from reroll.loops.residuals import with_residuals_stacked
from reroll.options import Job, Options, Target, debugging
from reroll.targets import costs_on
from reroll.verify import verify_rewrite
from reroll.verify.rules import map_rows_p

_FEWEST_BESIDE_A_TAPE = 60  # equations


def roll_loops(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, list[LoopOutcome]]:
    """`jaxpr` with its loops rolled, or the same object if none is, and what became of each."""
    return with_residuals_stacked(
        jaxpr,
        job.target,
        lambda one: _Roller(job.options, job.target, reports=job.reports, plans=job.plans).run(one),
    )


def survey_loops(jaxpr: ClosedJaxpr) -> list[LoopOutcome]:
    """What `roll_loops` would decide by default, at less cost."""
    return _Roller(Options(), Target.default(), emits=False).run(jaxpr)[1]


class Planned(NamedTuple):
    graph: Graph
    constants: list[Any]
    steps: list[Step]
    remarks: SiteRemarks
    interner: Interner


class _Analyses(NamedTuple):
    """What the whole program says about its loops, and their own equations do not."""

    shardings: Shardings
    demand: Demand
    folding: Folding
    masks: Masks


@dataclass
class _Roller:
    options: Options
    target: Target
    emits: bool = True
    reports: bool = True
    plans: dict[ClosedJaxpr, Planned] = field(default_factory=dict)
    interner: Interner = field(default_factory=Interner)
    outcomes: list[LoopOutcome] = field(default_factory=list)
    done: dict[int, tuple[ClosedJaxpr | None, Any]] = field(default_factory=dict)  # None: unchanged

    def run(self, jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[LoopOutcome]]:
        self.program = jaxpr
        with collecting_rarely():
            rolled = self._guarded(jaxpr, runs=1, nested=False)
        if _jax.has_forbidden_constants(rolled):
            return jaxpr, [undone(loop, Reason.CONSTANTS_TOO_LARGE) for loop in dict.fromkeys(self.outcomes)]
        return rolled, list(dict.fromkeys(self.outcomes))

    def _roll(self, jaxpr: ClosedJaxpr, runs: int, nested: bool) -> ClosedJaxpr:
        """The stages, for one jaxpr that runs `runs` times in a call."""
        planned = self.plans.pop(jaxpr, None)
        if not planned and not _may_repeat(jaxpr):
            return self._in_bodies(jaxpr, runs)
        source = jaxpr if planned else self.analyses.masks.as_selects(jaxpr)
        graph, _, steps, remarks, _ = planned = planned or self._plan(source, runs)
        if debugging():
            print(graph, format_plan(graph, steps), sep="\n", file=sys.stderr)
        if self.reports:
            self.outcomes += outcomes(graph, steps, remarks)
        if all(isinstance(step, int) for step in steps) and not _much_smaller(graph, jaxpr):
            return self._in_bodies(jaxpr, runs)
        if not self.emits:
            # One call of each body is enough for a survey.
            for node in {graph.ops[node]: node for node in graph.nodes}.values():
                self._inside(graph.eqns[node], runs)
            return jaxpr
        with _jax.wide_enough_for(kind.aval for kind in set(graph.types) if kind):
            emitted = self._emit(source, planned)
            verify_rewrite(source, emitted, self.options.reorder_sums)
            result = written_out(self._in_emitted(emitted, runs))
            return _jax.with_constants_enclosed(result) if nested and result.consts else result

    def _plan(self, jaxpr: ClosedJaxpr, runs: int) -> Planned:
        graph, constants = read_graph(jaxpr, self.interner, self.analyses.shardings)
        remarks: SiteRemarks = {}
        steps = plan_graph(graph, self._cost_model(graph, runs), self.options.reorder_sums, remarks)
        return Planned(graph, constants, steps, remarks, self.interner)

    @functools.cached_property
    def analyses(self) -> _Analyses:
        return _analyse(self.program, self.target)

    def _guarded(self, jaxpr: ClosedJaxpr, runs: int, nested: bool) -> ClosedJaxpr:
        made = len(self.outcomes)
        try:
            return self._roll(jaxpr, runs, nested)
        except RewriteWarning:  # a filter made it an error
            raise
        except Exception as error:
            if not self.reports:  # only a report can tell the warning which loop it was
                self.reports = True
                return self._guarded(jaxpr, runs, nested)
            self.outcomes[made:] = [self._failure(jaxpr, self.outcomes[made:], error)]
            return jaxpr

    def _cost_model(self, graph: Graph, runs: int) -> CostModel:
        meshes = {kind.aval.sharding.mesh for kind in set(graph.types) if kind and kind.stackable}
        automatic = self.target.devices > 1 or any(mesh.auto_axes and mesh.size > 1 for mesh in meshes)
        return CostModel(
            costs_on(self.target.platform),
            self.options.optimize,
            runs,
            sharded=graph.has_shards and automatic,
            shares=self.analyses.demand.shares,
            folded=self.analyses.folding.folded,
        )

    def _in_bodies(self, jaxpr: ClosedJaxpr, runs: int) -> ClosedJaxpr:
        return map_calls(jaxpr, lambda eqn: self._inside(eqn, runs))

    def _in_emitted(self, jaxpr: ClosedJaxpr, runs: int) -> ClosedJaxpr:
        """As `_in_bodies`, but the bodies of the emitter's own loops are planned already."""

        def visit(eqn: JaxprEqn) -> JaxprEqn:
            if eqn.primitive is map_rows_p:
                return eqn.replace(params=eqn.params | {"jaxpr": self._in_emitted(eqn.params["jaxpr"], runs)})
            if is_emitted_loop(eqn):
                return map_bodies(eqn, lambda body: self._in_emitted(body, runs))
            return self._inside(eqn, runs)

        return map_calls(jaxpr, visit)

    def _inside(self, eqn: JaxprEqn, runs: int) -> JaxprEqn:
        if not call_of(eqn).rolls or is_settled(eqn):
            return eqn
        runs *= trips_of(eqn)

        def roll(body: ClosedJaxpr) -> ClosedJaxpr:
            if len(body.eqns) < FEWEST_REPEATS and count_equations(body) < FEWEST_REPEATS:
                return body
            if id(body.eqns) not in self.done:
                with _jax.context_of_bodies(eqn):
                    rolled = self._guarded(body, runs, nested=True)
                self.done[id(body.eqns)] = None if rolled is body else rolled, body
            rolled_before, original = self.done[id(body.eqns)]
            same_constants = all(new is old for new, old in zip(body.consts, original.consts))
            same_inputs = len(body.consts) == len(original.consts) and same_constants
            return rolled_before if rolled_before and same_inputs else body

        return map_bodies(eqn, roll)

    def _emit(self, jaxpr: ClosedJaxpr, planned: Planned) -> ClosedJaxpr:
        def rolled(*args: Any) -> list[Any]:
            results = emit_plan(planned.graph, planned.steps, planned.interner, *planned.constants, *args)
            return list(map(_jax.as_weak_as, results, jaxpr.out_avals))

        emitted = _jax.retrace(rolled, jaxpr, enclose_constants=False)
        # Tracing gives a literal no mesh, where in a `shard_map` it may have had one.
        results = [
            Literal(atom.val, aval) if type(atom) is Literal else atom
            for atom, aval in zip(emitted.jaxpr.outvars, jaxpr.out_avals)
        ]
        return ClosedJaxpr(emitted.jaxpr.replace(outvars=results), emitted.consts)

    def _failure(self, jaxpr: ClosedJaxpr, found: list[LoopOutcome], error: Exception) -> LoopOutcome:
        size = len(jaxpr.eqns)
        if largest := max(found, key=lambda outcome: outcome.equations_before, default=None):
            place, trips = largest.place, largest.trips
        else:
            place, trips = place_of(jaxpr.eqns[size // 2]) if size else UNKNOWN, 0
        kept_as_traced(place, error)
        return LoopOutcome(place, trips, "unrolled", PassFailed(error.with_traceback(None)), size, size)


# A program may have many marked parts, which are rewritten one by one.
_analysed: weakref.WeakKeyDictionary[ClosedJaxpr, dict[Target, _Analyses]] = weakref.WeakKeyDictionary()


def _analyse(jaxpr: ClosedJaxpr, target: Target) -> _Analyses:
    if target.program is None:
        return _Analyses(
            Shardings(jaxpr, target), Demand(jaxpr), Folding(jaxpr), Masks(jaxpr, target.platform)
        )
    known = _analysed.setdefault(target.program, {})
    if (key := dataclasses.replace(target, program=None)) not in known:
        known[key] = _analyse(target.program, key)
    return known[key]


def _may_repeat(jaxpr: ClosedJaxpr) -> bool:
    """What came from a tape only looks like repeats. A few equations beside it are not worth reading it."""
    if SETTLED not in scope_names(jaxpr):
        return may_repeat(jaxpr)
    rest = _jax.with_equations(jaxpr, list(itertools.filterfalse(is_settled, jaxpr.eqns)))
    return count_equations(rest) >= _FEWEST_BESIDE_A_TAPE and may_repeat(rest)


def _much_smaller(graph: Graph, jaxpr: ClosedJaxpr) -> bool:
    """Whether canonicalising alone was worth it, as when every iteration computes the same."""
    return len(jaxpr.eqns) > 100 and 4 * len(graph.nodes) < len(jaxpr.eqns)
