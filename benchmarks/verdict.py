"""How often the verdict says `safe`, on simulated models whose true difference in AUC is known."""

from collections import Counter

import numpy as np
from scipy.special import expit, ndtri

from fieldcut.selection.judging.scored import Scored
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import judge

_AUC, _CLICK_RATE = 0.78, 0.25


def simulate(seed, rows, loss, seed_deviation, seeds=3):
    """Scores are unit normals, shifted for clicks so that a model's true AUC is exactly the one it is given.

    All models share most of their noise, as retrained models do. Each seed's true AUC varies around its model's.
    """
    random = np.random.default_rng(seed)
    labels, shared = (random.random(rows) < _CLICK_RATE).astype(np.int8), random.normal(size=rows)

    def model(mean_auc):
        of_model = random.normal(size=rows)
        for true_auc in random.normal(mean_auc, seed_deviation, seeds):
            shift = np.sqrt(2) * ndtri(true_auc)
            noise = np.sqrt(0.995) * shared + np.sqrt(0.003) * of_model + np.sqrt(0.002) * random.normal(size=rows)
            yield expit(shift * (shift * labels + noise) - shift**2 / 2 + np.log(_CLICK_RATE / (1 - _CLICK_RATE)))

    return Scored(labels, np.ones(rows), list(model(_AUC)), list(model(_AUC - loss)))


def outcomes(runs, **setting):
    counts = Counter(judge(simulate(seed, **setting), Tolerance()).outcome for seed in range(runs))
    return {outcome: counts[outcome] / runs for outcome in ("safe", "inconclusive", "worse")}


if __name__ == "__main__":
    for runs, rows, loss, deviation, seeds in [
        (500, 40_000, 0.001, 0.0003, 3),
        (500, 40_000, 0.001, 0.002, 2),
        (200, 100_000, 0, 0.0001, 3),
        (200, 100_000, 0, 0.0003, 3),
        (200, 100_000, 0, 0.0003, 5),
    ]:
        found = outcomes(runs, rows=rows, loss=loss, seed_deviation=deviation, seeds=seeds)
        print(f"{runs} runs, {rows:,} rows, true loss {loss}, {seeds} seeds of deviation {deviation}: {found}")
