"""Whether a loop's body was traced once, and what stood in the way, in words."""

from collections.abc import Iterable

from reroll.capture.remarks import LoopRemarks, NotCaptured, Obstacle
from reroll.ir.source import Place
from reroll.provenance import is_library_file

_LONGEST_CODE = 50
_WORDS = {
    Obstacle.SHORT: "it is short enough to trace in full",
    Obstacle.OFF: "capture is off",
    Obstacle.UNSEEN: "it is no Python loop, or is in a function that the jitted one does not name",
    Obstacle.NO_SOURCE: "the source is missing, or differs from the running code",
    Obstacle.NO_HOOKS: "its function uses Numba, or has an expression of hundreds of terms",
    Obstacle.CONTEXT: "a transformation, a mesh, pdb or a debugging option around it needs every iteration",
    Obstacle.ITERABLE: "iterating may have an effect. Loop over a range, a list or an array",
    Obstacle.SYNTAX: "this kind of statement or expression is not captured",
    Obstacle.CALL: "this call is not known to be harmless. Move it out of the loop, or jit it",
    Obstacle.OBJECT: "this use of an object is not known to be harmless. Use arrays, numbers or containers",
    Obstacle.WRITE: "this write is not captured. Assign to a local variable, or append to a list",
    Obstacle.LIST: "a long list can only be appended to or filled, and read a few places back",
    Obstacle.OUTLIVES: "an object made in one iteration is used after it. Keep arrays, numbers or containers",
    Obstacle.CLOSURE: "a closure may read what the loop changes. Pass that as an argument",
    Obstacle.EFFECT: "it has an effect, or uses a mutable array",
    Obstacle.SHARDED: "it uses an array that is sharded over a mesh",
    Obstacle.PATHS: "too many iterations differ in a branch, a shape or a static value",
    Obstacle.TOO_BIG: "one iteration does or holds too much",
    Obstacle.RAISES: "an iteration raises or warns",
}


def obstacle_for(place: Place, remarks: LoopRemarks, is_on: bool = True) -> NotCaptured | None:
    """None if the loop at `place` was captured."""
    unknown = remarks.get(Place(place.file, 0)) or NotCaptured(Obstacle.UNSEEN if is_on else Obstacle.OFF)
    return remarks.get(place, unknown)


def describe_obstacle(place: Place, remark: NotCaptured) -> str:
    if remark.obstacle is Obstacle.UNSEEN and is_library_file(place.file):
        return "it is in a library"
    words = _WORDS[remark.obstacle] + (f" ({remark.detail})" if remark.detail else "")
    if remark.obstacle is Obstacle.SHORT or not remark.place:
        return words
    code = remark.code if len(remark.code) <= _LONGEST_CODE else remark.code[: _LONGEST_CODE - 3] + "..."
    return f"{remark.place}{f', `{code}`' if code else ''}: {words}"


def removable_obstacles(places: Iterable[Place | None], remarks: LoopRemarks) -> dict[Place, str]:
    """For each of these loops that a hook met and found long, what kept it from being captured."""
    found = ((place, remarks.get(place) or remarks.get(Place(place.file, 0))) for place in places if place)
    return {
        place: describe_obstacle(place, remark)
        for place, remark in found
        if remark and remark.obstacle is not Obstacle.SHORT
    }
