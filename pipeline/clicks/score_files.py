"""Match the rows of other trainers' score files to their labels, a bounded number at a time."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError, redact
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.clicks.scored_rows import in_parts, with_scores
from fieldcut.pipeline.data.fields.labels import negative_weight, read_label, read_weights
from fieldcut.pipeline.data.fields.times import name_words
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.hashing import hash_values
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array, BadValue, as_numbers, as_text, blaming, family, joined, plain
from fieldcut.pipeline.data.splits.clock import find_clock
from fieldcut.pipeline.data.splits.split import group_keys
from fieldcut.pipeline.data.stream.pieces import SEGMENT
from fieldcut.pipeline.runtime.buckets import BUCKET_ROWS, Buckets, bucket_count
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.judging.scored import Parts

MATCH_CURE = "Score the same test rows, in the same order or matched by key=COLUMN."
# The column that holds a row's place in its file. No user's column has this name.
_PLACE = "\0place"
_MANY_VALUES = ("one value", "another")


class ScoreFiles:
    """Score files from other trainers.

    The labels come from `data.test` or `data.path`, or else from the first file. Rows match by `key`, or by order.

    `unmatched` are the files whose rows are tied to the labels by their order alone. Once the parts are made,
    `checksum` stands for their content.
    """

    def __init__(
        self, paths: Sequence[str], score: str, key: str | None, settings: DataSettings, cache: Cache, world: World
    ) -> None:
        self._score, self._key, self._settings, self._cache, self._world = score, key, settings, cache, world
        truth_path = settings.test or settings.path or paths[0]
        self._truth = truth = Source(find_files(truth_path, settings.pattern), settings, cache, world.machine)
        unjoined = dataclasses.replace(settings, joins=[])
        self._sources = {
            path: truth if path == truth_path else Source(find_files(path), unjoined, cache, world.machine, [score])
            for path in dict.fromkeys(paths)
        }
        self.unmatched = [path for path, each in self._sources.items() if not key and settings.label not in each.types]
        others = [source for source in self._sources.values() if source is not truth]
        shared = [name for name in truth.types if name != score and any(name in other.types for other in others)]
        self._ids = list(dict.fromkeys(filter(None, [key, settings.group, *filter(_names_rows, shared)])))
        # For each file and id that differs from the labels' file, and for each file and id two of its values.
        self._differing: set[tuple[str, str]] = set()
        self._values: dict[tuple[str, str], set[str]] = defaultdict(set)
        self.checksum = 0

    def parts(self, full: Sequence[str], pruned: Sequence[str]) -> Parts:
        settings, truth, world = self._settings, self._truth, self._world
        roles = [settings.label, settings.weight, settings.time, *settings.segments]
        labelled = self._sorted(truth, [*filter(None, roles), *self._ids], "if labels are elsewhere, set data.test=")
        files = {}
        for path, source in self._sources.items():
            columns = [self._score, *(name for name in (settings.label, *self._ids) if name in source.types)]
            files[path] = self._sorted(source, columns, "name the scores with score=")
            if source.rows != truth.rows:
                raise _mismatch(path, f"{source.rows:,} against {truth.rows:,}")
        parts = in_parts(
            self._chunks(labelled, files, full, pruned), [truth.rows], True, self._cache.scratch_folder, world
        )
        differing, values, checksums = zip(*world.gather((self._differing, self._values, self.checksum)), strict=True)
        self.checksum = sum(checksums)
        for path, name in sorted(set().union(*differing)):
            # The id of a run or of a model names no row.
            if len(set().union(*(of_rank[path, name] for of_rank in values))) > 1:
                raise _mismatch(path, f"its '{name}' differs")
        return parts

    def _sorted(self, source: Source, columns: Sequence[str], purpose: str) -> Buckets:
        """A file's rows in buckets. Matching rows of all the files get the same bucket."""
        key, count = self._key, np.uint64(bucket_count(self._truth.rows))
        columns = list(dict.fromkeys([*columns, *filter(None, [key])]))
        source.require(columns, purpose)
        if not source.rows:
            raise FieldcutError(f"{source.parts[0].file.location} holds no rows. Check the path.")

        def chunks() -> Iterator[tuple[pa.Table, Array]]:
            for unit in self._world.share(source.units):
                for start, rows in source.read(unit, columns):
                    places = start + np.arange(len(rows))
                    rows = pa.table({name: plain(rows[name]) for name in columns} | {_PLACE: places})
                    yield rows, hash_values(rows[key]) % count if key else places // BUCKET_ROWS

        return Buckets(chunks(), self._cache.scratch_folder, self._world)

    def _chunks(
        self, labelled: Buckets, files: dict[str, Buckets], full: Sequence[str], pruned: Sequence[str]
    ) -> Iterator[pa.Table]:
        settings = self._settings
        clock = find_clock(self._truth, settings) if settings.time else None
        # The files have as many rows as the labels. So one with a key that those lack also lacks one of theirs.
        for bucket in labelled.keys():  # noqa: SIM118
            truth = self._ordered(labelled.read(bucket), self._truth)
            labels, places = read_label(truth, settings.label, settings), truth[_PLACE].to_numpy()
            weights = read_weights(truth, settings) * np.where(labels > 0, 1.0, negative_weight(settings, "test"))
            columns: dict[str, Any] = {"label": labels, "weight": weights}
            columns |= {SEGMENT + name: as_text(truth[name]) for name in settings.segments}
            if settings.group:
                columns["group"] = group_keys(truth[settings.group], places)
            if clock and clock.form:
                columns["day"] = clock.days(truth)
            scores = {path: self._scores(path, rows.read(bucket), truth, labels) for path, rows in files.items()}
            content = hashlib.sha256()
            for values in (*columns.values(), *scores.values()):
                content.update(
                    np.ascontiguousarray(values if isinstance(values, np.ndarray) else hash_values(values)).data
                )
            self.checksum += int(content.hexdigest(), 16)
            yield with_scores(pa.table(columns), places, *([scores[path] for path in side] for side in (full, pruned)))

    def _ordered(self, chunks: Sequence[pa.Table], source: Source) -> pa.Table:
        rows = pa.table({name: joined(name, [chunk[name] for chunk in chunks]) for name in chunks[0].column_names})
        if self._key is None:
            return rows.sort_by(_PLACE)
        keys = as_text(rows[self._key])
        if pc.count_distinct(keys).as_py() < len(rows):
            raise FieldcutError(
                f"key={self._key} is missing or repeated in {source.parts[0].file.location}. It must name each row."
            )
        return rows.take(pc.sort_indices(keys))

    def _scores(self, path: str, chunks: Sequence[pa.Table], truth: pa.Table, labels: Array) -> Array:
        settings, key = self._settings, self._key
        rows = self._ordered(chunks, self._sources[path]) if chunks else None
        if rows is None or len(rows) != len(truth) or (key and not _same(rows[key], truth[key])):
            raise _mismatch(path, f"its '{key}' differs")
        for name in (name for name in self._ids if name != key and name in rows.column_names):
            ids, seen = rows[name], self._values[path, name]
            if not _same(ids, truth[name]):
                self._differing.add((path, name))
            if len(seen) < 2:
                seen |= {str(ids[0])} if ids[1:].equals(ids[:-1]) else set(_MANY_VALUES)
        if settings.label in rows.column_names and not np.array_equal(
            read_label(rows, settings.label, settings), labels
        ):
            raise _mismatch(path, f"its '{settings.label}' differs")
        with blaming(self._score, f"Write probabilities, not logits, to {redact(path)}."):
            scores = as_numbers(rows[self._score])
            if len(outside := scores[~((scores >= 0) & (scores <= 1))]):
                raise BadValue(f"{outside[0]:g} is not between 0 and 1")
        return scores


def _mismatch(path: str, reason: str) -> FieldcutError:
    return FieldcutError(f"{redact(path)} does not hold the same rows as the labels: {reason}. {MATCH_CURE}")


def _names_rows(column: str) -> bool:
    """Whether files must agree on a column that they share. A logit or a seed may differ."""
    return name_words(column)[-1:] in (["id"], ["key"], ["row"], ["index"], ["uuid"], ["user"], ["item"], ["timestamp"])


def _same(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Whether two files' columns agree. Lists, and times that one file holds as text, cannot be compared as ids."""
    families = {family(first.type), family(second.type)}
    if families <= {"number", "string", "boolean"}:
        return as_text(first).equals(as_text(second))
    return first.type != second.type or first.equals(second)
