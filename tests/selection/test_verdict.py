import dataclasses
import functools

import numpy as np
import pytest
from scipy.special import expit

from benchmarks.false_safe import CUTS, Cut, allowed_safe
from benchmarks.verdict import outcomes, simulate
from fieldcut.selection.judging.comparison import compare
from fieldcut.selection.judging.difference import Difference, moments_of
from fieldcut.selection.judging.scored import Categories, Scored
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import judge
from tests.helpers import slow_but


@functools.cache
def loss_of(name):
    return CUTS[name].true_loss(300_000)


def changed(scored, change):
    return Scored(scored.labels, scored.weights, scored.full, [change(scores) for scores in scored.pruned])


def with_segments(scored, **columns):
    found = {name: np.unique(values.astype(str), return_inverse=True) for name, values in columns.items()}
    return dataclasses.replace(scored, segments={name: Categories(*pair) for name, pair in found.items()})


def shifted(scores, shift):
    return expit(np.log(scores / (1 - scores)) + shift)


@pytest.fixture(scope="module")
def harmless():
    return simulate(0, rows=60_000, loss=0, seed_deviation=0.0001)


def test_safe_is_rare_when_the_true_loss_equals_the_tolerance():
    assert outcomes(300, rows=3000, loss=0.001, seed_deviation=0.0003)["safe"] <= 0.025


def test_safe_is_usual_with_no_loss_and_ample_data():
    assert outcomes(20, rows=60_000, loss=0, seed_deviation=0.0001)["safe"] >= 0.8


@pytest.mark.parametrize("metric", ["auc", "ne"])
def test_a_large_loss_is_worse_and_no_loss_is_safe(metric, harmless):
    tolerance = Tolerance(0.002, metric)
    assert judge(simulate(0, rows=30_000, loss=0.02, seed_deviation=0.0001), tolerance).outcome == "worse"
    assert judge(harmless, tolerance).outcome == "safe"


def test_one_seed_cannot_be_safe(harmless):
    verdict = judge(Scored(harmless.labels, harmless.weights, harmless.full[:1], harmless.pruned[:1]), Tolerance())
    assert (verdict.outcome, verdict.needs) == ("inconclusive", {"seeds": 3})


def test_harmed_calibration_blocks_safe(harmless):
    verdict = judge(changed(harmless, lambda scores: shifted(scores, 0.3)), Tolerance())
    assert verdict.interval[0] > -0.001
    assert (verdict.outcome, verdict.blockers) == ("inconclusive", ["it harms calibration"])


@pytest.mark.parametrize("harm", [lambda scores: np.roll(scores, 1), lambda scores: shifted(scores, 0.8)])
def test_a_ruined_segment_blocks_safe(harm, harmless):
    country = np.where(np.arange(len(harmless.labels)) < 500, "small", "large")
    scored = changed(harmless, lambda scores: np.where(country == "small", harm(scores), scores))
    assert judge(scored, Tolerance(0.01, calibration=0.05)).outcome == "safe"
    verdict = judge(with_segments(scored, country=country), Tolerance(0.01, calibration=0.05))
    assert (verdict.outcome, verdict.blockers) == ("inconclusive", ["it harms country=small"])


def test_many_harmless_segments_block_nothing(harmless):
    assert judge(with_segments(harmless, city=np.arange(len(harmless.labels)) % 200), Tolerance()).outcome == "safe"


def test_repeating_rows_within_groups_does_not_narrow_the_interval():
    scored = simulate(1, rows=2000, loss=0.005, seed_deviation=0)
    rows = np.repeat(np.arange(2000), 9)
    repeated = scored.take(rows)
    grouped = Scored(repeated.labels, repeated.weights, repeated.full, repeated.pruned, groups=rows)
    error = compare(scored, "auc").sample_error
    assert compare(grouped, "auc").sample_error == pytest.approx(error)
    assert compare(repeated, "auc").sample_error == pytest.approx(error / 3, rel=0.01)


def test_the_rows_that_an_open_verdict_asks_for_settle_it():
    scored = simulate(4, rows=1500, loss=0, seed_deviation=0)
    verdict = judge(scored, Tolerance())
    assert verdict.outcome == "inconclusive"
    more = scored.take(np.tile(np.arange(1500), -(-verdict.needs["test_rows"] // 1500)))
    assert (
        compare(more, "auc").sample_margin() < abs(verdict.auc_delta + 0.001) < compare(scored, "auc").sample_margin()
    )


def test_test_rows_of_one_class_give_no_auc(harmless):
    verdict = judge(harmless.take(harmless.labels == 1), Tolerance())
    assert (verdict.outcome, verdict.auc_delta) == ("inconclusive", None)


@pytest.mark.parametrize("clicks", slow_but([300], [1, 30, 300, 1500]))
@pytest.mark.parametrize(
    "name", ["the same, with row weights", "the same, with tied scores", "the same, in whole groups"]
)
def test_a_loss_that_lies_in_rare_rows_is_seldom_missed(name, clicks):
    # Of 120 runs, a true share of 2.5% gives more than 7 once in a hundred times.
    assert 120 * allowed_safe(CUTS[name], loss_of(name), clicks, runs=120) <= 7


@pytest.mark.parametrize("clicks", [1, 28, 1000])
def test_a_few_clicks_are_never_safe_and_the_verdict_says_why(clicks):
    verdict = judge(Cut().draw(np.random.default_rng(0), clicks, seeds=3), Tolerance())
    assert verdict.outcome == "inconclusive" and "may miss a rare kind" in verdict.blockers[-1]
    assert 0.3 * verdict.needs["test_rows"] > 2000


def test_with_no_spread_the_bound_is_clopper_and_pearsons():
    low, _ = dataclasses.replace(Difference.of([0.0, 0.0], moments_of(np.zeros(5000))), unseen=1 / 5000).interval()
    assert 1 - 0.025 ** (1 / 5000) < -low < 1 - 0.015 ** (1 / 5000)


def test_scores_that_rank_nothing_are_never_safe(harmless):
    labels = np.random.default_rng(0).permutation(harmless.labels)
    verdict = judge(dataclasses.replace(harmless, labels=labels), Tolerance(0.01, calibration=1))
    assert (verdict.outcome, verdict.blockers) == (
        "inconclusive",
        ["the full model ranks these rows no better than chance"],
    )


def test_the_same_scores_on_both_sides_are_never_safe(harmless):
    verdict = judge(dataclasses.replace(harmless, pruned=harmless.full), Tolerance())
    assert verdict.outcome == "inconclusive" and "the same scores" in verdict.blockers[0]


@pytest.mark.parametrize(("kept", "outcome"), [(1, "safe"), (0, "inconclusive")])
def test_harm_to_the_ranking_within_groups_blocks_safe(kept, outcome):
    random = np.random.default_rng(0)
    user, within = random.integers(300, size=100_000), random.normal(0, 0.12, 100_000)
    base = random.normal(0, 2.5, 300)[user]
    labels = (random.logistic(size=len(user)) < base + within).astype(np.int8)
    full, pruned = (
        [expit(base + share * within + random.normal(0, 0.003, len(user))) for _ in range(3)] for share in (1, kept)
    )
    verdict = judge(Scored(labels, np.ones(len(user)), full, pruned, user, whole_groups=False), Tolerance())
    assert verdict.interval[0] > -0.001
    assert (verdict.outcome, ["within groups" in each for each in verdict.blockers]) == (outcome, [True] * (1 - kept))
