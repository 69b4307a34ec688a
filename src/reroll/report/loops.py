"""The loop pass's remarks, in words."""

from dataclasses import dataclass
from typing import Literal

from reroll.ir.failure import why_kept
from reroll.ir.source import Place
from reroll.loops import remarks
from reroll.loops.remarks import LoopForm, LoopOutcome, Reason, Remark

_FORMS = {"scan": "a scan", "reduce": "a reduction", "batch": "one batched operation"}
_REASONS = {
    Reason.TOO_SHORT: "too short for rolling to save compile time",
    Reason.SMALL_PART: "too small a part of the program for rolling to save compile time",
    Reason.IRREGULAR: "its iterations differ in their operations, shapes or static parameters. "
    "Pass what varies as an array",
    Reason.UNUSED: "dropped, since nothing uses its results",
    Reason.LOOP_INVARIANT: "computed once, since every iteration does the same",
    Reason.ALONG_SHARDS: "it runs along an axis that may be sharded, so rolling could add communication. "
    "Shard another axis",
    Reason.MAY_BE_SHARDED: "stacking arrays that may be sharded differently could add communication. "
    "Hold them with reroll.pack",
    Reason.OPERANDS_DIFFER: "its operands come from iterations that differ, "
    "and storing each would be slower to compile",
    Reason.FRAGMENTED: "only pieces of it repeat exactly, and passing values between them and the rest "
    "would cost what rolling saves",
    Reason.SLOW_TO_STACK: "stacking its separate arrays would take as long to compile as it does. "
    "Hold them with reroll.pack",
    Reason.PARTLY_USED: "only a part of its result is used, and rolled it would compute all. "
    "Slice before the loop",
    Reason.FOLDS_AWAY: "unrolled, XLA skips work on a broadcast, or on the unused side of a where. "
    "Broadcast after the loop, or use lax.cond",
    Reason.OVER_MEMORY_LIMIT: "rolled, the program would not meet memory_limit",
    Reason.CONSTANTS_TOO_LARGE: "its table of constants would exceed jax_allowed_constants_max_bytes",
}


@dataclass(frozen=True)
class LoopDecision:
    place: Place  # the `for` line
    trips: int
    form: LoopForm | Literal["outlined"]
    reason: str
    equations_before: int
    equations_after: int
    captured: bool = False  # its body was traced once for each path through it
    not_captured: str = ""  # why not


def describe_loop(loop: LoopOutcome) -> LoopDecision:
    reason = _words(loop.remark, loop.form)
    if loop.outer:
        reason += f" (trips include those of the loop at {loop.outer})"
    return LoopDecision(
        loop.place, loop.trips, loop.form, reason, loop.equations_before, loop.equations_after
    )


def _words(remark: Remark, form: LoopForm) -> str:
    match remark:
        case remarks.Rerolled(unroll, partly_batched, trade, rest, padded):
            words = _FORMS[form] + (f", unrolled {unroll} times" if unroll > 1 else "")
            words += ", with its independent part batched" if partly_batched else ""
            words += f"; {_padding(padded)}" if padded else ""
            words += f"; {_words(trade, form)}" if trade else ""
            return f"in part {words}. The rest stays unrolled: {_words(rest, form)}" if rest else words
        case remarks.Trade(slowdown, saved):
            return f"may run {slowdown:.2f}x as long, to save about {saved:.2g} s of compiling"
        case remarks.TooSlow(slowdown, many_arrays):
            pack, insist = "Hold its separate arrays with reroll.pack", 'Use optimize="compile" to insist'
            return f"rolled, it would run about {slowdown:.2f}x as long. {pack if many_arrays else insist}"
        case remarks.CopiesTooMuch(nbytes, leaves):
            words = f"it would copy {nbytes / 1e6:.0f} MB of separate arrays"
            return f"{words}. Hold them with reroll.pack" if leaves else f"{words} that the program makes"
        case remarks.ParameterDiffers(primitive, parameter):
            return f"its iterations differ in the static `{parameter}` of a `{primitive}`"
        case remarks.ShapesDiffer(variable, first, second, appends, obstacle):
            what, growth = f"`{variable}`" if variable else "a value", second.nbytes - first.nbytes
            verb = "grows" if growth > 0 else "shrinks" if growth < 0 else "changes"
            old, new = (kind.aval.str_short(short_dtypes=True) for kind in (first, second))
            words = f"{what} {verb} from {old} to {new}"
            why_not = f". {_padding(obstacle)}" if obstacle else ""
            if appends and growth > 0:
                return f"{words}{why_not}. Allocate it whole and fill it with .at[i].set"
            return f"{words}, and a rolled loop needs one shape{why_not}"
        case remarks.PassFailed(error):
            return why_kept(error)
    return _REASONS[remark]


def _padding(remark: remarks.Padded | remarks.NoPaddingRule | remarks.PaddingLoses) -> str:
    if isinstance(remark, remarks.NoPaddingRule):
        return f"Its `{remark.primitive}` cannot be padded"
    waste = f"{remark.waste:.1f}x the elements"
    if isinstance(remark, remarks.Padded):
        if remark.joined:
            return "its groups are joined end to end, with segment reductions"
        sizes = "one size" if remark.buckets == 1 else f"{remark.buckets} sizes"
        return f"padded to {sizes} and masked, on {waste}"
    if remark.slowdown:
        slower = f"Padded to {waste}, it would run about {remark.slowdown:.2f}x as long"
        return f'{slower}. Use optimize="compile" to insist'
    if remark.nbytes:
        return f"Padded to {waste}, it would hold {remark.nbytes / 1e6:.0f} MB more"
    return f"Padding it to {waste} would not save compile time"
