"""`fieldcut.select`, `train` and `compare`. Each runs its command in a process of its own, and reads the result.

So the caller's signals, threads, environment and GPU memory stay as they were, and a job can have many workers.
"""

import html
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import SPLITS
from fieldcut.configs.jobs import PARENT_VARIABLE
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RESULT
from fieldcut.pipeline.base.storage import Location, load_document
from fieldcut.pipeline.data.sources.frames import cached_file
from fieldcut.pipeline.report import words

Settings = Mapping[str, Any] | None
Place = str | os.PathLike[str] | None


class Verdict(dict[str, Any]):
    """The `verdict` of `result.json`, whose keys can also be read as attributes."""

    outcome: str
    bound: float | None
    auc_delta: float | None
    interval: list[float] | None
    blockers: list[str]
    needs: dict[str, int]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A verdict has no '{name}'")
        return self[name]

    def __str__(self) -> str:
        return words.verdict_sentence(self)


@dataclass(frozen=True)
class Result:
    """What a finished job found.

    `details` is the whole of `result.json`. `folder` is a path, or the URL that `out` was.
    """

    kept: list[str]
    dropped: list[str]
    verdict: Verdict | None
    folder: Path | str
    details: dict[str, Any] = field(repr=False)

    def _repr_html_(self) -> str:
        """A notebook shows the report, or for a training its test metrics."""
        report = Location.of(str(self.folder)) / "report.html"
        if report.exists():
            page = html.escape(report.read_bytes().decode())
            return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 50rem; border: 0"></iframe>'
        rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in words.training_rows(self.details))
        return f"<table><tr><th></th><th>Validation</th><th>Test</th></tr><tr>{'</tr><tr>'.join(rows)}</tr></table>"


def select(data: Any = None, settings: Settings = None, out: Place = None) -> Result:
    """Search for fields to cut, retrain, and judge the cut.

    `data` is a path, an Arrow table, a pandas or Polars frame, or a mapping of `train`, `valid` and `test` to those.
    `settings` maps the command line's keys to values, as in `{"data.label": "click", "budget.fields": 8}`.
    """
    return _run("select", data, settings, out)


def compare(data: Any = None, settings: Settings = None, out: Place = None) -> Result:
    """Judge the cut or the columns that `settings` name by `drop`, `cut` or `add`. The rest is as for `select`."""
    return _run("compare", data, settings, out)


def train(data: Any = None, settings: Settings = None, out: Place = None) -> Result:
    """Train one click model. The arguments are those of `select`."""
    return _run("train", data, settings, out)


def _run(command: str, data: Any, settings: Settings, out: Place) -> Result:
    keys = dict(_flat(settings or {}))
    if keys.get("dry_run"):
        raise FieldcutError(f"A dry run has no result. Run `fieldcut {command} dry_run=true` in a shell.")
    is_split = isinstance(data, Mapping) and data.keys() == set(SPLITS)
    for name, rows in (data if is_split else {} if data is None else {"path": data}).items():
        is_path = isinstance(rows, str | os.PathLike)
        keys[f"data.{name}"] = rows if is_path else cached_file(rows, Cache(keys.get("cache")))
    fresh = f"runs/{command}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    keys["out"] = place = os.fspath(out or keys.get("out") or fresh)
    _wait_for([command, *(f"{key}={_written(value)}" for key, value in keys.items())])
    details = load_document(Location.of(place) / RESULT)
    return Result(
        details["kept" if "kept" in details else "fields"],
        details.get("dropped", []),
        Verdict(details["verdict"]) if details.get("verdict") else None,
        place if "://" in place else Path(place).expanduser().absolute(),
        details,
    )


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def _written(value: Any) -> str:
    """A value as the command line takes it."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return json.dumps(
        value, ensure_ascii=False, default=lambda own: own.tolist() if hasattr(own, "tolist") else list(own)
    )


def _wait_for(arguments: list[str]) -> None:
    """What the command prints is passed on. An interrupt stops it, once it has saved its work."""
    command = [sys.executable, "-P", "-m", "fieldcut.pipeline.commands.cli", *arguments]
    environment = os.environ | {PARENT_VARIABLE: str(os.getpid()), "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=environment, encoding="utf-8", start_new_session=True
        ) as job,
    ):
        try:
            sys.stdout.writelines(job.stdout or ())
        except KeyboardInterrupt:
            job.send_signal(signal.SIGINT)
            job.communicate()
            raise
        status, _ = job.wait(), errors.seek(0)
        if status:
            raise FieldcutError(
                errors.read().strip().removeprefix("fieldcut: ") or f"The job ended with status {status}."
            )
        sys.stderr.write(errors.read())
