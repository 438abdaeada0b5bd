"""Host a selector in the training loop."""

import dataclasses
import functools
import time
from contextlib import nullcontext
from typing import Any

from fieldcut.configs.derived import named_settings
from fieldcut.configs.jobs import SearchJob
from fieldcut.pipeline.base.console import progress, say
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.holdout import Holdout, search_rows
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.training.checkpoints import Checkpoints
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Search
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.selector import Probe, Selector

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
    device = learner.network.world.device
    selector = SELECTORS[settings.name](costs, budget, steps, job.seed, device, **settings.options())
    checkpoints = trials.store.checkpoints(f"search-{digest(settings, job.seed, list(selector.rates))}")
    search, seconds, stepping = run_search(learner, trials.valid, selector, checkpoints)
    say(f"Searched with {settings.name}: {steps:,} steps, {seconds:.1f} s")
    about = {"selector": settings.name, "seconds": seconds, "training_seconds": training["seconds"]}
    about["step_time_ratio"] = training["rows_per_second"] * stepping / (steps * learner.batch_size)
    return about | dataclasses.asdict(search)


def make_probes(learner: ClickLearner, valid: Holdout) -> list[Probe]:
    network = learner.network
    return [
        Probe(
            batch.features,
            batch.labels,
            batch.weights,
            functools.partial(network.tables, rows=len(batch.labels)),
            functools.partial(network.head, bf16=learner.bf16),
            batch.row_keys,
        )
        for batch in valid.loader(network).batches(max(learner.batch_size, 1024), stop=search_rows(len(valid)))
    ]


def run_search(
    learner: ClickLearner, valid: Holdout, selector: Selector, checkpoints: Checkpoints
) -> tuple[Search, float, float]:
    """The search, its seconds, and the part of them that was not spent on validation rows."""
    started, average = time.perf_counter(), learner.weight_average()
    stepping = 0.0
    if stored := checkpoints.restore(learner, average, []):
        selector.load_state_dict(stored["selector"])
        started, stepping = started - stored["seconds"], stored["stepping"]
    probes = make_probes(learner, valid)

    def state() -> dict[str, Any]:
        return {"selector": selector.state_dict(), "seconds": time.perf_counter() - started, "stepping": stepping}

    with progress("Searching", selector.steps - learner.step) as advance, checkpoints.guarding():
        resumed = time.perf_counter()
        for step, _ in learner.steps(selector.steps, selector):
            average.after_step(step)
            stepping += time.perf_counter() - resumed
            with average.applied(step) if selector.wants_averaged_weights else nullcontext():
                selector.after_step(probes)
            advance()
            checkpoints.after_step(learner, average, [], state)
            resumed = time.perf_counter()
    with average.applied(selector.steps):
        return selector.finish(probes), time.perf_counter() - started, stepping
