"""Each backend's costs and workarounds. The workarounds are applied last, to what the passes repeated."""

import enum
import functools

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from reroll.ir.bodies import map_bodies, map_calls
from reroll.ir.primitives import CALLS, is_compiled_apart
from reroll.ir.splice import ROLLED, SETTLED, TAPED, THREADED, Replacement, bind, splice, traced_for
from reroll.ir.survey import scope_names
from reroll.options import Job
from reroll.targets import cpu, gpu
from reroll.targets.costs import Costs, OutlineCosts, TileCosts

BACKENDS = {"cpu": cpu}  # each has the public names of `gpu`
_MARKS = frozenset({ROLLED, TAPED, SETTLED, THREADED})


class _Within(enum.IntEnum):
    """What the loop pass made of the code around an equation."""

    TRACED = 0
    ROLLED = 1
    FUSED = 2  # a rolled loop that is one kernel


def costs_on(platform: str) -> Costs:
    return BACKENDS.get(platform, gpu).COSTS


def outline_costs(platform: str) -> OutlineCosts | None:
    return BACKENDS.get(platform, gpu).OUTLINE_COSTS


def tile_costs(platform: str) -> TileCosts:
    return BACKENDS.get(platform, gpu).TILE_COSTS


def device_capacity(platform: str) -> float:
    """The total memory of a device. Free memory would differ between the processes of a job."""
    return BACKENDS.get(platform, gpu).capacity(platform)


def legalise(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, tuple[()]]:
    """`jaxpr` in the forms that are quick on its target, without the scopes that said where they apply."""
    backend = BACKENDS.get(job.target.platform, gpu)
    done: dict[tuple[int, _Within], tuple[ClosedJaxpr | None, ClosedJaxpr]] = {}  # None: unchanged

    def in_body(body: ClosedJaxpr, within: _Within) -> ClosedJaxpr:
        if (key := (id(body), within)) not in done:
            if within or not _MARKS.isdisjoint(scope_names(body)):
                new = splice(body, lambda eqn: replace(eqn, within))
            else:
                new = map_calls(body, lambda eqn: in_call(eqn, within))
            done[key] = None if new is body else new, body
        return done[key][0] or body

    @functools.cache
    def in_block(body: ClosedJaxpr) -> ClosedJaxpr:
        return splice(
            body,
            lambda eqn: traced_for(eqn, quicker) if (quicker := backend.workaround_in_block(eqn)) else eqn,
        )

    def in_call(eqn: JaxprEqn, within: _Within) -> JaxprEqn:
        if is_compiled_apart(eqn):
            return map_bodies(eqn, lambda body: in_body(in_block(body), _Within.TRACED))
        return map_bodies(eqn, lambda body: in_body(body, within))

    def replace(eqn: JaxprEqn, within: _Within) -> Replacement:
        scopes = eqn.source_info.name_stack.stack
        if marks := _MARKS.intersection([scope.name for scope in scopes]):
            names = source_info_util.NameStack(tuple(scope for scope in scopes if scope.name not in marks))
            eqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
            within = max(within, _Within.ROLLED)
        if within and (quicker := backend.workaround(eqn, THREADED in marks, job.target.devices)):
            return traced_for(eqn, quicker)
        if eqn.primitive not in CALLS:
            return eqn
        if marks and within < _Within.FUSED and job.target.devices == 1 and (fuse := backend.loop_fuser(eqn)):
            loop = map_bodies(eqn, lambda body: in_body(body, _Within.FUSED))
            return traced_for(loop, fuse(lambda *operands: bind(loop, operands)))
        return in_call(eqn, within)

    legal = in_body(jaxpr, _Within.TRACED)
    done.clear()  # these functions refer to each other, and would keep the program's arrays alive
    return legal, ()
