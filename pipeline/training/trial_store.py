"""Whole trainings, each remembered in the run folder so that none is done twice."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import safetensors.numpy

from fieldcut.pipeline.base.cache import Cache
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

_RECORD, _SCORES, _TEST_SCORES = "trial.json", "scores.safetensors", "test-scores"
_SCORE_FILES = rf"scores\.safetensors|{_TEST_SCORES}/\d+\.safetensors"
_KEY = "[0-9a-f]{24}"


@dataclass(frozen=True)
class Trial:
    """One finished training. `record` holds the validation and test metrics, and what the training took."""

    folder: Location
    record: dict[str, Any]

    @cached_property
    def _scores(self) -> dict[str, Array]:
        """The stored scores of a click model's `valid` rows.

        Its files of test scores begin and end at the `test_edges`.

        Format version 1 has all the `test` scores here instead.
        """
        return safetensors.numpy.load((self.folder / _SCORES).read_bytes())

    @property
    def valid_scores(self) -> Array:
        return _by_task(self._scores["valid"])

    @property
    def test_rows(self) -> int:
        return len(self._scores["test"]) if "test" in self._scores else int(self._scores["test_edges"][-1])

    def test_scores(self, first: int, stop: int) -> Array:
        if "test" in self._scores:
            return _by_task(self._scores["test"][first:stop])
        edges = self._scores["test_edges"]
        starts = edges[:-1][(edges[1:] > first) & (edges[:-1] < stop)]
        files = (self.folder / f"{_TEST_SCORES}/{start}.safetensors" for start in starts)
        scores = np.concatenate([safetensors.numpy.load(file.read_bytes())["test"] for file in files])
        return scores[first - starts[0] : stop - starts[0]]

    def save_scores(self, valid: Array, test: Iterable[tuple[int, Array]], world: World) -> None:
        """Store the trial's scores. `test` holds this rank's runs of scores, each after the number of its first row."""
        self.discard_scores(world)
        edges = set[int]()
        for first, scores in test:
            (self.folder / f"{_TEST_SCORES}/{first}.safetensors").write_bytes(safetensors.numpy.save({"test": scores}))
            edges |= {first, first + len(scores)}
        stored = {"valid": valid, "test_edges": np.array(sorted(set().union(*world.gather(edges))))}
        world.from_leader(lambda: (self.folder / _SCORES).write_bytes(safetensors.numpy.save(stored)))

    def discard_scores(self, world: World) -> None:
        world.from_leader(lambda: discard(self.folder, _SCORE_FILES))


class TrialStore:
    """Finds or runs trainings by their keys. `folders` are run folders to look in. New trials go to the first."""

    def __init__(self, folders: Sequence[Location], checkpoint_seconds: float, cache: Cache, world: World) -> None:
        self._cache = cache
        self._folders, self._seconds, self._world = folders, checkpoint_seconds, world

    def get(
        self,
        key: str,
        with_model: bool,
        train: Callable[[Location], dict[str, Any]],
        fits: Callable[[Trial], bool] = bool,
    ) -> Trial:
        """The trial with this key, trained if need be.

        `train` is given the trial's folder, and returns its record. A stored trial is used only if it `fits`.
        """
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
            fitted = fit(
                learner, validate, f"Training {title}", log, self.checkpoints(place.name), self._cache.scratch_folder
            )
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


def _by_task(scores: Array) -> Array:
    """Scores as [rows, tasks]. Format version 1 has one task, and no axis for it."""
    return scores.reshape(len(scores), -1)
