"""Where reroll steps in: after JAX has traced and transformed a program, and before it lowers it."""

import contextlib
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax import monitoring
from jax.extend.core import ClosedJaxpr

from reroll import _jax
from reroll._jax import differentiating, lowering
from reroll.errors import MemoryLimitError, RewriteWarning
from reroll.ir.collector import collecting_rarely
from reroll.ir.failure import give_up
from reroll.ir.source import place_of_function
from reroll.lowering.requests import asks_for_reroll, is_limited, smallest_limit
from reroll.options import REWRITE_EVENT, Mark, Options, Target, disabled

if TYPE_CHECKING:
    from reroll.verify.pending import PendingChecks


@dataclass(frozen=True)
class LoweredProgram:
    """What became of a program, for `reroll run --explain` and `--verify`."""

    name: str
    traced: ClosedJaxpr
    options: Options | None  # the whole program's; its parts may have their own
    lower: lowering.Lower  # lowers another program for the same call, without rewriting it
    is_asked: bool
    lowered: Any = None
    rewritten: ClosedJaxpr | None = None
    target: Target | None = None
    remarks: tuple[object, ...] = ()
    failure: Exception | None = None


# Each hears of every program that is lowered, and once more if XLA then refuses the rewritten one.
observers: list[Callable[[LoweredProgram], None]] = []


class _Rewritten(NamedTuple):
    program: ClosedJaxpr | None  # None for no change
    remarks: tuple[object, ...]
    checks: "PendingChecks"


# JAX keeps an executable for as long as the jaxpr that it lowered lives.
_rewrites: weakref.WeakKeyDictionary[ClosedJaxpr, dict[object, _Rewritten]]
_rewrites = weakref.WeakKeyDictionary()


@functools.cache
def install_hooks() -> None:
    lowering.before_lowering(_lower)
    differentiating.on_split(_resplit_for)
    differentiating.keep_only_inputs(is_limited)
    differentiating.keep_in_exports(is_limited)


def require_hooks_for(options: Options) -> None:
    """Refuse a limit that would be ignored."""
    if options.memory_limit is not None and not (
        lowering.REWRITING.is_on and differentiating.RESPLITTING.is_on
    ):
        raise MemoryLimitError(
            f"memory_limit cannot be met, since reroll does not fit JAX {jax.__version__}. "
            "Upgrade reroll, use an older JAX, or leave the limit out."
        )


def _resplit_for(name: str) -> differentiating.Resplit | None:
    if not isinstance(name, Mark):
        return None
    from reroll.lowering.residuals import resplit_for  # here, so that a start-up does not wait for the passes

    return resplit_for(name)


def _lower(jaxpr: ClosedJaxpr, name: str, target: Callable[[], Target], lower: lowering.Lower) -> object:
    options, wanted = name.options if isinstance(name, Mark) else None, False
    postpones = lowering.compiles_next(name) and not observers
    with lowering.REWRITING.guard():
        wanted = not disabled() and (options is not None or asks_for_reroll(jaxpr))
    if not wanted:
        lowered = lower(jaxpr)
        _tell(LoweredProgram(name, jaxpr, None, lower, is_asked=False, lowered=lowered))
        return lowered
    # A copy, since JAX keeps what is returned here for as long as `jaxpr` lives.
    traced = _jax.with_equations(jaxpr, jaxpr.eqns)

    def tell(**outcome: Any) -> None:
        _tell(LoweredProgram(name, traced, options, lower, is_asked=True, **outcome))

    def report(error: Exception) -> None:
        tell(failure=error)
        give_up(place_of_function(traced), error, smallest_limit(traced, options))

    with collecting_rarely():
        try:
            program, remarks, checks = _rewritten(jaxpr, traced, name, options, target(), postpones)
            if _could_exceed(program or traced, smallest_limit(traced, options), target):
                lower = functools.partial(lower, frugal=True)
            if program is not None:
                lowered = lowering.with_fallback(lower(program), lambda: lower(traced), report)
                if not checks.have_passed:
                    again = functools.partial(_lower, jaxpr, name, target, lower)
                    lowered = lowering.with_check(lowered, lambda: _all_pass(checks), again)
                tell(lowered=lowered, rewritten=program, target=target(), remarks=remarks)
                return lowered
            failure = None
        except (MemoryLimitError, RewriteWarning) as error:  # a filter may have made that warning an error
            tell(failure=error)
            raise
        except Exception as error:
            failure = error
        lowered = lower(jaxpr)  # if the fault is the program's, this raises it as JAX does
    if failure is None:
        tell(lowered=lowered, remarks=remarks)
    else:
        report(failure)
    return lowered


def _tell(program: LoweredProgram) -> None:
    for observe in observers:
        try:
            observe(program)
        except Exception as error:
            message = f"a bug in reroll leaves its report incomplete: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _could_exceed(program: ClosedJaxpr, limit: int | None, target: Callable[[], Target]) -> bool:
    """Whether the order in which XLA runs `program` may decide if it meets its limit."""
    if limit is None or target().platform != "cpu":
        return False
    from reroll.tiling.memory import total_bytes  # as late as `resplit_for`

    return total_bytes(program) > limit


def _all_pass(checks: "PendingChecks") -> bool:
    with collecting_rarely():
        return checks.all_pass()


def _rewritten(
    jaxpr: ClosedJaxpr, copy: ClosedJaxpr, name: str, options: Options | None, target: Target, postpones: bool
) -> _Rewritten:
    """If one of its postponed checks has failed, it is made again, so that the pass meets that failure."""
    from reroll.lowering.regions import rewrite_marked  # as late as `resplit_for`
    from reroll.verify.pending import PendingChecks, postponing

    known = _rewrites.setdefault(jaxpr, {})
    earlier = known.get((options, target))
    if earlier is not None and earlier.checks.all_pass():
        return earlier
    checks = PendingChecks()
    with _announced(name), postponing(checks if postpones and earlier is None else None):
        traced = lowering.as_lowered(copy)
        program, remarks = rewrite_marked(traced, options, target, reports=bool(observers))
    changed = None if program is traced else _jax.with_signature_of(program, jaxpr)
    known[options, target] = made = _Rewritten(changed, remarks if observers else (), checks)
    return made  # and not what another thread has put there since, whose checks may be pending


@contextlib.contextmanager
def _announced(name: str) -> Iterator[None]:
    """For the doctor and `reroll.bench`, in the form of JAX's own events."""
    start = time.time()
    monitoring.record_scalar(REWRITE_EVENT, start, fun_name=f"jit({name})")
    try:
        yield
    finally:
        monitoring.record_event_time_span(REWRITE_EVENT, start, time.time(), fun_name=f"jit({name})")
