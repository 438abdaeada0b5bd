"""`fieldcut export`: a click model in other forms, each checked against the original."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.jobs import ExportJob
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.ownership import exported_files, publish_export
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.commands.common import input_files, open_rows
from fieldcut.pipeline.data.fields.labels import read_labels
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.serving.onnx_model import onnx_inputs, save_onnx
from fieldcut.pipeline.serving.quantised import save_quantised
from fieldcut.pipeline.serving.scorer import Scorer
from fieldcut.pipeline.studies.findings import Table
from fieldcut.selection.metrics import auc, has_both_classes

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
    source = None
    if job.input:
        source = open_rows(input_files(job.input, original.stored), original.stored, job, world)
        if not source.rows:
            raise FieldcutError("input= holds no rows to check the export on. Check the path.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Location.of(temporary)
        scorers = _write(job, original, folder)
        weights = {"original": original.stored.folder} | {name: folder / name for name in scorers}
        checks = _check({"original": original.score} | scorers, original, source) if source and scorers else {}
        for name, found in checks.items():
            found["bytes"] = _weight_bytes(weights[name])
        if (gap := checks.get("onnx", {}).get("largest_gap", 0)) > _MAX_ONNX_GAP:
            raise FieldcutError(f"ONNX's scores differ from the model's by up to {gap:.2g}. Nothing was written.")
        publish_export(folder, output, {"model": original.id, "formats": job.formats, "checks": checks})
    _show(checks)
    say(f"Wrote {', '.join(job.formats)} to {output}")


def _write(job: ExportJob, original: Scorer, folder: Location) -> dict[str, Score]:
    """Returns how to score with each format that can."""
    scorers: dict[str, Score] = {}
    if "columns" in job.formats:
        (folder / "columns.txt").write_bytes("".join(f"{name}\n" for name in original.columns).encode())
    if "json" in job.formats:
        original.schema.save(folder / "json/tables.json")
    if "int8" in job.formats:
        save_quantised(original.network, original.stored, folder / "int8")
        scorers["int8"] = Scorer((folder / "int8").path, allow_model=job.allow_model).score
    if "onnx" in job.formats:
        import onnxruntime

        original.schema.save(folder / "onnx/encoding.json")
        save_onnx(original.network, path := Path(folder.path, "onnx/model.onnx"))
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        scorers["onnx"] = lambda rows: np.concatenate(
            [session.run(None, onnx_inputs(*batch))[0] for batch in original.batches(original.encode(rows), len(rows))]
        )
    return scorers


def _check(scorers: dict[str, Score], original: Scorer, source: Source) -> dict[str, dict[str, Any]]:
    label = [source.settings.label] if source.settings.label in source.types else []
    parts: dict[str, list[Array]] = {name: [] for name in scorers}
    of_chunks = [np.empty(0)]
    for rows in _first_rows(source, list(dict.fromkeys([*original.columns, *label]))):
        of_chunks += [read_labels(rows, source.settings)] if label else []
        for name, score in scorers.items():
            parts[name].append(score(rows))
    scores, labels = {name: np.concatenate(part) for name, part in parts.items()}, np.concatenate(of_chunks)
    weights = np.ones(len(labels))
    aucs = {
        name: auc(labels, found, weights).value for name, found in scores.items() if has_both_classes(labels, weights)
    }
    return {
        name: {
            "rows": len(found),
            "auc": aucs.get(name),
            "auc_change": aucs[name] - aucs["original"] if aucs else None,
            "largest_gap": float(np.abs(found - scores["original"]).max()),
        }
        for name, found in scores.items()
    }


def _first_rows(source: Source, columns: list[str]) -> Iterator[pa.Table]:
    for unit in source.units:
        for start, rows in source.read(unit, columns):
            if start >= _MAX_ROWS:
                return
            yield rows


def _weight_bytes(folder: Location) -> int:
    """Without the optimiser's state, which only a warm start reads, and without the vocabularies."""
    files = [info for info in folder.files() if "/adagrad/" not in info.path.removeprefix(folder.path)]
    return sum(info.size for info in files if info.base_name.endswith((".safetensors", ".onnx", ".data")))


def _show(checks: dict[str, dict[str, Any]]) -> None:
    if not checks:
        return
    rows = [
        (name, *(found[key] for key in ("bytes", "auc", "auc_change", "largest_gap"))) for name, found in checks.items()
    ]
    columns = {"Model": "", "Bytes": ",d", "AUC": ".5f", "Change": "+.5f", "Largest gap in a score": ".1e"}
    note = "" if checks["original"]["auc"] else "The input lacks labels of both classes, so AUC was not measured."
    show_tables([vars(Table(f"Checked on {checks['original']['rows']:,} rows", columns, rows, note))])
    if (checks.get("int8", {}).get("auc_change") or 0) < -_MAX_INT8_LOSS:
        say(f"Warning: int8 loses more than {_MAX_INT8_LOSS} AUC on these rows.", "yellow")
