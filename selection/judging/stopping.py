"""Whether another look is worth its trainings."""

import dataclasses
import math
from collections.abc import Sequence

from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.looks import Look
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import Verdict

# How far the delta may yet move, in standard deviations of that move.
_HOPE = 1.5


def goes_on(verdicts: Sequence[Verdict], tolerance: Tolerance, now: Look, last: Look) -> bool:
    """Whether to take another look.

    `verdicts` are those of all the tasks. More trainings cannot mend an interval that gives no bound.
    """
    if any(verdict.outcome == "worse" for verdict in verdicts):
        return False
    trusted = (verdict.deciding for verdict in verdicts if verdict.deciding and verdict.bound is not None)
    return any(_could_settle(difference, tolerance, now, last) for difference in trusted)


def _could_settle(difference: Difference, tolerance: Tolerance, now: Look, last: Look) -> bool:
    """Whether its interval holds the boundary, and has a fair chance to leave it by the `last` look."""
    final = difference.with_more(last.folds / now.folds, last.folds * last.seeds).at(last.level)
    before, after = (each.sample_error**2 + each.seed_error**2 for each in (difference, final))
    move = _HOPE * math.sqrt(max(before - after, 0))
    outcomes = (dataclasses.replace(final, delta=final.delta + shift).interval() for shift in (-move, move))
    return tolerance.lies_within(difference.interval()) and not all(map(tolerance.lies_within, outcomes))
