"""Trainings of next-item models on one log."""

import dataclasses
import statistics
from typing import Any

from fieldcut.configs.jobs import ManasJob
from fieldcut.configs.sequence_settings import ExpressionSettings, ManasSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location, digest
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.inspection import inspect_expressions
from fieldcut.pipeline.sequences.learner import SequenceLearner
from fieldcut.pipeline.sequences.log_dataset import LogDataset, prepare_log
from fieldcut.pipeline.sequences.ranking import METRICS, evaluate, evaluate_draws
from fieldcut.pipeline.training.fitting import Validation
from fieldcut.pipeline.training.model_store import save_model
from fieldcut.pipeline.training.trial_store import Trial, TrialStore

DRAWS = 20


def load_log(job: ManasJob, world: World, key: str | None = None) -> LogDataset:
    """`key` is the one by which the run folder knows this log, if that is not its own."""
    dataset = prepare_log(job.data, job.model.history, job.train.loss == "pairwise", Cache(job.cache), world)
    return dataclasses.replace(dataset, key=key or dataset.key)


def sequence_trial(
    dataset: LogDataset, job: ManasJob, store: TrialStore, title: str, world: World, with_model: bool = False
) -> Trial:
    key = digest(dataset.key, job.model, job.train, job.seed)
    return store.get(key, with_model, lambda place: _train(dataset, job, store, title, world, place, with_model))


def _train(
    dataset: LogDataset, job: ManasJob, store: TrialStore, title: str, world: World, place: Location, with_model: bool
) -> dict[str, Any]:
    learner = SequenceLearner(dataset, job, job.seed, world)
    network, (valid, test) = (
        learner.network,
        (dataset.lanes(split, world, learner.network.table_bytes) for split in ("valid", "test")),
    )
    among, _, metric = job.train.select_on.partition("/")

    def validate() -> Validation:
        found = evaluate(network, valid, job.train.validation_rows, full=among == "full")
        flat = {f"{group}/{name}": value for group, values in found.items() for name, value in values.items()}
        return Validation(-found[among][metric], f"validation {metric.upper()} {found[among][metric]:.4f}", flat)

    training = store.fit(learner, validate, title, place)
    learner.reseed(-1)
    best = max(training["history"], key=lambda point: point[job.train.select_on])
    record: dict[str, Any] = {
        "valid": {key: value for key, value in best.items() if key != "epoch"},
        "test": evaluate(network, test),
        "training": training,
    }
    if isinstance(job.model, ManasSettings):
        draws = evaluate_draws(network, test, DRAWS)
        record["test"]["sampled_architectures"] = {"draws": DRAWS} | {
            name: {key: summary(draw[name] for draw in draws) for key, summary in _SUMMARIES.items()}
            for name in METRICS
        }
    if isinstance(job.model, ExpressionSettings):
        record["expressions"] = inspect_expressions(network, valid)
    if with_model:
        about = {"command": "manas", "reading": dataset.reading, "item_type": dataset.item_type}
        save_model(network, about, place / "model")
    say(
        f"Trained {title}: validation {metric.upper()} {best[job.train.select_on]:.4f} ({among} ranking), "
        f"{training['epochs']:.1f} epochs, {training['seconds']:.1f} s"
    )
    return record


_SUMMARIES: dict[str, Any] = {"mean": statistics.fmean, "deviation": statistics.stdev}
