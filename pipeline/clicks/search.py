"""Run a `FieldSearch` on a click learner."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fieldcut import FieldcutError
from fieldcut.configs.derived import named_settings
from fieldcut.configs.jobs import SearchJob
from fieldcut.configs.selection_settings import SelectionSettings
from fieldcut.pipeline.base.console import progress, say
from fieldcut.pipeline.base.storage import Location, digest, load_document
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import Holdout, probed_rows, search_rows
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.stream.batches import Batch
from fieldcut.pipeline.runtime import stopping
from fieldcut.pipeline.training.checkpoints import Checkpoints
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Search
from fieldcut.selection.own_loop import FieldSearch
from fieldcut.selection.rows import Groups, Rows
from fieldcut.selection.selector import Probe, Selector
from fieldcut.selection.wiring import Wiring

SEARCH = "search.json"
_MIN_STEPS, _MIN_COMPARED_ROWS = 100, 100


def search_key(dataset: Dataset, full: Schema) -> str:
    return digest(dataset.key, full.fingerprint)


def folds_left_by(runs: Sequence[Location], dataset: Dataset, full: Schema) -> list[int]:
    """For each run that searched these rows, how many folds have no row that it saw."""
    stored = [load_document(run / SEARCH) for run in runs if (run / SEARCH).exists()]
    return [
        each.get("folds", 1)
        for each in stored
        if each.get("data_key") == dataset.key or each["key"] == search_key(dataset, full)
    ]


def search_fields(
    trials: Trials, schema: Schema, costs: Costs, budget: Budget, job: SearchJob, rows: Dataset | None = None
) -> dict[str, Any]:
    """A `Search` as plain data, with what it took. By default it has as many epochs as an ordinary training had.

    `rows` has the splits to search, if they are not the trials' own.
    """
    settings, title = job.selection, "the search model" if job.selection.model else "the full model"
    if settings.model:
        trials = trials.of_model(named_settings("model", settings.model))
    training = trials.get(schema, job.seed, title).record["training"]
    trials = trials.of_data(rows, schema) if rows else trials
    learner = trials.learner(schema, job.seed)
    steps = max(_MIN_STEPS, round(training["epochs"] * learner.steps_per_epoch))
    if settings.epochs:
        steps = max(1, round(settings.epochs * learner.steps_per_epoch))
    started = time.perf_counter()
    hosted = start_search(learner, trials.valid, costs, budget, steps, settings, job.budget.metric == "gauc")
    counting = time.perf_counter() - started
    checkpoints = trials.store.checkpoints(f"search-{digest(settings, job.seed, list(budget.rates(costs)))}")
    search, seconds, stepping = run_search(learner, hosted, checkpoints)
    seconds += counting
    say(f"Searched with {settings.name}: {steps:,} steps, {seconds:.1f} s")
    about = {"selector": settings.name, "seconds": seconds, "training_seconds": training["seconds"]}
    about["step_time_ratio"] = training["rows_per_second"] * stepping / (steps * learner.batch_size)
    return about | dataclasses.asdict(search)


class _Wiring(Wiring):
    """Connects a search to a click learner.

    `groups` gives the group of each validation row from its key, if the search is within groups.
    """

    def __init__(self, learner: ClickLearner, groups: Callable[[torch.Tensor], Groups] | None) -> None:
        self._learner, self._groups = learner, groups

    def probe(self, batch: Batch) -> Probe:
        network = self._learner.network
        lookup = functools.partial(network.tables, rows=len(batch.labels))
        rows = dataclasses.replace(self.rows(batch), groups=self._groups(batch.row_keys) if self._groups else None)
        return Probe(rows, lookup, functools.partial(network.head, bf16=self._learner.bf16))

    def rows(self, batch: Batch) -> Rows:
        return Rows(batch.features, batch.labels, batch.weights, batch.row_keys)

    def connect(self, selector: Selector | None) -> None:
        self._learner.selector = selector


def start_search(
    learner: ClickLearner,
    valid: Holdout,
    costs: Costs,
    budget: Budget,
    steps: int,
    settings: SelectionSettings,
    within_groups: bool = False,
) -> FieldSearch:
    """Begin a search. The learner's steps pass through its gates from now on."""
    size, probed = max(learner.batch_size, 1024), probed_rows(len(valid))
    validation = valid.loader(learner.network).batches(size, stop=probed)
    skipped, seen = -(-probed // size), search_rows(len(valid))
    more = valid.loader(learner.network).batches(size, skipped=skipped, stop=seen) if skipped * size < seen else ()
    training = learner.plain_batches(steps * learner.batch_size)
    how = steps, budget, settings.name, learner.seed
    wiring = _Wiring(learner, _groups_of(valid, probed) if within_groups else None)
    return FieldSearch.wired(wiring, costs, validation, training, more, *how, **settings.options())


def _groups_of(valid: Holdout, probed: int) -> Callable[[torch.Tensor], Groups]:
    marked = valid.leading(probed)
    keys, (distinct, numbers) = valid.numbers[marked], np.unique(valid.groups[marked], return_inverse=True)
    if len(keys) - len(distinct) < _MIN_COMPARED_ROWS:
        raise FieldcutError(
            f"The search's {len(keys):,} validation rows lie in {len(distinct):,} groups, which leaves too little to "
            "rank within them. Use larger groups, data.split=group or budget.metric=auc."
        )
    return lambda own: Groups(own.new_tensor(numbers[np.searchsorted(keys, own.cpu().numpy())]), len(distinct))


def run_search(learner: ClickLearner, search: FieldSearch, checkpoints: Checkpoints) -> tuple[Search, float, float]:
    """The search, its seconds, and the part of them that was not spent on validation rows."""
    started, average, selector = time.perf_counter(), learner.weight_average(), search.selector
    stepping = 0.0
    if stored := checkpoints.restore(learner, average, []):
        selector.load_state_dict(stored["selector"])
        started, stepping = started - stored["seconds"], stored["stepping"]

    def state() -> dict[str, Any]:
        return {"selector": selector.state_dict(), "seconds": time.perf_counter() - started, "stepping": stepping}

    with progress("Searching", selector.steps - learner.step) as advance, stopping.deferred():
        resumed = time.perf_counter()
        for step, _ in learner.steps(selector.steps):
            average.after_step(step)
            stepping += time.perf_counter() - resumed
            search.step(learner.last_batch, functools.partial(average.applied, step))
            advance()
            checkpoints.after_step(learner, average, [], state)
            resumed = time.perf_counter()
    with average.applied(selector.steps):
        return search.finish().search, time.perf_counter() - started, stepping
