"""Weighted click metrics of rows that are held in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_EPSILON = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A figure, and first-order terms, one per row, whose squares add up to its sampling variance."""

    value: float
    influence: Array


class Ranking:
    """The AUC of rows that lie in bins of rising scores, from each bin's weight of either class.

    A pair within one bin counts as half.
    """

    def __init__(self, positive_at: Array, negative_at: Array) -> None:
        self._positives, self._negatives = positive_at.sum(), negative_at.sum()
        positive_at, negative_at = positive_at / self._positives, negative_at / self._negatives
        self._negatives_below = np.cumsum(negative_at) - negative_at / 2
        self._positives_above = 1 - np.cumsum(positive_at) + positive_at / 2
        self.auc = float(positive_at @ self._negatives_below)

    def influence(self, bins: Array, labels: Array, weights: Array) -> Array:
        """DeLong's, for any of the rows."""
        as_positive = labels / self._positives * (self._negatives_below[bins] - self.auc)
        return weights * (as_positive + (1 - labels) / self._negatives * (self._positives_above[bins] - self.auc))


def has_both_classes(labels: Array, weights: Array) -> bool:
    return bool(weights @ labels > 0 and weights @ (1 - labels) > 0)


def auc(labels: Array, scores: Array, weights: Array) -> Estimate:
    """Exact AUC, with ties counted as half. Labels may be probabilities."""
    _, tie = np.unique(scores, return_inverse=True)
    ranking = Ranking(np.bincount(tie, weights * labels), np.bincount(tie, weights * (1 - labels)))
    return Estimate(ranking.auc, ranking.influence(tie, labels, weights))


def expected_auc(scores: Any, chances: Any, weights: Any) -> float:
    """The AUC of tensors of scores against click probabilities; 0.5 if those allow only one class."""
    scores, chances, weights = (tensor.double().cpu().numpy() for tensor in (scores, chances, weights))
    return auc(chances, scores, weights).value if has_both_classes(chances, weights) else 0.5


def row_losses(labels: Array, scores: Array) -> Array:
    scores = scores.astype(np.float64)
    return -np.log(np.where(labels > 0, scores, 1 - scores).clip(_EPSILON))


def logloss(labels: Array, scores: Array, weights: Array) -> float:
    return float(np.average(row_losses(labels, scores), weights=weights))


def entropy(rate: float) -> float:
    return float(-rate * np.log(rate) - (1 - rate) * np.log1p(-rate))


def group_aucs(labels: Array, scores: Array, weights: Array, groups: Array) -> tuple[Array, Array, Array]:
    """For each group that holds both classes: its AUC, its weight, and one of its rows. Groups are numbered from 0."""
    # Two plain sorts take a third of the time of `lexsort`.
    order = np.argsort(scores)
    order = order[np.sort(groups[order].astype(np.int64) * len(order) + np.arange(len(order))) % len(order)]
    labels, scores, weights, groups = labels[order], scores[order], weights[order], groups[order]
    new_group = np.r_[True, groups[1:] != groups[:-1]]
    new_tie = new_group | np.r_[True, scores[1:] != scores[:-1]]
    tie, group_of_tie = np.cumsum(new_tie) - 1, (np.cumsum(new_group) - 1)[new_tie]
    positive_at, negative_at = np.bincount(tie, weights * labels), np.bincount(tie, weights * (1 - labels))
    positives, negatives = np.bincount(group_of_tie, positive_at), np.bincount(group_of_tie, negative_at)
    negatives_below = np.cumsum(negative_at) - negative_at / 2 - (np.cumsum(negatives) - negatives)[group_of_tie]
    pairs = positives * negatives
    mixed = pairs > 0
    aucs = np.bincount(group_of_tie, positive_at * negatives_below)[mixed] / pairs[mixed]
    return aucs, (positives + negatives)[mixed], order[new_group][mixed]
