"""Trainings of click models on one data set."""

import copy
import dataclasses
import functools
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fieldcut.configs.cluster_settings import ShardingSettings
from fieldcut.configs.jobs import ClickJob
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location, digest
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import Holdout, StreamedHoldout
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.needs import Amounts, click_needs
from fieldcut.pipeline.clicks.network import schema_for
from fieldcut.pipeline.clicks.warm_start import warm_start
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime import stopping
from fieldcut.pipeline.runtime.memory import Cluster
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.fitting import Validation
from fieldcut.pipeline.training.model_store import StoredModel, save_model
from fieldcut.pipeline.training.rounding import round_tables
from fieldcut.pipeline.training.trial_store import Trial, TrialStore
from fieldcut.selection.judging import metrics

# The share of one GPU's memory up to which each holds all the tables.
_SMALL_TABLES = 0.1


class Wanted(NamedTuple):
    schema: Schema
    seed: int
    title: str
    with_model: bool = False


class Trials:
    """Trains models on one data set, each once.

    `full` is the largest model that will be trained. By default it has all the fields.

    `taken` is how much of the room for resident rows another one holds.
    """

    def __init__(
        self,
        dataset: Dataset,
        job: ClickJob,
        world: World,
        folders: Sequence[Location],
        keep_scores: bool = True,
        start: StoredModel | None = None,
        cluster: Cluster | None = None,
        full: Schema | None = None,
        taken: int = 0,
    ) -> None:
        self.dataset, self._job, self._world, self._keep_scores = dataset, job, world, keep_scores
        self.store = TrialStore(folders, job.checkpoint_seconds, Cache(job.cache), world)
        self._folders, self._full = folders, full or dataset.schema
        self._table_bytes = sum(table.bytes for table in schema_for(self._full, vars(job.model)).all_tables)
        self._cluster, self._fitting = cluster or Cluster.of(world), set[str]()
        self._needs = click_needs(self._full, Amounts.of(dataset), job, self._cluster)
        # On several ranks, one that also trains alone keeps rows twice.
        room = max(self._needs.resident_room - taken, 0) // min(world.size, 2)
        rooms = {
            name: room * split.rows // sum(each.rows for each in dataset.splits.values())
            for name, split in dataset.splits.items()
        }
        self._lanes = dataset.lanes("train", world, rooms["train"])
        self.valid = Holdout(dataset, "valid", world, rooms["valid"], job.train.validation_rows)
        self.test = StreamedHoldout(dataset, world, rooms["test"], Cache(job.cache))
        self._start = start

    def of_model(self, model: ModelSettings) -> "Trials":
        """The same rows and folders, for another model."""
        other = copy.copy(self)
        vars(other).pop("_alone", None)
        other._job = dataclasses.replace(self._job, model=model)
        other._needs = click_needs(self._full, Amounts.of(self.dataset), other._job, self._cluster)
        return other

    def of_data(self, dataset: Dataset, full: Schema) -> "Trials":
        """The same model and folders, on other splits."""
        taken = self._needs.device["Resident rows"]
        return Trials(dataset, self._job, self._world, self._folders, cluster=self._cluster, full=full, taken=taken)

    def learner(self, schema: Schema, seed: int) -> ClickLearner:
        learner = ClickLearner(
            self.dataset, self._lanes, schema, self._job, seed, self._world, self._needs, self._cluster
        )
        if self._start:
            warm_start(learner, self._start, self.dataset.labels)
        return learner

    def get(self, schema: Schema, seed: int, title: str, with_model: bool = False) -> Trial:
        train = functools.partial(self._train, schema, seed, f"{title}, seed {seed}", with_model)
        return self.store.get(self._key(schema, seed), with_model, train, self._fits)

    def get_all(self, wanted: Sequence[Wanted], spread: bool | None) -> list[Trial]:
        """Train or find each wanted trial.

        With `spread`, each rank does whole trainings of its own. By default GPUs do so if the tables are small.
        """
        world = self._world
        if spread is None:
            gpu_bytes = self._cluster.gpu_bytes or 0
            spread = self._job.sharding == ShardingSettings() and self._table_bytes < _SMALL_TABLES * gpu_bytes
        distinct = {
            self._key(each.schema, each.seed): each for each in sorted(wanted, key=lambda each: each.with_model)
        }
        missing = [each for key, each in distinct.items() if not self.store.find(key, each.with_model, self._fits)]
        if spread and world.size > 1 and missing:
            say(f"Training {len(missing)} model{'s' * (len(missing) > 1)}, each on a worker of its own")
            # A rank that is done must not leave while another still saves its checkpoint.
            with stopping.deferred():
                with suppress(stopping.Stopped):
                    for each in world.share(missing):
                        self._alone.get(*each)
                if any(world.gather(stopping.requested())):
                    raise stopping.Stopped
        return [self.get(*each) for each in wanted]

    @functools.cached_property
    def _alone(self) -> "Trials":
        return Trials(
            self.dataset,
            self._job,
            World.alone(self._world.device),
            self._folders,
            self._keep_scores,
            self._start,
            self._cluster.one_rank,
            self._full,
        )

    def _key(self, schema: Schema, seed: int) -> str:
        return digest(self.dataset.key, schema.fingerprint, self._job.model, self._job.train, seed)

    def _fits(self, trial: Trial) -> bool:
        """Whether stored scores are those of these rows in this order. Another release may have read them otherwise."""
        if not self._keep_scores:
            return True
        if str(trial.folder) in self._fitting:
            return True
        valid, scores = self.valid, trial.valid_scores
        if (len(scores), trial.test_rows) != (len(valid), len(self.test)):
            return False
        rows = next(valid.scored(scores))
        losses = [metrics.logloss(rows.labels, rows.full[0], rows.weights), self.test.logloss(trial.test_scores)]
        fits = np.allclose(losses, [trial.record[split]["logloss"] for split in ("valid", "test")], 1e-9)
        self._fitting |= {str(trial.folder)} if fits else set()
        return fits

    def _validate(self, scores: Array) -> Validation:
        """The loss that picks the checkpoint.

        The tasks' log losses are added up, each over its entropy. The first task's metrics are logged.
        """
        if not np.isfinite(scores).all():
            return Validation(np.nan, "", {})
        tasks, entropies = (
            list(self.valid.scored(scores)),
            np.array(list(map(metrics.entropy, self.dataset.click_rates("valid")))),
        )
        losses = [metrics.logloss(rows.labels, rows.full[0], rows.weights) for rows in tasks]
        auc = metrics.auc(tasks[0].labels, tasks[0].full[0], tasks[0].weights).value
        loss = float(entropies[0] / entropies @ losses)
        return Validation(loss, f"validation AUC {auc:.4f}", {"logloss": losses[0], "auc": auc})

    def _train(self, schema: Schema, seed: int, title: str, with_model: bool, place: Location) -> dict[str, Any]:
        learner = self.learner(schema, seed)
        network = learner.network
        score_valid = self.valid.scorer(network)
        training = self.store.fit(learner, lambda: self._validate(score_valid()), title, place)
        training["replayed_steps"] = learner.replayed_steps
        round_tables(network)
        valid, trial = score_valid(), Trial(place, {})
        started = time.perf_counter()
        trial.save_scores(valid, self.test.score(network), self._world)
        predict_seconds = time.perf_counter() - started
        record: dict[str, Any] = {
            "valid": self.valid.metrics(valid),
            "test": self.test.metrics(trial.test_scores),
            "training": training,
            "predict_rows_per_second": len(self.test) / predict_seconds,
            "optimizer_bytes": learner.optimiser_bytes(),
            "plan": [dataclasses.asdict(placement) for placement in network.tables.plan.placements],
        }
        if with_model:
            about = {"base_logit": network.base_logits.squeeze().tolist(), "reading": self.dataset.reading}
            save_model(
                network,
                about | {"expected": self.dataset.expected(network.schema)},
                place / "model",
                learner.accumulators(),
                learner.batch_size,
            )
        if not self._keep_scores:
            trial.discard_scores(self._world)
        self._fitting.add(str(place))
        say(
            f"Trained {title}: validation AUC {record['valid']['auc']:.4f}, "
            f"{training['epochs']:.1f} epochs, {training['seconds']:.1f} s"
        )
        return record
