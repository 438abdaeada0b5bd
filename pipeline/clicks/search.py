"""Run a `FieldSearch` on a click learner."""

import dataclasses
import functools
import time
from typing import Any

from fieldcut.configs.derived import named_settings
from fieldcut.configs.jobs import SearchJob
from fieldcut.configs.selection_settings import SelectionSettings
from fieldcut.pipeline.base.console import progress, say
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.holdout import Holdout, probed_rows, search_rows
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.stream.batches import Batch
from fieldcut.pipeline.training.checkpoints import Checkpoints
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Search
from fieldcut.selection.own_loop import FieldSearch
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe, Selector
from fieldcut.selection.wiring import Wiring

_MIN_STEPS = 100


def search_fields(trials: Trials, schema: Schema, costs: Costs, budget: Budget, job: SearchJob) -> dict[str, Any]:
    """A `Search` as plain data, with what it took. By default it is as long as an ordinary training was."""
    settings = job.selection
    if settings.model:
        trials = trials.of_model(named_settings("model", settings.model))
    training = trials.get(schema, job.seed, "the search model" if settings.model else "the full model").record[
        "training"
    ]
    learner = trials.learner(schema, job.seed)
    steps = max(_MIN_STEPS, training["steps"])
    if settings.epochs:
        steps = max(1, round(settings.epochs * learner.steps_per_epoch))
    started = time.perf_counter()
    hosted = start_search(learner, trials.valid, costs, budget, steps, settings)
    counting = time.perf_counter() - started
    checkpoints = trials.store.checkpoints(f"search-{digest(settings, job.seed, list(budget.rates(costs)))}")
    search, seconds, stepping = run_search(learner, hosted, checkpoints)
    seconds += counting
    say(f"Searched with {settings.name}: {steps:,} steps, {seconds:.1f} s")
    about = {"selector": settings.name, "seconds": seconds, "training_seconds": training["seconds"]}
    about["step_time_ratio"] = training["rows_per_second"] * stepping / (steps * learner.batch_size)
    return about | dataclasses.asdict(search)


class _Wiring(Wiring):
    def __init__(self, learner: ClickLearner) -> None:
        self._learner = learner

    def probe(self, batch: Batch) -> Probe:
        network = self._learner.network
        lookup = functools.partial(network.tables, rows=len(batch.labels))
        return Probe(self.rows(batch), lookup, functools.partial(network.head, bf16=self._learner.bf16))

    def rows(self, batch: Batch) -> Rows:
        return Rows(batch.features, batch.labels, batch.weights, batch.row_keys)

    def connect(self, selector: Selector | None) -> None:
        self._learner.selector = selector


def start_search(
    learner: ClickLearner, valid: Holdout, costs: Costs, budget: Budget, steps: int, settings: SelectionSettings
) -> FieldSearch:
    """The learner's steps pass through its gates from now on."""
    size, probed = max(learner.batch_size, 1024), probed_rows(len(valid))
    validation = valid.loader(learner.network).batches(size, stop=probed)
    skipped, seen = -(-probed // size), search_rows(len(valid))
    more = valid.loader(learner.network).batches(size, skipped=skipped, stop=seen) if skipped * size < seen else ()
    training = learner.plain_batches(steps * learner.batch_size)
    how = steps, budget, settings.name, learner.seed
    return FieldSearch.wired(_Wiring(learner), costs, validation, training, more, *how, **settings.options())


def run_search(learner: ClickLearner, search: FieldSearch, checkpoints: Checkpoints) -> tuple[Search, float, float]:
    """The search, its seconds, and the part of them that was not spent on validation rows."""
    started, average, selector = time.perf_counter(), learner.weight_average(), search.selector
    stepping = 0.0
    if stored := checkpoints.restore(learner, average, []):
        selector.load_state_dict(stored["selector"])
        started, stepping = started - stored["seconds"], stored["stepping"]

    def state() -> dict[str, Any]:
        return {"selector": selector.state_dict(), "seconds": time.perf_counter() - started, "stepping": stepping}

    with progress("Searching", selector.steps - learner.step) as advance, checkpoints.guarding():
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
