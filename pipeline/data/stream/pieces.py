"""Encode units of raw rows into cached Parquet pieces, shuffled and cut into large row groups."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError, Problems
from fieldcut.configs.data_settings import SPLITS, DataSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.storage import Location, load_document, save_document
from fieldcut.pipeline.data.fields.encode import encode_field, field_hashes, has_gaps
from fieldcut.pipeline.data.fields.labels import read_label, read_weights
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.tasks import TaskTotals, label_columns
from fieldcut.pipeline.data.sources.hashing import hash_values, mix
from fieldcut.pipeline.data.sources.values import Array, as_text, blaming
from fieldcut.pipeline.data.splits.split import Task, group_keys
from fieldcut.pipeline.runtime.replicas import replicate
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.pipeline.runtime.world import World

FIELD, SEGMENT, ROW_HASH = "field/", "segment/", "hash"
# As seen from a data set in the cache.
_CACHE_ROOT = "../.."


@dataclass(frozen=True)
class EncodedSplit:
    """One split's encoded files. `files` holds each file's path, from the data set's folder, and its rows."""

    files: list[tuple[str, int]]
    block_rows: int
    rows: int
    tasks: list[TaskTotals] = field(default_factory=list)
    # The fields that lack an id in some row. Format version 1 does not say.
    gaps: list[str] | None = None

    def read(self, folder: Location, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The rows, file by file."""
        for path, _ in self.files:
            with reading_encoded(folder / path) as location, location.open() as stream:
                yield pq.ParquetFile(stream, page_checksum_verification=True).read(columns)


@contextmanager
def reading_encoded(location: Location) -> Iterator[Location]:
    try:
        yield location
    except (OSError, pa.ArrowInvalid) as error:
        cure = "Run `fieldcut cache clear`, or prepare it again."
        raise FieldcutError(f"Cannot read the encoded file {location}: {error} {cure}") from None


def block_rows_for(ids: float) -> int:
    """The rows of a row group. A reader holds 64 of them, so rows with many ids get smaller ones."""
    return 2 ** int(np.clip(np.log2(2**19.5 / max(ids, 1)), 10, 14))


def raw_columns(schema: Schema, settings: DataSettings) -> list[str]:
    roles = [*settings.labels, settings.weight, settings.group, *settings.segments]
    return list(dict.fromkeys([*schema.columns, *filter(None, roles)]))


def encode_splits(
    tasks: Sequence[Task], schema: Schema, lookups: float, problems: Problems, cache: Cache, world: World
) -> tuple[dict[str, EncodedSplit], list[list[int]]]:
    """The splits, and for each task and each of its files a checksum of the rows in their places there.

    `lookups` is the number of ids in a row, which sets how many rows a reader can afford to hold. The `problems`
    found so far are reported along with those of all other rows.
    """
    block_rows, settings = block_rows_for(lookups), tasks[0].source.settings
    of_tasks = world.map(lambda task: _pieces(task, schema, settings, block_rows, cache, problems), tasks, "Encoding")
    Problems(ChainMap(*world.gather(problems))).report()
    paths = (path for of_task in of_tasks for piece in of_task.values() for path, _ in piece["files"])
    replicate(list(dict.fromkeys(str(Path(path).parent.relative_to(_CACHE_ROOT)) for path in paths)), cache, world)
    splits = {}
    for split in SPLITS:
        pieces = [of_task[split] for of_task in of_tasks if split in of_task]
        files = [file for piece in pieces for file in piece["files"]]
        of_files = [[TaskTotals(**each) for each in of_file] for piece in pieces for of_file in piece["totals"]]
        totals = [TaskTotals.summed(of_label) for of_label in zip(*of_files, strict=True)]
        gaps = sorted({name for piece in pieces for name in piece["gaps"]})
        splits[split] = EncodedSplit(files, block_rows, sum(rows for _, rows in files), totals, gaps)
    return splits, [np.sum([piece["checksums"] for piece in of_task.values()], axis=0).tolist() for of_task in of_tasks]


def write_shuffled(rows: pa.Table, path: Path, block_rows: int) -> None:
    shuffled = rows.take(np.random.default_rng(len(rows)).permutation(len(rows)))
    options = {"compression": "lz4", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(shuffled, path, row_group_size=block_rows, **options)


def _pieces(
    task: Task, schema: Schema, settings: DataSettings, block_rows: int, cache: Cache, problems: Problems
) -> dict[str, Any]:
    """The task's piece of each split. Only those not yet cached are encoded. After a problem, none is kept."""
    unit, clock = task.unit, task.rule.clock
    key = (
        (
            [file.identity for file in unit.files],
            unit.part.constants,
            unit.row_groups,
            task.source.side_identities,
            settings.text,
        ),
        (settings.label, settings.positive, settings.threshold, settings.weight, settings.group, settings.segments),
        (schema.fingerprint, block_rows, clock and (clock.column, clock.form), settings.group and unit.start),
    )
    entries = {split: cache.entry("pieces", key, task.selection(split)) for split in task.splits}
    with suppress(_Unsound), ExitStack() as stack:
        folders = {split: stack.enter_context(cache.building(at)) for split, at in entries.items() if not at.exists()}
        if folders:
            _encode(task, schema, settings, block_rows, folders, problems)
    if problems:
        return {}
    pieces = {split: load_document(Location.of(entry / "piece.json")) for split, entry in entries.items()}
    for split, entry in entries.items():
        files = enumerate(pieces[split]["files"])
        pieces[split]["files"] = [
            (f"{_CACHE_ROOT}/{entry.relative_to(cache.root)}/{n}.parquet", rows) for n, rows in files
        ]
    return pieces


class _Unsound(Exception):
    """Leaves a piece unbuilt."""


def _encode(
    task: Task, schema: Schema, settings: DataSettings, block_rows: int, folders: dict[str, Path], problems: Problems
) -> None:
    files: dict[str, list[int]] = {split: [] for split in folders}
    totals: dict[str, list[list[dict[str, Any]]]] = {split: [] for split in folders}
    gaps: dict[str, set[str]] = {split: set() for split in folders}
    starts = task.unit.part_starts
    checksums = {split: np.zeros(len(starts), np.int64) for split in folders}
    for split, numbers, rows in task.read(raw_columns(schema, settings), list(folders)):
        encoded = _encode_rows(rows, numbers, task, schema, settings, problems)
        if problems:
            continue  # The other rows may hold other problems.
        labels = [encoded[name].to_numpy() for name in label_columns(len(settings.labels))]
        weights, named = encoded["weight"].to_numpy(), zip(settings.labels, labels, strict=True)
        totals[split].append([vars(TaskTotals.of(name, own, weights, labels[0])) for name, own in named])
        parts = np.searchsorted(starts, numbers, "right") - 1
        np.add.at(
            checksums[split],
            parts,
            (mix(encoded[ROW_HASH].to_numpy() ^ mix(numbers - starts[parts])) >> 28).astype(np.int64),
        )
        write_shuffled(encoded, folders[split] / f"{len(files[split])}.parquet", block_rows)
        files[split].append(len(rows))
        gaps[split].update(name for name in schema.fields if has_gaps(encoded[FIELD + name]))
    if problems:
        raise _Unsound
    for split, folder in folders.items():
        save_document(
            Location.of(folder / "piece.json"),
            {
                "files": files[split],
                "gaps": sorted(gaps[split]),
                "checksums": checksums[split].tolist(),
                "totals": totals[split],
            },
        )


def _encode_rows(
    rows: pa.Table, numbers: Array, task: Task, schema: Schema, settings: DataSettings, problems: Problems
) -> pa.Table:
    labels = dict(zip(label_columns(len(settings.labels)), settings.labels, strict=True))
    encoders: dict[str, Callable[[], Any]] = {
        **{column: partial(read_label, rows, name, settings) for column, name in labels.items()},
        "weight": partial(read_weights, rows, settings),
        **{FIELD + name: partial(encode_field, name, schema, rows) for name in schema.fields},
    }
    columns = problems.of_sound(lambda name: encoders[name](), encoders, threaded)
    if problems:
        return rows
    hashes = mix(columns["label"]) + mix(columns["weight"].view(np.int32))
    for column in list(labels)[1:]:
        hashes = mix(hashes + mix(columns[column] + 1))
    for own in threaded(lambda name: field_hashes(name, schema, rows, columns[FIELD + name]), schema.fields):
        hashes = mix(hashes + own)
    clock = task.rule.clock
    for name in filter(None, [*settings.segments, settings.group, clock.column if clock else None]):
        with blaming(name, "Name a column of single values."):
            hashes = hashes if name in schema.fields else mix(hashes + hash_values(rows[name]))
    columns |= {SEGMENT + name: as_text(rows[name]) for name in settings.segments}
    if settings.group:
        columns["group"] = group_keys(rows[settings.group], numbers)
    if clock and clock.form:
        columns["day"] = clock.days(rows)
    return pa.table(columns | {ROW_HASH: hashes})
