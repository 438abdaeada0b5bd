"""One model's metrics from sums of a bounded size, so that rows can come in parts and from many ranks."""

import functools
import math

import numpy as np

from fieldcut.selection.judging.metrics import Array, Ranking, entropy, group_aucs, row_losses

_CALIBRATION_BINS = 10
# Labels, scores, weights, and groups that are numbered from 0.
Rows = tuple[Array, Array, Array, Array | None]


class Tally:
    """Running sums of one model's metrics. `sample` holds some of the scores, with the least and the greatest.

    Each sampled score has a bin, and so has each gap between two. So AUC is exact if the sample holds all the scores,
    and otherwise off by at most about one over its size. Every group must come in one call of `add`.
    """

    def __init__(self, sample: Array) -> None:
        self._edges = np.unique(sample)
        self._deciles = np.quantile(sample, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
        self.least, self.greatest, self.deviation = float(sample.min()), float(sample.max()), float(sample.std())
        self._by_score = np.zeros((2, 2 * len(self._edges)))  # The weight of the clicks, and of the other rows.
        self._by_decile = np.zeros((3, _CALIBRATION_BINS))  # The weight, and the predicted and the observed clicks.
        self._loss = np.zeros(1)
        self._of_groups = np.zeros(2)  # The weighted AUCs of the groups that have one, and their weight.
        self.sums = [self._by_score, self._by_decile, self._loss, self._of_groups]

    @classmethod
    def of(cls, labels: Array, scores: Array, weights: Array, groups: Array | None = None) -> "Tally":
        tally = cls(scores)
        tally.add((labels, scores, weights, None if groups is None else np.unique(groups, return_inverse=True)[1]))
        return tally

    def add(self, rows: Rows) -> None:
        labels, scores, weights, groups = rows
        bins, deciles, clicks = self._bins(scores), np.searchsorted(self._deciles, scores), weights * labels
        for sums, values in zip(self._by_score, (clicks, weights - clicks), strict=True):
            sums += np.bincount(bins, values, len(sums))
        for sums, values in zip(self._by_decile, (weights, weights * scores, clicks), strict=True):
            sums += np.bincount(deciles, values, len(sums))
        self._loss += weights @ row_losses(labels, scores)
        if groups is not None:
            aucs, sizes, _ = group_aucs(labels, scores, weights, groups)
            self._of_groups += aucs @ sizes, sizes.sum()

    @property
    def has_both_classes(self) -> bool:
        return bool(self._by_score.any(axis=1).all())

    @functools.cached_property
    def values(self) -> dict[str, float]:
        """The metrics, once all rows are added. Those that the rows leave undefined are NaN.

        The calibration error is the gap between predicted and observed clicks, summed over the score deciles, as a
        share of the observed clicks.
        """
        (weight, predicted, observed), (aucs, sizes) = self._by_decile.sum(axis=1), self._of_groups
        values = dict.fromkeys(("auc", "ne", "click_ratio", "click_ratio_error", "calibration_error"), math.nan)
        values |= {"logloss": self._loss[0] / weight, "group_auc": aucs / sizes if sizes else math.nan}
        if self.has_both_classes:
            values |= {
                "auc": self._ranking.auc,
                "ne": values["logloss"] / entropy(observed / weight),
                "click_ratio": predicted / observed,
                "click_ratio_error": abs(predicted / observed - 1),
                "calibration_error": np.abs(self._gaps).sum() / observed,
            }
        return {name: float(value) for name, value in values.items()}

    def influence(self, metric: str, rows: Rows) -> Array:
        """A first-order term for each of these rows. Over all rows, their squares add up to the sampling variance."""
        (labels, scores, weights, groups), value = rows, self.values[metric]
        weight, _, observed = self._by_decile.sum(axis=1)
        match metric:
            case "auc":
                return self._ranking.influence(self._bins(scores), labels, weights)
            case "logloss" | "ne":
                scale = weight * (entropy(observed / weight) if metric == "ne" else 1)
                return weights / scale * (row_losses(labels, scores) - self.values["logloss"])
            case "group_auc":
                aucs, sizes, members = group_aucs(labels, scores, weights, np.asarray(groups))
                return np.bincount(members, (aucs - value) * sizes / self._of_groups[1], len(labels))
        by_decile = metric == "calibration_error"
        gaps = self._gaps[np.searchsorted(self._deciles, scores)] if by_decile else self._gaps.sum()
        return weights / observed * (np.sign(gaps) * (scores - labels) - value * labels)

    def summary(self, with_groups: bool) -> dict[str, float | None]:
        """The metrics that a result reports."""
        names = ["auc", "logloss", "ne", "click_ratio", "calibration_error", *["group_auc"] * with_groups]
        values = {"normalised_entropy" if name == "ne" else name: self.values[name] for name in names}
        return {name: None if math.isnan(value) else value for name, value in values.items()}

    def calibration(self) -> dict[str, list[float]]:
        """The click rates in each decile that has rows."""
        weights, predicted, observed = self._by_decile[:, self._by_decile[0] > 0]
        return {"predicted": (predicted / weights).tolist(), "observed": (observed / weights).tolist()}

    @property
    def _gaps(self) -> Array:
        return self._by_decile[1] - self._by_decile[2]

    @functools.cached_property
    def _ranking(self) -> Ranking:
        return Ranking(*self._by_score)

    def _bins(self, scores: Array) -> Array:
        # Searching in rising order stays in the cache, which pays for the sort.
        order, below = np.argsort(scores), np.empty(len(scores), np.intp)
        below[order] = np.searchsorted(self._edges, scores[order])
        return 2 * below + (self._edges[below] == scores)
