"""`fieldcut export`: a click model in other forms, each checked against the original."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.jobs import SCORING_FORMATS, ExportJob
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.ownership import exported_files, publish_export
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.commands.common import input_files, open_rows
from fieldcut.pipeline.data.fields.labels import MISSING, read_label
from fieldcut.pipeline.data.fields.tasks import by_task
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.report import words
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.serving.onnx_encoders import add_encoders, check_expressible, raw_inputs
from fieldcut.pipeline.serving.onnx_model import encoded_inputs, onnx_scorer, save_onnx
from fieldcut.pipeline.serving.quantised import save_quantised
from fieldcut.pipeline.serving.scorer import Scorer
from fieldcut.pipeline.studies.findings import Table
from fieldcut.pipeline.training.model_store import StoredModel
from fieldcut.selection.judging.metrics import auc, has_both_classes

_MAX_ROWS = 1_000_000
_MAX_ONNX_GAP, _MAX_INT8_LOSS = 1e-4, 0.0005
Score = Callable[[pa.Table], Array]


def run(job: ExportJob, world: World) -> None:
    world.from_leader(lambda: _export(job, Location.of(job.output), World.alone()))


def _export(job: ExportJob, output: Location, world: World) -> None:
    exported_files(output)  # A refusal now spares the work.
    original = Scorer(job.model_dir, allow_model=job.allow_model)
    if original.stored.manifest.get("quantised"):
        raise FieldcutError(f"{original.stored.folder} is an export already. Give the model/ folder of the run.")
    if "onnx_raw" in job.formats:
        check_expressible(original.schema)
    source = None
    if job.input:
        source = open_rows(input_files(job.input, original.stored), original.stored, job, world)
        if not source.rows:
            raise FieldcutError("input= holds no rows to check the export on. Check the path.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Location.of(temporary)
        _write(job.formats, original, folder)
        stored, checks = original.stored, {}
        if source and (forms := [name for name in SCORING_FORMATS if name in job.formats]):
            scores = {"original": _scores(original.score, source, stored)}
            _free_tables(original)
            for name in forms:
                scores[name] = _scores(_scorer(name, folder, stored, job), source, stored)
            checks = _compare(scores, source)
            for name, found in checks.items():
                found["bytes"] = _weight_bytes(folder / name if name in forms else stored.folder)
        _require_equal_scores(checks)
        publish_export(folder, output, {"model": stored.manifest["id"], "formats": job.formats, "checks": checks})
    _show(checks)
    say(f"Wrote {', '.join(job.formats)} to {output}")


def _write(formats: list[str], original: Scorer, folder: Location) -> None:
    if "columns" in formats:
        (folder / "columns.txt").write_bytes("".join(f"{name}\n" for name in original.columns).encode())
    if "json" in formats:
        original.schema.save(folder / "json/tables.json")
    if "int8" in formats:
        save_quantised(original.network, original.stored, folder / "int8")
    onnx_files = [_onnx_file(folder, form) for form in ("onnx", "onnx_raw") if form in formats]
    if onnx_files:
        onnx_files[0].parent.mkdir()
        save_onnx(original.network, onnx_files[0])
    for other in onnx_files[1:]:
        shutil.copytree(onnx_files[0].parent, other.parent)
    if "onnx" in formats:
        original.schema.save(folder / "onnx/encoding.json")
    if "onnx_raw" in formats:
        add_encoders(_onnx_file(folder, "onnx_raw"), original.schema)


def _require_equal_scores(checks: dict[str, dict[str, Any]]) -> None:
    causes = {"onnx": "", "onnx_raw": " It cannot tell that 007 is 7, so input= must spell its ids as training did."}
    for form, cause in causes.items():
        if (gap := checks.get(form, {}).get("largest_gap", 0)) > _MAX_ONNX_GAP:
            raise FieldcutError(
                f"{form}'s scores differ from the model's by up to {gap:.2g}. Nothing was written.{cause}"
            )


def _onnx_file(folder: Location, form: str) -> Path:
    return Path(folder.path, form, "model.onnx")


def _free_tables(original: Scorer) -> None:
    """Release the original's tables, to make room for the other forms.

    Dropping the scorer would not do, since torch's exporter holds on to it.
    """
    for shard in original.network.tables.shards:
        # The exporter pins the smallest tables, by viewing them through NumPy.
        if (storage := shard.weights.untyped_storage()).resizable():
            storage.resize_(0)


def _scorer(form: str, folder: Location, stored: StoredModel, job: ExportJob) -> Score:
    if form == "int8":
        return Scorer((folder / form).path, allow_model=job.allow_model).score
    return onnx_scorer(_onnx_file(folder, form), stored.schema, raw_inputs if form == "onnx_raw" else encoded_inputs)


def _scores(score: Score, source: Source, stored: StoredModel) -> Array:
    return np.concatenate([score(rows) for rows in _first_rows(source, stored.schema.columns)])


def _compare(scores: dict[str, Array], source: Source) -> dict[str, dict[str, Any]]:
    names, checks = source.settings.labels, {}
    columns = {form: found.reshape(len(found), -1).T for form, found in scores.items()}
    labels = [_labels(name, source) for name in names]
    for form in scores:
        of_tasks = [_check(*task) for task in zip(labels, columns["original"], columns[form], strict=True)]
        checks[form] = by_task(names, of_tasks) | {"largest_gap": max(task["largest_gap"] for task in of_tasks)}
    return checks


def _labels(name: str, source: Source) -> Array:
    chunks = _first_rows(source, [name]) if name in source.types else ()
    return np.concatenate([np.empty(0), *(read_label(rows, name, source.settings) for rows in chunks)])


def _check(labels: Array, original: Array, scores: Array) -> dict[str, Any]:
    found = {
        "rows": len(scores),
        "auc": None,
        "auc_change": None,
        "largest_gap": float(np.abs(scores - original).max()),
    }
    weights = (labels != MISSING).astype(float)
    if has_both_classes(labels, weights):
        before, after = (auc(labels, each, weights).value for each in (original, scores))
        found |= {"auc": after, "auc_change": after - before}
    return found


def _first_rows(source: Source, columns: list[str]) -> Iterator[pa.Table]:
    for unit in source.units:
        for start, rows in source.read(unit, columns):
            if start >= _MAX_ROWS:
                return
            yield rows


def _weight_bytes(folder: Location) -> int:
    """A model folder's bytes, less its vocabularies and the optimiser's state, which only a warm start reads."""
    files = [info for info in folder.files() if "/adagrad/" not in info.path.removeprefix(folder.path)]
    return sum(info.size for info in files if info.base_name.endswith((".safetensors", ".onnx", ".data")))


def _show(checks: dict[str, dict[str, Any]]) -> None:
    if not checks:
        return
    rows = [
        (words.of_task(name, label), found["bytes"], *(task[key] for key in ("auc", "auc_change", "largest_gap")))
        for name, found in checks.items()
        for label, task in words.tasks_of(found).items()
    ]
    columns = {"Model": "", "Bytes": ",d", "AUC": ".5f", "Change": "+.5f", "Largest gap in a score": ".1e"}
    note = "" if checks["original"]["auc"] else "The input lacks labels of both classes, so AUC was not measured."
    show_tables([vars(Table(f"Checked on {checks['original']['rows']:,} rows", columns, rows, note))])
    if any((task.get("auc_change") or 0) < -_MAX_INT8_LOSS for task in words.tasks_of(checks.get("int8", {})).values()):
        say(f"Warning: int8 loses more than {_MAX_INT8_LOSS} AUC on these rows.", "yellow")
