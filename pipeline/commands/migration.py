"""Go on with a run folder of format version 1, which knew its input by the files' paths, sizes and times.

If those are unchanged, the run keeps its key, so that its search, trainings and checkpoints are found again.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from fieldcut.configs.compose import from_plain
from fieldcut.configs.data_settings import FieldSettings
from fieldcut.configs.jobs import LogJob, PrepareJob
from fieldcut.pipeline.base.ownership import CONFIG
from fieldcut.pipeline.base.run_folder import CONTENT_KEY
from fieldcut.pipeline.base.storage import Location, digest, load_document
from fieldcut.pipeline.clicks.dataset import MANIFEST
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.files import InputFile, find_files

_ADDED_SETTINGS = ("duplicates", "quoting", "both", "nulls")
_KEY_LENGTH = 24


@dataclass(frozen=True)
class EarlierRun:
    """What a run of format version 1 knew of its data.

    `fields` are the kinds that the run inferred, which this release might infer otherwise.
    """

    key: str
    fields: dict[str, FieldSettings]


def earlier_click_run(job: PrepareJob, grow: Schema | None) -> EarlierRun | None:
    folder, key = _stored_key(job.out) or _stored_key(getattr(job, "from_run", None)) or (None, "")
    # Prepared data carries its own key.
    if folder is None or (job.data.path and (Location.of(job.data.path) / MANIFEST).exists()):
        return None
    if locations := job.data.locations():
        given = Schema.load(Location.of(job.tables)) if job.tables else grow
        inputs = {name: _identities(find_files(text, job.data.pattern), job) for name, text in locations.items()}
        settings = _text(dataclasses.replace(job.data, **dict.fromkeys(locations)))  # type: ignore[arg-type]
        if key != digest(1, (inputs, settings, given and (given.fingerprint, bool(grow)))):
            return None
    stored = load_document(folder / "fields.yaml")["fields"] if (folder / "fields.yaml").exists() else {}
    return EarlierRun(key, {name: from_plain(FieldSettings, spec) for name, spec in stored.items()})


def earlier_log_key(job: LogJob) -> str | None:
    _, key = _stored_key(job.out) or (None, None)
    if key is None or not job.data.path:
        return key
    files = [file.identity for file in find_files(job.data.path, job.data.pattern)]
    return key if key == digest(1, ((files, _text(dataclasses.replace(job.data, path=None))),)) else None


def _stored_key(run: str | None) -> tuple[Location, str] | None:
    if not run or not (Location.of(run) / CONFIG).exists():
        return None
    key = str(load_document(Location.of(run) / CONFIG).get("data_key", CONTENT_KEY))
    # A warm start's key goes on with its model's id.
    return None if key.startswith(CONTENT_KEY) else (Location.of(run), key[:_KEY_LENGTH])


def _identities(files: list[InputFile], job: PrepareJob) -> tuple[list[Any], list[Any]]:
    sides = [files[0].location.parent / join.file for join in job.data.joins]
    return [file.identity for file in files], sorted(InputFile.of(at, at).identity for at in sides if at.exists())


def _text(settings: Any) -> str:
    """The settings as that version printed them."""
    text = repr(settings).replace("|*'", "'")
    for name in _ADDED_SETTINGS:
        text = text.replace(f", {name}=None", "")
    return text
