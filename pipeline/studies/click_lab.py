"""Searches and trainings on one click data set, each done once and kept in the study's folder."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.derived import named_settings
from fieldcut.configs.jobs import StudyJob
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.configs.selection_settings import SelectionSettings
from fieldcut.pipeline.base.run_folder import RunFolder
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.search import search_fields
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.budget import Budget
from fieldcut.selection.curve import Search
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.tables import Cut

# Those that the budget alone stops. AL-1 and AL-3 rank as AutoField and AL-2 do.
_RIVALS = [name for name in SELECTORS if name not in ("al1", "al2", "al3")]


@dataclass(frozen=True)
class Choice:
    """A selector's cut for one budget and seed, and the seconds that its search took."""

    cut: Cut
    seed: int
    seconds: float


class ClickLab:
    """The searches and trainings that click studies share.

    `count` is the number of fields to keep where a study needs one, and `counts` where it needs several.
    """

    def __init__(self, job: StudyJob, dataset: Dataset, folder: RunFolder, world: World) -> None:
        if len(dataset.labels) > 1:
            raise FieldcutError("A study compares the AUC of one task. Give data.label one column.")
        if not all(dataset.splits["test"].tasks[0].class_weights()):
            raise FieldcutError("The test rows hold only one class, so their AUC is undefined. Use more rows.")
        self.job, self._dataset, self._folder = job, dataset, folder
        self.schema, self.costs, _ = plan_budget(dataset, job.budget, job.model)
        check_names(job.sharding, self.schema.configs())
        self.trials = Trials(dataset, job, world, [folder.location], keep_scores=False)
        self.seeds, self.everything = range(job.seed, job.seed + job.seeds), Cut(tuple(self.costs.fields))
        fields = len(self.costs.fields)
        self.count = min(job.budget.fields or -(-fields // 2), fields)
        doublings = [2**power for power in range(1, (fields - 1).bit_length())] or [1]
        self.counts = sorted({min(count, fields) for count in job.counts or doublings})

    def selectors(self, default: Sequence[str] = _RIVALS) -> dict[str, SelectionSettings]:
        return {words: named_settings("selection", words) for words in self.job.selectors or default}

    def record(self, cut: Cut, seed: int, model: ModelSettings | None = None) -> dict[str, Any]:
        model = model or self.job.model
        title = f"{model.name} on {len(cut.fields)} fields"
        return self.trials.of_model(model).get(self.schema.cut(cut), seed, title).record

    def aucs(self, choices: Sequence[Choice], split: str = "test") -> list[float]:
        return [self.record(choice.cut, choice.seed)[split]["auc"] for choice in choices]

    @property
    def full(self) -> list[Choice]:
        return [Choice(self.everything, seed, 0.0) for seed in self.seeds]

    def choices(self, selection: SelectionSettings, **limit: Any) -> list[Choice]:
        """A selector's cut for each seed, for a `fields` or a `memory` limit."""
        return [self.choice(selection, seed, **limit) for seed in self.seeds]

    def choice(self, selection: SelectionSettings, seed: int, **limit: Any) -> Choice:
        settings = dataclasses.replace(dataclasses.replace(self.job.budget, fields=None), **limit)
        budget = plan_budget(self._dataset, settings, self.job.model)[2]
        if budget.fits(self.costs.of()) and not getattr(selection, "threshold", None):
            return Choice(self.everything, seed, 0.0)
        stored = self._search(selection, seed, budget)
        # A ranking that ignores cost is the same under every budget, and must not be reordered by cost.
        search = dataclasses.replace(Search.from_plain(stored), rates=budget.rates(self.costs))
        return Choice(search.under(budget, self.costs).choose(budget, self.costs), seed, stored["seconds"])

    def _search(self, selection: SelectionSettings, seed: int, budget: Budget) -> dict[str, Any]:
        kind_of_cost = list(budget.rates(self.costs)) if SELECTORS[selection.name].weighs_cost else None
        name = f"searches/{digest(selection, seed, kind_of_cost)}.json"
        if (stored := self._folder.load(name)) is None:
            job = dataclasses.replace(self.job, selection=selection, seed=seed)
            stored = search_fields(self.trials, self.schema, self.costs, budget, job)
            self._folder.save(name, stored)
        return stored
