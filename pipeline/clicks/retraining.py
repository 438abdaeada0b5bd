"""Train the full and the pruned model over more and more seeds and folds, until the verdict is settled."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.folds import Folds
from fieldcut.pipeline.clicks.holdout import scored_over
from fieldcut.pipeline.clicks.results import judged, over_tasks
from fieldcut.pipeline.clicks.trials import Trials, Wanted
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.training.trial_store import Trial
from fieldcut.selection.judging.comparison import tally
from fieldcut.selection.judging.looks import Look
from fieldcut.selection.judging.stopping import goes_on
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import Verdict, judge

# Folds that shared a seed would share its luck.
_SEEDS_APART = 1000


def wanted(schema: Schema, full: Schema, seed: int, with_model: bool = False, note: str = "") -> Wanted:
    title = "the full model" if schema.fingerprint == full.fingerprint else f"a cut of {len(schema.fields)} fields"
    return Wanted(schema, seed, title + note, with_model)


@dataclass(frozen=True)
class Pairs:
    """One fold's trainings, seed by seed."""

    dataset: Dataset
    full: Sequence[Trial]
    pruned: Sequence[Trial]


@dataclass(frozen=True)
class Retraining:
    """The trainings behind one verdict. `trials` are those of the first fold."""

    trials: Trials
    folds: Folds
    full: Schema
    pruned: Schema
    tolerance: Tolerance
    seed: int
    spread: bool | None

    def settle(self, looks: Sequence[Look]) -> tuple[Pairs, dict[str, Any]]:
        """The first fold's trainings, and the `full`, `pruned` and `verdict` of `result.json`."""
        first = self._train(self.trials.dataset, 0, looks[0].seeds)
        result, verdicts = self._judge([first], looks[0])
        for now, then in itertools.pairwise(looks):
            if not goes_on(verdicts, self.tolerance, now, looks[-1]):
                break
            say(f"The verdict is still open. Going on to {then}.")
            datasets = [dataset for fold in range(then.folds) if (dataset := self.folds.dataset(fold))]
            if len(datasets) < then.folds:
                say("One of those folds would hold only one class, so the verdict stays as it is.")
                break
            trained = [self._train(dataset, fold, then.seeds) for fold, dataset in enumerate(datasets)]
            result, verdicts = self._judge(trained, then)
        result["verdict"]["looks"] = len(looks)
        return first, result

    def _train(self, dataset: Dataset, fold: int, seeds: int) -> Pairs:
        """Train both models in one fold. The first seed's pruned model is stored."""
        trials, full, pruned, first_seed = self.trials, self.full, self.pruned, self.seed + fold * _SEEDS_APART
        if fold:
            refitted = dataclasses.replace(dataset.schema, wide=full.wide)
            full, pruned = refitted.cut_like(full), refitted.cut_like(pruned)
            trials = trials.of_data(dataset, full)
        models = [
            wanted(each, full, seed, each is pruned and seed == self.seed, f", fold {fold + 1}" * bool(fold))
            for each in (pruned, full)
            for seed in range(first_seed, first_seed + seeds)
        ]
        trained = trials.get_all(models, self.spread)
        return Pairs(dataset, trained[seeds:], trained[:seeds])

    def _judge(self, folds: Sequence[Pairs], look: Look) -> tuple[dict[str, Any], list[Verdict]]:
        """One look's part of `result.json`, and the verdict of each task."""
        dataset, tolerance, results, verdicts = self.trials.dataset, self.tolerance, [], []
        scores = [
            (
                self.folds.test_rows(fold.dataset),
                [trial.test_scores for trial in fold.full],
                [trial.test_scores for trial in fold.pruned],
            )
            for fold in folds
        ]
        doubts = ["the test rows were also the validation rows that chose the cut"] * dataset.test_reused
        for task in range(len(dataset.labels)):
            parts = dataclasses.replace(scored_over(scores, task), inflation=self.folds.inflation(len(folds)))
            tallies = tally(parts)
            verdicts.append(judge(parts, tolerance, tallies, look.level, doubts))
            results.append(judged(parts, tallies, verdicts[-1]))
        return over_tasks(dataset.labels, results), verdicts
