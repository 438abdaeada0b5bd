"""Trainings of click models on one data set."""

import copy
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from fieldcut.configs.jobs import ClickJob
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location, digest
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import Holdout
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.network import ClickNetwork
from fieldcut.pipeline.clicks.warm_start import warm_start
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.fitting import Validation
from fieldcut.pipeline.training.model_store import StoredModel, save_model
from fieldcut.pipeline.training.trial_store import SCORES, Trial, TrialStore
from fieldcut.selection import metrics


class Trials:
    def __init__(
        self,
        dataset: Dataset,
        job: ClickJob,
        world: World,
        folders: Sequence[Location],
        keep_scores: bool = True,
        start: StoredModel | None = None,
    ) -> None:
        self.dataset, self._job, self._world, self._keep_scores = dataset, job, world, keep_scores
        self.store = TrialStore(folders, job.checkpoint_seconds, world)
        self.valid = Holdout(dataset, "valid", world, job.train.validation_rows)
        self.test = Holdout(dataset, "test", world)
        self._start = start

    def of_model(self, model: ModelSettings) -> "Trials":
        """The same rows and folders, for another model."""
        other = copy.copy(self)
        other._job = dataclasses.replace(self._job, model=model)
        return other

    def learner(self, schema: Schema, seed: int) -> ClickLearner:
        learner = ClickLearner(self.dataset, schema, self._job, seed, self._world)
        if self._start:
            warm_start(learner, self._start)
        return learner

    def get(self, schema: Schema, seed: int, title: str, with_model: bool = False) -> Trial:
        key = digest(self.dataset.key, schema.fingerprint, self._job.model, self._job.train, seed)
        title = f"{title}, seed {seed}"
        return self.store.get(
            key, with_model, lambda place: self._train(schema, seed, title, with_model, place), self._fits
        )

    def _fits(self, trial: Trial) -> bool:
        """Whether stored scores are those of these rows in this order. Another release may have read them otherwise."""
        if not self._keep_scores:
            return True
        return all(
            len(scores := trial.scores[split]) == len(rows)
            and np.isclose(
                metrics.logloss(rows.labels, scores, rows.weights).value, trial.record[split]["logloss"], 1e-9
            )
            for split, rows in (("valid", self.valid), ("test", self.test))
        )

    def _validate(self, network: ClickNetwork) -> Validation:
        valid, scores = self.valid, self.valid.score(network)
        if not np.isfinite(scores).all():
            return Validation(np.nan, "", {})
        loss, auc = (metric(valid.labels, scores, valid.weights).value for metric in (metrics.logloss, metrics.auc))
        return Validation(loss, f"validation AUC {auc:.4f}", {"logloss": loss, "auc": auc})

    def _train(self, schema: Schema, seed: int, title: str, with_model: bool, place: Location) -> dict[str, Any]:
        learner = self.learner(schema, seed)
        network = learner.network
        training = self.store.fit(learner, lambda: self._validate(network), title, place)
        scores = {"valid": self.valid.score(network)}
        started = time.perf_counter()
        scores["test"] = self.test.score(network)
        predict_seconds = time.perf_counter() - started
        record: dict[str, Any] = {
            "valid": self.valid.metrics(scores["valid"]),
            "test": self.test.metrics(scores["test"]),
            "training": training,
            "predict_rows_per_second": len(self.test) / predict_seconds,
            "optimizer_bytes": learner.optimiser_bytes(),
            "plan": [dataclasses.asdict(placement) for placement in network.tables.placements],
        }
        if with_model:
            about = {"base_logit": network.base_logit, "reading": self.dataset.reading}
            save_model(
                network,
                about | {"expected": self.dataset.expected(network.schema)},
                place / "model",
                [state * learner.batch_size**2 for state in learner.accumulators()],
            )
        if self._keep_scores and self._world.leads:
            (place / SCORES).write_bytes(safetensors.numpy.save(scores))
        say(
            f"Trained {title}: validation AUC {record['valid']['auc']:.4f}, "
            f"{training['epochs']:.1f} epochs, {training['seconds']:.1f} s"
        )
        return record
