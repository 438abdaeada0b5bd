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
    lengths = np.diff(timelines.starts)[timelines.owners]
    left = timelines.starts[1:][timelines.owners] - np.arange(len(lengths))
    # The authors keep five items in training, then take the test item, then the validation item.
    held_out = np.where(lengths > 2, 2, 0) if protocol == "leave_one_out" else (lengths - _AUTHORS_KEPT).clip(0, 2)
    return np.where(left <= held_out, TEST + 1 - left, TRAIN)


def targets(timelines: Timelines, of_periods: Array, period: int, settings: LogSettings) -> Array:
    """The places of a period's targets. Held out, a user has one per period: the last."""
    least = settings.min_history or (_AUTHORS_HISTORY if settings.protocol == "authors" else 1)
    owners = timelines.owners
    chosen = (of_periods == period) & (np.arange(len(owners)) - timelines.starts[owners] >= least)
    if period != TRAIN:
        chosen[:-1] &= (owners[1:] != owners[:-1]) | (of_periods[1:] != period)
    return np.flatnonzero(chosen)
