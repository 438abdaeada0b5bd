"""Whole trainings, each remembered in the run folder so that none is done twice."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import safetensors.numpy

from fieldcut.pipeline.base.ownership import discard
from fieldcut.pipeline.base.run_folder import copy_folder
from fieldcut.pipeline.base.storage import Location, load_document, save_document
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.checkpoints import CHECKPOINT_FILES, Checkpoints
from fieldcut.pipeline.training.curves import curves
from fieldcut.pipeline.training.fitting import Validation, fit
from fieldcut.pipeline.training.learner import Learner
from fieldcut.pipeline.training.model_store import MANIFEST, MODEL_FILES

_RECORD, SCORES = "trial.json", "scores.safetensors"
_KEY = "[0-9a-f]{24}"


@dataclass(frozen=True)
class Trial:
    """`record` holds the validation and test metrics, and what the training took."""

    folder: Location
    record: dict[str, Any]

    @cached_property
    def scores(self) -> dict[str, Array]:
        """Of a click model's `valid` and `test` rows."""
        return safetensors.numpy.load((self.folder / SCORES).read_bytes())


class TrialStore:
    """`folders` are run folders to look in. New trials go to the first."""

    def __init__(self, folders: Sequence[Location], checkpoint_seconds: float, world: World) -> None:
        self._folders, self._seconds, self._world = folders, checkpoint_seconds, world

    def get(
        self,
        key: str,
        with_model: bool,
        train: Callable[[Location], dict[str, Any]],
        fits: Callable[[Trial], bool] = bool,
    ) -> Trial:
        """`train` is given the trial's folder, and returns its record. A stored trial is used only if it `fits`."""
        if (trial := self.find(key, with_model, fits)) is None:
            place = self._folders[0] / f"trials/{key}"
            record = train(place)
            self._world.from_leader(lambda: save_document(place / _RECORD, record))
            self.checkpoints(key).clear()
            trial = Trial(place, self._world.from_leader(lambda: load_document(place / _RECORD)))
        return trial

    def find(self, key: str, with_model: bool, fits: Callable[[Trial], bool]) -> Trial | None:
        places = [folder / f"trials/{key}" for folder in self._folders]
        needed = [_RECORD, f"model/{MANIFEST}"] if with_model else [_RECORD]

        def first_done() -> Trial | None:
            whole = (place for place in places if all((place / name).exists() for name in needed))
            found = next(
                (trial for place in whole if fits(trial := Trial(place, load_document(place / _RECORD)))), None
            )
            return found and Trial(found.folder, found.record)  # Without the scores that `fits` read.

        return self._world.from_leader(first_done)

    def fit(self, learner: Learner, validate: Callable[[], Validation], title: str, place: Location) -> dict[str, Any]:
        """What the training took."""
        board = self._folders[0] / f"tensorboard/{title.replace(',', '').replace(' ', '-')}-{place.name[:6]}"
        wanted = learner.settings.tensorboard is not False and find_spec("tensorboard")
        with curves(board if wanted and self._world.leads else None) as log:
            fitted = fit(learner, validate, f"Training {title}", log, self.checkpoints(place.name))
        return dataclasses.asdict(fitted) | {"batch_size": learner.batch_size, "bf16": learner.bf16}

    def checkpoints(self, stage: str) -> Checkpoints:
        return Checkpoints(self._folders[0] / f"checkpoints/{stage}", self._seconds, self._world)

    def publish(self, trial: Trial) -> None:
        """Make a trial's model the run's `model/`."""
        self._world.from_leader(lambda: copy_folder(trial.folder / "model", self._folders[0] / "model", MANIFEST))

    def tidy(self) -> None:
        """Remove checkpoints and the trials' models. Scores and records stay, for runs that reuse this one."""
        if self._world.leads:
            discard(
                self._folders[0], rf"checkpoints/(search-)?{_KEY}/{CHECKPOINT_FILES}|trials/{_KEY}/model/{MODEL_FILES}"
            )
            (self._folders[0] / "checkpoints").delete_if_empty()
