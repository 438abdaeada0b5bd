"""Trainings of next-item models on one log."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

from fieldcut.configs.checks import added_values
from fieldcut.configs.jobs import ManasJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location, digest
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.inspection import inspect_expressions
from fieldcut.pipeline.sequences.learner import SequenceLearner
from fieldcut.pipeline.sequences.log_dataset import LogDataset, prepare_log
from fieldcut.pipeline.sequences.network import SequenceNetwork
from fieldcut.pipeline.sequences.pair_counts import PairCounts
from fieldcut.pipeline.sequences.ranking import METRICS, Metrics, evaluate, evaluate_draws, evaluate_weights
from fieldcut.pipeline.sequences.windows import LATER_TRAINING
from fieldcut.pipeline.training.fitting import Validation
from fieldcut.pipeline.training.model_store import save_model
from fieldcut.pipeline.training.trial_store import Trial, TrialStore

DRAWS = 20
# The validation rows pick one of these for the pair counts, against a score that is the log of a chance.
_COUNT_WEIGHTS = (0, 1, 2, 3, 4.5, 7, 10, 20, 50)
# Validation ranks about this many items in all, so a large catalogue gets fewer rows.
_RANKED_AT_MOST, _FEWEST_VALIDATION_ROWS = 2**32, 4096
_SUMMARIES: dict[str, Any] = {"mean": statistics.fmean, "deviation": statistics.stdev}


def load_log(job: ManasJob, world: World, key: str | None = None) -> LogDataset:
    """Prepare a job's log. `key` is the one by which the run folder knows this log, if that is not its own."""
    dataset = prepare_log(job.data, job.model.history, job.train.loss == "pairwise", Cache(job.cache), world)
    return dataclasses.replace(dataset, key=key or dataset.key)


def sequence_trial(
    dataset: LogDataset, job: ManasJob, store: TrialStore, title: str, world: World, with_model: bool = False
) -> Trial:
    return store.get(
        _key(dataset, job), with_model, lambda place: _train(dataset, job, store, title, world, place, with_model)
    )


def refit_trial(
    dataset: LogDataset, job: ManasJob, store: TrialStore, world: World, judged: Mapping[str, Any], periods: int
) -> Trial:
    """A training from the start that also learns the targets of later `periods`, as `LogDataset.refitted` has them.

    No rows are left to choose on, so its epochs and its weight of the counts are those of the `judged` training.
    With all the periods there is nothing to test on either, and the model is stored.
    """
    is_served, dataset = periods == len(LATER_TRAINING), dataset.refitted(periods)
    best = max(judged["training"]["history"], key=lambda point: point[job.train.select_on])
    job = dataclasses.replace(job, train=dataclasses.replace(job.train, epochs=math.ceil(best["epoch"])))
    title = f"{job.model.name} on {'all the items' if is_served else 'the validation items too'}"

    def train(place: Location) -> dict[str, Any]:
        learner = SequenceLearner(dataset, job, job.seed, world)
        # The later the step, the better it counts.
        training, network = store.fit(learner, lambda: Validation(-learner.step, "", {}), title, place), learner.network
        if judged["count_weight"]:
            network.pair_counts, network.count_weight = count_pairs(dataset, world), judged["count_weight"]
        say(f"Refitted {title}: {training['epochs']:.1f} epochs, {training['seconds']:.1f} s")
        if is_served:
            _save(network, dataset, place)
            return {"training": training}
        learner.reseed(-1)
        return {"training": training, "test": evaluate(network, dataset.lanes("test", world, network.table_bytes))}

    return store.get(_key(dataset, job), is_served, train)


def _key(dataset: LogDataset, job: ManasJob) -> str:
    return digest(dataset.key, job.model, job.train, job.seed, *added_values(job.model))


def _train(
    dataset: LogDataset, job: ManasJob, store: TrialStore, title: str, world: World, place: Location, with_model: bool
) -> dict[str, Any]:
    learner = SequenceLearner(dataset, job, job.seed, world)
    network, (among, _, metric) = learner.network, job.train.select_on.partition("/")
    valid, test = (dataset.lanes(split, world, network.table_bytes) for split in ("valid", "test"))
    is_full, rows = among == "full", job.train.validation_rows
    if is_full:
        rows = min(rows, max(_RANKED_AT_MOST // network.rows, _FEWEST_VALIDATION_ROWS))

    def validate() -> Validation:
        found = evaluate(network, valid, rows, is_full)
        return Validation(
            -found[among][metric], f"validation {metric.upper()} {found[among][metric]:.4f}", _flat(found)
        )

    training = store.fit(learner, validate, title, place)
    training["replayed_steps"] = learner.replayed_steps
    learner.reseed(-1)
    best = max(training["history"], key=lambda point: point[job.train.select_on])
    record: dict[str, Any] = {
        "valid": {key: value for key, value in best.items() if key != "epoch"},
        "training": training,
    }
    if job.model.counts:
        network.pair_counts, weights = count_pairs(dataset, world), [job.train.ensemble * x for x in _COUNT_WEIGHTS]
        of_weights = dict(zip(weights, evaluate_weights(network, valid, weights, rows, is_full), strict=True))
        network.count_weight = max(weights, key=lambda weight: of_weights[weight][among][metric])
        record["valid"] = _flat(of_weights[network.count_weight])
    record |= {"count_weight": network.count_weight, "test": evaluate(network, test)}
    if job.model.has_controller:
        draws = evaluate_draws(network, test, DRAWS)
        record["test"]["sampled_architectures"] = {"draws": DRAWS} | {
            name: {key: summary(draw[name] for draw in draws) for key, summary in _SUMMARIES.items()}
            for name in METRICS
        }
    if network.model.writes_expressions:
        record["expressions"] = inspect_expressions(network, valid)
    if with_model:
        _save(network, dataset, place)
    say(
        f"Trained {title}: validation {metric.upper()} {record['valid'][job.train.select_on]:.4f} ({among} ranking), "
        f"{training['epochs']:.1f} epochs, {training['seconds']:.1f} s"
    )
    return record


def count_pairs(dataset: LogDataset, world: World) -> PairCounts:
    return PairCounts.of(dataset.splits["train"].read(dataset.folder, ["history", "target"]), world.device)


def _flat(found: Mapping[str, Metrics]) -> dict[str, float]:
    return {f"{among}/{name}": value for among, values in found.items() for name, value in values.items()}


def _save(network: SequenceNetwork, dataset: LogDataset, place: Location) -> None:
    about = {"command": "manas", "reading": dataset.reading, "item_type": dataset.item_type}
    save_model(network, about | {"count_weight": network.count_weight}, place / "model")
