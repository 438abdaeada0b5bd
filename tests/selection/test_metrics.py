import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from fieldcut.selection.judging.tally import Tally


def sample(seed, rows=600):
    random = np.random.default_rng(seed)
    scores = random.uniform(0.05, 0.95, rows).round(1 + seed % 3)  # Heavily tied.
    return (random.random(rows) < scores).astype(np.int8), scores, random.exponential(size=rows)


@pytest.mark.parametrize("seed", range(9))
def test_metrics_match_scikit_learn_and_their_definitions(seed):
    labels, scores, weights = sample(seed)
    rate = np.average(labels, weights=weights)
    loss = log_loss(labels, scores, sample_weight=weights)
    bins = np.searchsorted(np.quantile(scores, np.linspace(0.1, 0.9, 9)), scores)
    gap = sum(abs(np.sum((weights * (scores - labels))[bins == index])) for index in range(10))
    assert Tally.of(labels, scores, weights).summary(False) == pytest.approx(
        {
            "auc": roc_auc_score(labels, scores, sample_weight=weights),
            "logloss": loss,
            "normalised_entropy": loss / log_loss(labels, np.full(len(labels), rate), sample_weight=weights),
            "click_ratio": (weights @ scores) / (weights @ labels),
            "calibration_error": gap / (weights @ labels),
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_group_auc_is_the_weighted_mean_over_groups_with_both_classes(seed):
    labels, scores, weights = sample(seed)
    groups = np.random.default_rng(seed + 99).integers(150, size=len(labels))
    mixed = [rows for rows in (groups == group for group in range(150)) if len(set(labels[rows])) == 2]
    aucs = [roc_auc_score(labels[rows], scores[rows], sample_weight=weights[rows]) for rows in mixed]
    expected = np.average(aucs, weights=[weights[rows].sum() for rows in mixed])
    assert Tally.of(labels, scores, weights, groups).values["group_auc"] == pytest.approx(expected)


def test_auc_of_one_class_is_undefined():
    summary = Tally.of(np.ones(5), np.linspace(0.1, 0.9, 5), np.ones(5), np.arange(5)).summary(True)
    assert (summary["auc"], summary["group_auc"]) == (None, None)


@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_influences_give_the_spread_over_fresh_samples(metric):
    samples = [sample(3 * seed + 2) for seed in range(400)]
    predicted = np.mean([np.linalg.norm(Tally.of(*rows).influence(metric, (*rows, None))) for rows in samples])
    assert predicted == pytest.approx(np.std([Tally.of(*rows).values[metric] for rows in samples]), rel=0.1)
