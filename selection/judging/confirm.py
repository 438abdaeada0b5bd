"""With no budget: find the cheapest cut that clears the tolerance, by retraining a few points of the curve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fieldcut.selection.curve import Point
from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.tolerance import Tolerance

MAX_RETRAININGS = 3
_NEAR_MISS = 3


@dataclass(frozen=True)
class Attempt:
    """A point of the curve, retrained. It cleared if `loss` plus `margin` is within the tolerance."""

    steps: int
    loss: float
    margin: float
    cleared: bool


def confirm_cut(
    points: Sequence[Point],
    retrain: Callable[[Point], Difference],
    tolerance: Tolerance,
    entropy: float,
    test_share: float,
) -> list[Attempt]:
    """`retrain` compares a point with the full model on rows that the search did not use.

    `test_share` is the number of test rows over the number of those rows. `entropy` is that of the click rate.
    """
    estimates = [point.logloss_rise / entropy if tolerance.metric == "ne" else point.auc_loss for point in points]
    attempts: list[Attempt] = []
    good, bad, bias, margin = 0, len(points), 0.0, tolerance.loss / 2
    while len(attempts) < MAX_RETRAININGS:
        hopeful = [index for index in range(good + 1, bad) if estimates[index] + bias + margin <= tolerance.loss]
        # The search's model cannot fully adapt to a loss, so a near miss is worth a spare retraining.
        if not hopeful and good + 1 < bad and estimates[good + 1] + bias <= _NEAR_MISS * tolerance.loss:
            hopeful = [good + 1]
        if not hopeful and (good or bad <= 1):
            break
        # After a miss, step well back: the neighbour of a failure is unlikely to pass.
        middle = max(good + 1, (good + bad) // 2)
        index = max(hopeful, default=middle if attempts else 1)
        if attempts and not good:
            index = min(index, middle if len(attempts) > 1 else (middle + bad) // 2)
        difference = retrain(points[index])
        loss = -tolerance.gain(difference.delta)
        # Leave room for the interval that the test rows will give. A cut that loses nothing always clears.
        margin = min(max(difference.sample_margin() / math.sqrt(test_share), tolerance.loss / 2), tolerance.loss)
        attempts.append(Attempt(points[index].steps, loss, margin, loss + margin <= tolerance.loss))
        good, bad = (index, bad) if attempts[-1].cleared else (good, index)
        bias = loss - estimates[index]
    return attempts
