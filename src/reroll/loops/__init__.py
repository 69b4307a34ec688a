"""The loop pass: find repeats, choose a form for them, check it and emit it."""

from reroll.loops.roller import roll_loops, survey_loops

__all__ = ["roll_loops", "survey_loops"]
