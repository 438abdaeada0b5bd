"""With no budget: find the cheapest cut that should end `safe`, by retraining a few points of the curve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.tolerance import Tolerance

MAX_RETRAININGS = 3
_NEAR_MISS = 3
# The standard error of an estimate, as a share of it.
_DOUBT = 0.5
# The verdict's own quantile, and room for the luck of its rows, in standard errors.
_ERRORS = 3.2
# The shares of the tolerance that the margin stays between. So a cut that loses next to nothing always clears.
_LEAST_MARGIN, _MOST_MARGIN = 0.5, 0.9


@dataclass(frozen=True)
class Attempt:
    """A point of the curve, retrained. It cleared if `loss` plus `margin` is within the tolerance.

    `change` is what the retraining measured. `loss` weighs that against the search's estimate.
    """

    steps: int
    loss: float
    margin: float
    cleared: bool
    change: dict[str, Any]


def confirm_cut(
    estimates: Sequence[float],
    retrain: Callable[[int], Difference],
    tolerance: Tolerance,
    growth: float = 1.0,
    floor: float = 0.0,
) -> list[Attempt]:
    """Retrain points of the curve until one clears.

    `estimates` are the search's losses after each number of steps, from 0.

    `retrain` compares the cut after some steps with the full model, on rows that the search did not use. The verdict
    will have `growth` times as many, and a margin of `floor` at the least.
    """
    attempts: list[Attempt] = []
    good, bad, bias = 0, len(estimates), 0.0
    margin = _bounded(math.hypot(floor, 0.75 * tolerance.loss), tolerance)
    while len(attempts) < MAX_RETRAININGS:
        hopeful = [steps for steps in range(good + 1, bad) if estimates[steps] + bias + margin <= tolerance.loss]
        # The search's model cannot fully adapt to a loss, so a near miss is worth a spare retraining.
        if not hopeful and good + 1 < bad and estimates[good + 1] + bias <= _NEAR_MISS * tolerance.loss:
            hopeful = [good + 1]
        if not hopeful and (good or bad <= 1):
            break
        # After a miss, step well back: the neighbour of a failure is unlikely to pass.
        middle = max(good + 1, (good + bad) // 2)
        steps = max(hopeful, default=middle if attempts else 1)
        if attempts and not good:
            steps = min(steps, middle if len(attempts) > 1 else (middle + bad) // 2)
        difference = retrain(steps)
        loss = _likely_loss(estimates[steps], -tolerance.gain(difference.delta), difference)
        margin = _bounded(math.hypot(floor, _ERRORS * difference.sample_error / math.sqrt(growth)), tolerance)
        attempts.append(Attempt(steps, loss, margin, bool(loss + margin <= tolerance.loss), difference.plain()))
        good, bad = (steps, bad) if attempts[-1].cleared else (good, steps)
        bias = loss - estimates[steps]
    return attempts


def _likely_loss(estimate: float, measured: float, difference: Difference) -> float:
    """A point's loss, from the search's estimate and one retraining.

    On few rows, one retraining is far noisier than the estimate. Each counts by its precision.
    """
    doubt, reach = (_DOUBT * estimate) ** 2, difference.sample_margin()
    blend = estimate + (measured - estimate) * doubt / max(doubt + difference.sample_error**2, 1e-30)
    return min(max(blend, measured - reach), measured + reach)


def _bounded(margin: float, tolerance: Tolerance) -> float:
    return min(max(margin, _LEAST_MARGIN * tolerance.loss), _MOST_MARGIN * tolerance.loss)
