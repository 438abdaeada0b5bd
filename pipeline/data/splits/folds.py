"""Folds: other ways to split the same rows, each with test rows of its own. The first is the data's own split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldcut.configs.data_settings import SPLITS, DataSettings
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.splits.clock import Clock, choose_cuts
from fieldcut.pipeline.data.splits.split import Deal


@dataclass(frozen=True)
class Deals:
    """The ways in which folds and searches split the rows.

    `searches[n]` has the training and validation rows for a search that the first n + 1 `folds` are to judge.

    A search keeps about half of the training rows at the least, so there are fewer searches than folds.
    """

    folds: Sequence[Deal]
    searches: Sequence[Deal]


def deal_at_random(cuts: tuple[float, float], train_over_test: float, most: int) -> Deals:
    """Stretches of the training rows, and then the validation rows, swap places with the test rows in turn."""
    count = max(1, round(train_over_test))
    edges = (*np.linspace(0, cuts[0], count + 1)[1:-1].tolist(), *cuts)

    def deal(taken: range, taken_as: str | None, own_test: str) -> Deal:
        return Deal(edges, (*(taken_as if n in taken else "train" for n in range(count)), "valid", own_test))

    folds = [Deal(cuts, SPLITS), *(deal(range(n, n + 1), "test", "train") for n in range(min(count, most)))]
    folds.append(Deal(cuts, ("train", "test", "valid")))
    return Deals(folds[:most], [deal(range(held), None, "test") for held in range(min(count // 2 + 1, most))])


def deal_by_time(cuts: tuple[float, float], times: Array, clock: Clock, settings: DataSettings, most: int) -> Deals:
    """Folds with a rolling origin.

    Each fold ends where the test rows of the one before it begin, for as long as half the training rows remain.
    """
    folds, searches = [Deal(cuts, SPLITS)], [Deal(cuts, SPLITS)]
    while len(folds) < most:
        end = folds[-1].edges[1]
        left = float(np.mean(times < end))
        valid_share, test_share = settings.valid_share / left, settings.test_share / left
        if valid_share + test_share >= 1:
            break
        own = choose_cuts(times[times < end], clock, valid_share, test_share)
        # The shares come from a sample, and from whole days.
        if own is None or np.sum(times < own[0]) < 0.45 * np.sum(times < cuts[0]):
            break
        folds.append(Deal((*own, end), (*SPLITS, None)))
        searches.append(Deal((*own, cuts[1]), ("train", "valid", None, "test")))
    return Deals(folds, searches)
