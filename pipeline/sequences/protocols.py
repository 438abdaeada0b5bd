"""Which interactions are targets of training, validation and testing."""

from collections.abc import Sequence

import numpy as np

from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.sequences.timelines import Timelines

TRAIN, VALID, TEST = range(3)
_AUTHORS_KEPT, _AUTHORS_HISTORY = 5, 4
NAMES = {"leave_one_out": "leave-one-out", "authors": "the authors' split", "time": "a cut in time"}


def periods(timelines: Timelines, protocol: str, cuts: Sequence[float]) -> Array:
    """TRAIN, VALID or TEST for each interaction. `cuts` are the orders at which validation and testing begin."""
    if protocol == "time":
        return np.digitize(timelines.orders, cuts)
    # Only a like can be a target, so only likes are counted. A dislike belongs to the period of the like after it.
    before = np.r_[0, np.cumsum(timelines.liked)]
    lengths = np.diff(before[timelines.starts])[timelines.owners]
    left = (before[timelines.starts[1:]][timelines.owners] - before[:-1]).clip(1)
    # The authors keep five items in training, then take the test item, then the validation item.
    held_out = np.where(lengths > 2, 2, 0) if protocol == "leave_one_out" else (lengths - _AUTHORS_KEPT).clip(0, 2)
    return np.where(left <= held_out, TEST + 1 - left, TRAIN)


def targets(timelines: Timelines, of_periods: Array, period: int, settings: LogSettings) -> Array:
    """The places of all of a period's likes that have enough of a history."""
    least = settings.min_history or (_AUTHORS_HISTORY if settings.protocol == "authors" else 1)
    has_history = np.arange(len(of_periods)) - timelines.starts[timelines.owners] >= least
    return np.flatnonzero((of_periods == period) & timelines.liked & has_history)


def last_of_each_user(timelines: Timelines, places: Array) -> Array:
    return places[np.diff(timelines.owners[places], append=-1) != 0]
