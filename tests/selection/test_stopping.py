"""Looks, folds, and the decision to go on."""

import dataclasses

import numpy as np
import pytest
from scipy.special import expit

from benchmarks.stopping import Counting, settled, with_seeds
from benchmarks.verdict import simulate
from fieldcut.selection.judging.comparison import compare
from fieldcut.selection.judging.looks import TAIL, most_trainings, plan_looks
from fieldcut.selection.judging.scored import Parts, Scored
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import judge


@pytest.mark.parametrize("folds", range(1, 11))
def test_the_looks_grow_and_spend_one_tail_together(folds):
    looks = plan_looks(None, folds)
    sizes = [look.folds * look.seeds for look in looks]
    assert sizes == sorted(set(sizes)) and sizes[0] == 3 and most_trainings(looks) <= 13 and looks[-1].folds == folds
    assert sum(look.level.seeds for look in looks) == pytest.approx(TAIL)
    assert sum({look.folds: look.level.rows for look in looks}.values()) == pytest.approx(TAIL)


@pytest.mark.parametrize(
    ("rows", "loss", "deviation", "outcome", "seeds"),
    [
        (60_000, 0.02, 0.0003, "worse", 3),
        (60_000, 0, 0.00003, "safe", 3),
        (60_000, 0, 0.0004, "safe", 10),
        (2000, 0, 0.00003, "inconclusive", 3),
    ],
    ids=["clearly worse", "clearly safe", "seeds are the limit", "rows are the limit"],
)
def test_seeds_are_added_only_while_they_keep_it_open(rows, loss, deviation, outcome, seeds):
    scored, taken = simulate(1, rows, loss, deviation, 10), []

    def first(look):
        taken.append(look.seeds)
        return dataclasses.replace(scored, full=scored.full[: look.seeds], pruned=scored.pruned[: look.seeds])

    assert (settled(first, 1, Tolerance()), taken[-1]) == (outcome, seeds)


@pytest.mark.slow
def test_stopping_early_seldom_gives_a_false_safe():
    # Of 200 runs, a true share of 2.5% gives more than 11 once in 200 times.
    assert sum(with_seeds(run, 20_000, 0.001, 0.002) == "safe" for run in range(200)) <= 11
    loss = Counting().true_loss()
    assert sum(Counting().outcome(run, 10, loss) == "safe" for run in range(200)) <= 11


def test_folds_are_compared_each_on_its_own_and_weighed_by_their_rows():
    scored, folds = simulate(0, 9000, 0.004, 0.001, 2), np.arange(9000) // 6000
    own = [compare(scored.take(folds == fold), "auc") for fold in (0, 1)]
    shifted = [scores / (1 + folds) for scores in scored.pruned]
    parts = Parts.of(dataclasses.replace(scored, pruned=shifted, folds=folds))
    whole = compare(parts, "auc")
    assert whole.delta == pytest.approx((2 * own[0].delta + own[1].delta) / 3)
    assert whole.sample_error == pytest.approx(np.hypot(2 * own[0].sample_error, own[1].sample_error) / 3, 1e-3)
    assert compare(dataclasses.replace(parts, inflation=2), "auc").sample_error == pytest.approx(
        2**0.5 * whole.sample_error
    )
    assert (whole.seeds, whole.freedom) == (4, 2)


def test_folds_that_disagree_are_not_safe_on_their_mean():
    of_folds = [simulate(fold, 20_000, loss, 0, 1) for fold, loss in enumerate([-0.004, 0.004, -0.004, 0.004, 0])]
    labels, full, pruned = (
        np.hstack([getattr(each, name) for each in of_folds]) for name in ("labels", "full", "pruned")
    )
    scored = Scored(labels, np.ones(len(labels)), list(full), list(pruned), folds=np.arange(len(labels)) // 20_000)
    verdict = judge(scored, Tolerance())
    assert abs(verdict.auc_delta) < 0.0005 and verdict.outcome == "inconclusive" and verdict.bound > 0.004


@pytest.mark.parametrize(("dropped", "by_auc", "by_gauc"), [("user", "worse", "safe"), ("item", "safe", "worse")])
def test_gauc_judges_only_the_order_within_groups(dropped, by_auc, by_gauc):
    random = np.random.default_rng(0)
    user = random.integers(300, size=30_000)
    effects = {"user": random.normal(0, 2.5, 300)[user], "item": random.normal(0, 0.25, len(user))}
    labels = (random.logistic(size=len(user)) < sum(effects.values())).astype(np.int8)
    full, pruned = (
        [expit(logits + random.normal(0, 0.003, len(user))) for _ in range(3)]
        for logits in (sum(effects.values()), sum(effects.values()) - effects[dropped])
    )
    scored = Scored(labels, np.ones(len(user)), full, pruned, user, whole_groups=False)
    assert judge(scored, Tolerance(0.01, "gauc", calibration=9)).outcome == by_gauc
    assert (judge(scored, Tolerance(0.01)).interval[0] > -0.01) == (by_auc == "safe")


def test_an_interval_that_cannot_be_trusted_gives_no_bound():
    scored = simulate(0, 3000, 0, 0.0001)
    verdict = judge(scored, Tolerance())
    assert verdict.bound == -verdict.interval[0]
    assert judge(scored, Tolerance(), doubts=["these rows chose the cut"]).bound is None
    assert judge(dataclasses.replace(scored, groups=np.zeros(3000, int)), Tolerance()).bound is None
