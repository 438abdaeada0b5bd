"""The folder that a job writes to. The same job resumes in it, and a different one is turned away."""

import itertools
import json
import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fieldcut import FieldcutError, __version__, redact
from fieldcut.configs.compose import as_plain
from fieldcut.configs.jobs import JOB_VARIABLE, Job
from fieldcut.pipeline.base.locks import locked
from fieldcut.pipeline.base.ownership import CONFIG, discard, require_empty
from fieldcut.pipeline.base.ranks import Ranks
from fieldcut.pipeline.base.storage import PARTIAL, Location, load_document, save_document

RESULT = "result.json"
# A data key that begins so stands for the rows themselves. In format version 1 it stood for the files' times.
CONTENT_KEY = "rows-"


class RunFolder:
    """A job's output folder.

    Nothing is written before `claimed`, so a job that fails its checks can be mended and run to the same place.
    """

    def __init__(self, command: str, job: Job, out: str | None, world: Ranks) -> None:
        self._world, self._free_keys = world, (*job.free_keys, "data_key", "data.pattern")
        self.location = world.from_leader(lambda: Location.of(out) if out else _fresh_name(command))
        self._config = {"command": command} | json.loads(redact(json.dumps(as_plain(job))))
        world.from_leader(self._check)

    def __truediv__(self, name: str) -> Location:
        return self.location / name

    @contextmanager
    def claimed(self, data_key: str) -> Iterator[None]:
        """Holds the folder against other jobs. `data_key` stands for the content of the input."""
        self._config["data_key"] = data_key
        with locked(self.location, self._world, f"Another job is writing to {self.location}. Choose another out=."):
            self._world.from_leader(self._claim)
            if not all(self._world.gather((self / CONFIG).exists())):
                raise FieldcutError(f"Not every machine sees {self.location}. Put out= on shared storage.")
            yield

    def save(self, name: str, content: dict[str, Any]) -> None:
        self._world.from_leader(lambda: save_document(self / name, content))

    def has(self, name: str) -> bool:
        return self._world.from_leader((self / name).exists)

    def load(self, name: str) -> dict[str, Any] | None:
        return self._world.from_leader(lambda: load_document(self / name) if (self / name).exists() else None)

    def provenance(self) -> dict[str, Any]:
        command = redact(shlex.join(word for word in sys.argv if not word.startswith("out=")))
        return {"fieldcut": __version__, "command": command, "ran_on": self._world.describe()}

    def _claim(self) -> None:
        self._check()
        save_document(self / CONFIG, self._config)
        discard(self.location, f"(.*/)?{PARTIAL}")

    def _check(self) -> None:
        if not (self / CONFIG).exists():
            return require_empty(self.location, "out")
        stored, wanted = flat_settings(load_document(self / CONFIG)), flat_settings(self._config)
        keys = [key for key in dict.fromkeys([*wanted, *stored]) if not self._is_free(key)]
        if changed := [key for key in keys if stored.get(key) != wanted.get(key)]:
            reuse = f", with from_run={self.location} to reuse its search" * changed[0].startswith("budget.")
            raise FieldcutError(
                f"{self.location} holds a different run: {changed[0]} was {stored.get(changed[0])}. "
                f"Choose another out={reuse}."
            )
        if wanted.get("data_key", stored.get("data_key")) != stored.get("data_key"):
            raise FieldcutError(f"The input has changed since {self.location} was written. Choose another out=.")

    def _is_free(self, key: str) -> bool:
        return key in self._free_keys or key.partition(".")[0] in self._free_keys


def copy_folder(source: Location, target: Location, last: str) -> None:
    """Copy all of a folder's files. The file named `last`, which marks the folder as whole, is copied last."""
    for info in sorted(source.files(), key=lambda info: info.base_name == last):
        source.at(info.path).copy_to(target / source.name_of(info))


def _fresh_name(command: str) -> Location:
    """A run folder for a job that names none. A scheduler's retry must come back to the same folder."""
    if job := os.environ.get(JOB_VARIABLE):
        return Location.of(f"runs/{command}-{job}")
    name = f"runs/{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    places = (Location.of(name + f"-{number}" * (number > 1)) for number in itertools.count(1))
    return next(place for place in places if not place.exists())


def flat_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
            value = dict(enumerate(value))
        flat |= flat_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
