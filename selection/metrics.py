"""Weighted click metrics. Those that a verdict needs also give each row's influence on the figure."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_EPSILON = 1e-12
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Estimate:
    """A figure, and first-order terms, one per row, whose squares add up to its sampling variance."""

    value: float
    influence: Array


def has_both_classes(labels: Array, weights: Array) -> bool:
    return bool(weights @ labels > 0 and weights @ (1 - labels) > 0)


def auc(labels: Array, scores: Array, weights: Array) -> Estimate:
    """Exact AUC, with ties counted as half. Labels may be probabilities. The influence is DeLong's."""
    _, tie = np.unique(scores, return_inverse=True)
    positive, negative = weights * labels, weights * (1 - labels)
    positive, negative = positive / positive.sum(), negative / negative.sum()
    positive_at, negative_at = np.bincount(tie, positive), np.bincount(tie, negative)
    negatives_below = (np.cumsum(negative_at) - negative_at / 2)[tie]
    positives_above = (1 - np.cumsum(positive_at) + positive_at / 2)[tie]
    value = float(positive @ negatives_below)
    return Estimate(value, positive * (negatives_below - value) + negative * (positives_above - value))


def expected_auc(scores: Any, chances: Any, weights: Any) -> float:
    """The AUC of tensors of scores against click probabilities; 0.5 if those allow only one class."""
    scores, chances, weights = (tensor.double().cpu().numpy() for tensor in (scores, chances, weights))
    return auc(chances, scores, weights).value if has_both_classes(chances, weights) else 0.5


def logloss(labels: Array, scores: Array, weights: Array) -> Estimate:
    scores = scores.astype(np.float64)
    losses = -np.log(np.where(labels > 0, scores, 1 - scores).clip(_EPSILON))
    value = float(np.average(losses, weights=weights))
    return Estimate(value, weights / weights.sum() * (losses - value))


def entropy(rate: float) -> float:
    return float(-rate * np.log(rate) - (1 - rate) * np.log1p(-rate))


def normalised_entropy(labels: Array, scores: Array, weights: Array) -> Estimate:
    """Log loss over that of always predicting these rows' click rate."""
    loss, base = logloss(labels, scores, weights), entropy(np.average(labels, weights=weights))
    return Estimate(loss.value / base, loss.influence / base)


def calibration_bins(scores: Array, bins: int = _CALIBRATION_BINS) -> Array:
    """The bin of each row, with about as many rows in each."""
    return np.searchsorted(np.quantile(scores, np.arange(1, bins) / bins), scores)


def calibration_error(labels: Array, scores: Array, weights: Array, bins: int = _CALIBRATION_BINS) -> Estimate:
    """The gap between predicted and observed clicks, summed over score bins, as a share of observed clicks."""
    bin_of, gaps = calibration_bins(scores, bins), weights * (scores - labels) / (weights @ labels)
    bin_gaps = np.bincount(bin_of, gaps)
    value = float(np.abs(bin_gaps).sum())
    return Estimate(value, np.sign(bin_gaps)[bin_of] * gaps - value * weights * labels / (weights @ labels))


def click_ratio_error(labels: Array, scores: Array, weights: Array) -> Estimate:
    """How far predicted over observed clicks lies from 1."""
    return calibration_error(labels, scores, weights, bins=1)


def group_auc(labels: Array, scores: Array, weights: Array, groups: Array) -> Estimate:
    """The mean AUC of the groups that hold both classes, each weighted by its rows; NaN if there is none.

    A group's influence stands on one of its rows.
    """
    order = np.lexsort((scores, groups))
    labels, scores, weights, groups = labels[order], scores[order], weights[order], groups[order]
    new_group = np.r_[True, groups[1:] != groups[:-1]]
    new_tie = new_group | np.r_[True, scores[1:] != scores[:-1]]
    tie, group_of_tie = np.cumsum(new_tie) - 1, (np.cumsum(new_group) - 1)[new_tie]
    positive_at, negative_at = np.bincount(tie, weights * labels), np.bincount(tie, weights * (1 - labels))
    positives, negatives = np.bincount(group_of_tie, positive_at), np.bincount(group_of_tie, negative_at)
    negatives_below = np.cumsum(negative_at) - negative_at / 2 - (np.cumsum(negatives) - negatives)[group_of_tie]
    pairs = positives * negatives
    mixed, influence = pairs > 0, np.zeros(len(labels))
    if not mixed.any():
        return Estimate(np.nan, influence)
    aucs, sizes = (
        np.bincount(group_of_tie, positive_at * negatives_below)[mixed] / pairs[mixed],
        (positives + negatives)[mixed],
    )
    value = float(np.average(aucs, weights=sizes))
    influence[order[new_group][mixed]] = (aucs - value) * sizes / sizes.sum()
    return Estimate(value, influence)


def summarise(labels: Array, scores: Array, weights: Array, groups: Array | None = None) -> dict[str, float | None]:
    """Every reported metric. Those that need both classes are None without them."""
    defined = has_both_classes(labels, weights)
    rate = float(np.average(labels, weights=weights))
    summary = {
        "auc": auc(labels, scores, weights).value if defined else None,
        "logloss": logloss(labels, scores, weights).value,
        "normalised_entropy": normalised_entropy(labels, scores, weights).value if defined else None,
        "click_ratio": float(np.average(scores, weights=weights)) / rate if defined else None,
        "calibration_error": calibration_error(labels, scores, weights).value if defined else None,
    }
    if groups is not None:
        within = group_auc(labels, scores, weights, groups).value
        summary["group_auc"] = None if np.isnan(within) else within
    return summary
