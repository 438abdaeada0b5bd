"""False `safe` for the whole procedure, with its stopping and its folds, when a cut truly loses the tolerance.

Usage: python -m benchmarks.stopping simulated|trained RUNS
"""

import dataclasses
import itertools
import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

from benchmarks.verdict import simulate
from fieldcut.selection.judging.looks import plan_looks
from fieldcut.selection.judging.metrics import auc
from fieldcut.selection.judging.scored import Parts, Scored
from fieldcut.selection.judging.stopping import goes_on
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import judge

_SIZES = {"strong": 20, "weak": 10, "noise": 300}
_TRUTH_ROWS = 100_000


def settled(parts_at, folds, tolerance):
    looks = plan_looks(None, folds)
    for look in looks:
        verdict = judge(parts_at(look), tolerance, level=look.level)
        if not goes_on([verdict], tolerance, look, looks[-1]):
            break
    return verdict.outcome


def with_seeds(run, rows, loss, deviation):
    """Seeds are added on one split."""
    scored = simulate(run, rows, loss, deviation, plan_looks(None, 1)[-1].seeds)

    def first(look):
        return dataclasses.replace(scored, full=scored.full[: look.seeds], pruned=scored.pruned[: look.seeds])

    return settled(first, 1, Tolerance())


def draw(random, rows, weak):
    """Ids, and labels that `strong` and `weak` decide."""
    ids, effects = {name: random.integers(size, size=rows) for name, size in _SIZES.items()}, np.random.default_rng(0)
    logit = effects.normal(0, 1, 20)[ids["strong"]] + effects.normal(0, weak, 10)[ids["weak"]]
    return ids | {"label": (random.logistic(size=rows) < logit - 0.5).astype(np.int8)}


@dataclasses.dataclass(frozen=True)
class Counting:
    """Each id's click rate in the training rows, added up. The cut drops `weak` and `noise`.

    So the two models differ by what they learned from the other folds' rows. A seed shakes each id's effect.
    """

    rows: int = 10_000
    weak: float = 0.6
    shake: float = 0.0

    def scores(self, random, trained, tested):
        effects = []
        for name, size in _SIZES.items():
            sums = np.bincount(trained[name], trained["label"] - trained["label"].mean(), size)
            own = 4 * sums / (np.bincount(trained[name], minlength=size) + 10) + random.normal(0, self.shake, size)
            effects.append(own[tested[name]])
        return expit(sum(effects) - 0.5), expit(effects[0] - 0.5)

    def true_loss(self, draws=200):
        random, losses = np.random.default_rng(1), []
        for _ in range(draws):
            trained, tested = draw(random, self.rows * 8 // 10, self.weak), draw(random, _TRUTH_ROWS, self.weak)
            both = self.scores(random, trained, tested)
            losses.append(np.subtract(*(auc(tested["label"], own, np.ones(_TRUTH_ROWS)).value for own in both)))
        return float(np.mean(losses))

    def outcome(self, run, folds, loss):
        random = np.random.default_rng([2, run])
        rows, tenth = draw(random, self.rows, self.weak), np.arange(self.rows) * 10 // self.rows

        def trained_in(fold):
            spare = 9 if fold < 9 else 0  # The validation rows.
            trained, tested = (
                {name: own[kept] for name, own in rows.items()}
                for kept in (~np.isin(tenth, [fold, spare]), tenth == fold)
            )
            return [self.scores(random, trained, tested) for _ in range(5)]

        scores = np.concatenate([trained_in(fold) for fold in range(folds)], axis=2)

        def parts_at(look):
            judged = np.sum(tenth < look.folds)
            full, pruned = (list(scores[: look.seeds, side, :judged]) for side in (0, 1))
            scored = Scored(rows["label"][:judged], np.ones(judged), full, pruned, folds=tenth[:judged])
            return dataclasses.replace(Parts.of(scored), inflation=min(1 + (look.folds - 1) / 8, 2))

        return settled(parts_at, folds, Tolerance(loss, calibration=1))


def show(title, outcomes):
    counts = Counter(outcomes)
    print(
        f"| {title} | {counts.total()} |",
        " | ".join(f"{counts[each] / counts.total():.1%}" for each in ("safe", "worse")),
        "|",
        flush=True,
    )


def simulated(runs):
    for deviation in (0, 0.0003, 0.002):
        show(f"Seeds of deviation {deviation}", (with_seeds(run, 30_000, 0.001, deviation) for run in range(runs)))
    for model in (Counting(), Counting(shake=0.15, weak=0.8)):
        loss = model.true_loss()
        for folds in (2, 5, 10):
            show(f"{model}, loss {loss:.4f}, {folds} folds", (model.outcome(run, folds, loss) for run in range(runs)))


def trained(runs, rows=4000, weak=0.5, truths=40):
    """Through `fieldcut compare`. The truth is the mean over other training sets, on many test rows."""
    from benchmarks.harness import WORLD
    from fieldcut.configs.compose import compose_job
    from fieldcut.pipeline.commands import compare

    compare.write_page, numbers = lambda *_: None, itertools.count()

    def verdict(sizes, *keys):
        with tempfile.TemporaryDirectory() as name:
            folder, random = Path(name), np.random.default_rng([3, next(numbers)])
            for key, size in sizes.items():
                pq.write_table(pa.table(draw(random, size, weak)), folder / f"{key}.parquet")
            keys += tuple(f"data.{key}={folder / key}.parquet" for key in sizes)
            keys += tuple(f"data.fields.{field}.kind=categorical" for field in _SIZES)
            keys += ("model.hidden=[16]", "train.epochs=2", "train.tensorboard=false", "budget.calibration_tolerance=1")
            keys += ("drop=[weak,noise]", "data.duplicates=allow", f"cache={folder}", f"out={folder / 'run'}")
            compare.run(compose_job("compare", keys), WORLD)
            return json.loads((folder / "run/result.json").read_text())["verdict"]

    sizes = {"train": rows * 8 // 10, "valid": rows // 10, "test": _TRUTH_ROWS}
    losses = [-verdict(sizes, "verdict.seeds=1")["auc_delta"] for _ in range(truths)]
    loss, error = statistics.fmean(losses), statistics.stdev(losses) / truths**0.5
    print(f"True loss {loss:.4f} ± {error:.4f}", flush=True)
    found = []
    for _ in range(runs):
        found.append(verdict({"path": rows}, f"budget.tolerance={loss}"))
        if len(found) % 20 == 0:
            show(
                f"Trained, by folds used {Counter(each['folds'] for each in found)}",
                (each["outcome"] for each in found),
            )


if __name__ == "__main__":
    {"simulated": simulated, "trained": trained}[sys.argv[1]](int(sys.argv[2]))
