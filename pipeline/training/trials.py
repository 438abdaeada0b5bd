"""Whole trainings, each remembered in the run folder so that none is done twice."""

import copy
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors.numpy

from fieldcut.configs.jobs import TrainJob
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.pipeline.data.dataset import Dataset
from fieldcut.pipeline.data.schema import Schema
from fieldcut.pipeline.data.values import Array
from fieldcut.pipeline.report.console import say
from fieldcut.pipeline.run_folder import copy_folder
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.storage import Location, digest, load_document, save_document
from fieldcut.pipeline.training.curves import curves
from fieldcut.pipeline.training.fitting import fit
from fieldcut.pipeline.training.holdout import Holdout
from fieldcut.pipeline.training.learner import Learner
from fieldcut.pipeline.training.model_store import MANIFEST, save_model

_RECORD, _SCORES = "trial.json", "scores.safetensors"


@dataclass(frozen=True)
class Trial:
    """`record` holds the validation and test metrics, and what the training took."""

    folder: Location
    record: dict[str, Any]

    @cached_property
    def scores(self) -> dict[str, Array]:
        """Of the `valid` and the `test` rows."""
        return safetensors.numpy.load((self.folder / _SCORES).read_bytes())


class Trials:
    """`folders` are run folders to look in. New trials go to the first."""

    def __init__(
        self, dataset: Dataset, job: TrainJob, world: World, folders: Sequence[Location], keep_scores: bool = True
    ) -> None:
        self.dataset, self._job, self._world, self._folders = dataset, job, world, folders
        self._keep_scores = keep_scores
        self.valid = Holdout(dataset, "valid", world, job.train.validation_rows)
        self.test = Holdout(dataset, "test", world)

    def of_model(self, model: ModelSettings) -> "Trials":
        """The same rows and folders, for another model."""
        other = copy.copy(self)
        other._job = dataclasses.replace(self._job, model=model)
        return other

    def learner(self, schema: Schema, seed: int) -> Learner:
        return Learner(self.dataset, schema, self._job, seed, self._world)

    def get(self, schema: Schema, seed: int, title: str, with_model: bool = False) -> Trial:
        key = digest(self.dataset.key, schema.fingerprint, self._job.model, self._job.train, seed)
        places = [folder / f"trials/{key}" for folder in self._folders]
        needed = [_RECORD, f"model/{MANIFEST}"] if with_model else [_RECORD]
        done = self._world.from_leader(lambda: [all((place / name).exists() for name in needed) for place in places])
        if not any(done):
            self._train(schema, seed, title, with_model, places[0])
        place = places[done.index(True) if any(done) else 0]
        return Trial(place, load_document(place / _RECORD))

    def publish(self, trial: Trial) -> None:
        """Make a trial's model the run's `model/`."""
        self._world.from_leader(lambda: copy_folder(trial.folder / "model", self._folders[0] / "model", MANIFEST))

    def discard_models(self) -> None:
        """Scores and records stay, for runs that reuse this one."""
        run = self._folders[0]
        for info in (run / "trials").files() if self._world.leads else ():
            if info.base_name == MANIFEST:
                run.filesystem.delete_dir(run.at(info.path).parent.path)

    def _train(self, schema: Schema, seed: int, title: str, with_model: bool, place: Location) -> None:
        world, settings, learner = self._world, self._job.train, self.learner(schema, seed)
        board = self._folders[0] / f"tensorboard/{title.replace(' ', '-')}-seed-{seed}-{place.name[:6]}"
        title = f"{title}, seed {seed}"
        with curves(board if settings.tensorboard and world.leads else None) as log:
            fitted = fit(learner, self.valid, settings, f"Training {title}", log)
        scores = {"valid": self.valid.score(learner.network)}
        started = time.perf_counter()
        scores["test"] = self.test.score(learner.network)
        predict_seconds = time.perf_counter() - started
        table_state = sum(tensor.nbytes for tensor in learner.network.tables.optimiser_state())
        dense_state = sum(tensor.nbytes for state in learner.optimiser.state.values() for tensor in state.values())
        record: dict[str, Any] = {
            "valid": self.valid.metrics(scores["valid"]),
            "test": self.test.metrics(scores["test"]),
            "training": dataclasses.asdict(fitted) | {"batch_size": learner.batch_size, "bf16": learner.bf16},
            "predict_rows_per_second": len(self.test) / predict_seconds,
            "optimizer_bytes": sum(world.gather(table_state)) + dense_state,
        }
        if with_model:
            save_model(learner.network, self.dataset.reading, place / "model")

        def remember() -> None:
            if self._keep_scores:
                (place / _SCORES).write_bytes(safetensors.numpy.save(scores))
            save_document(place / _RECORD, record)

        world.from_leader(remember)
        say(
            f"Trained {title}: validation AUC {record['valid']['auc']:.4f}, "
            f"{fitted.epochs:.1f} epochs, {fitted.seconds:.1f} s"
        )
