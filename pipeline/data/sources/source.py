"""Many files as one table, cut into units that ranks can read on their own."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError, Problems
from fieldcut.configs.checks import listed, suggest
from fieldcut.configs.data_settings import DataSettings, JoinSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.part import Part, open_part
from fieldcut.pipeline.data.sources.values import Array, as_text, family, joined, marks
from fieldcut.pipeline.runtime.replicas import replicate
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.pipeline.runtime.world import World

T = TypeVar("T")
_CHUNK_ROWS, _CHUNK_CELLS, _PEEK_ROWS = 2**17, 2**23, 2048


@dataclass(frozen=True)
class Unit:
    """Neighbouring row groups of one part; or a small part, whole, and `more` like it from its folder.

    `start` is the number of its first row in the whole source.
    """

    part: Part
    row_groups: range
    start: int
    rows: int
    more: tuple[Part, ...] = ()

    @property
    def files(self) -> list[InputFile]:
        return [part.file for part in (self.part, *self.more)]

    @property
    def part_starts(self) -> Array:
        """The number, in the whole source, of the first row of each of its files."""
        first = self.start - sum(self.part.row_groups[: self.row_groups.start])
        return first + np.cumsum([0, *(part.rows for part in (self.part, *self.more))])[:-1]

    def thinned(self, rows: int) -> "Unit":
        """With only as many of its small files as hold about that many rows."""
        more = evenly_spaced(self.more, max(2, -(-len(self.more) * rows // self.rows)))
        return dataclasses.replace(self, more=tuple(more))


@dataclass(frozen=True)
class _SideTable:
    key: str
    rows: pa.Table
    file: InputFile

    def rows_of(self, values: pa.Array) -> pa.Array:
        """The row of each key, or null if there is none."""
        keys, own = as_text(values), as_text(self.rows[self.key])
        found = pc.index_in(keys, own, skip_nulls=True)
        missing = keys.filter(found.is_null()).unique().drop_null()
        loose = [pc.utf8_ltrim(pc.utf8_lower(text), "0") for text in (missing, own)] if len(missing) else None
        if loose and len(near := missing.filter(pc.is_in(*loose))):
            raise FieldcutError(
                f"The key '{near[0]}' of '{self.key}' differs from one in {self.file.location} only in case or "
                "leading zeros. Write them alike."
            )
        return found


class Source:
    """Input files, read as one table.

    `types` holds each column's type, and `untyped` the columns whose strings may be numbers.

    `scored` names the columns of a model that is to score these rows.
    """

    def __init__(
        self, files: Sequence[InputFile], settings: DataSettings, cache: Cache, world: World, scored: Sequence[str] = ()
    ) -> None:
        self.settings, expected = settings, [*settings.labels, *scored]
        self.identities = [file.identity for file in files]
        places = [
            [folder / join.file for folder in (files[0].location.parent, files[0].root)] for join in settings.joins
        ]
        files = [file for file in files if not any(file.location in of_join for of_join in places)] or files
        parts = world.map(lambda file: open_part(file, settings.text, expected, bool(scored), cache), files)
        parts = _on_this_machine(parts, cache, world) if world.nodes > 1 else parts
        self.parts = [part for part in parts if part.rows] or parts
        self.empty = [part.file for part in parts if not part.rows]
        if self.empty:
            say(f"No rows in {listed([str(file.location) for file in self.empty], 8)}")
        if 0 < len(outputs := [part.file.location for part in parts if part.is_output]) < len(parts):
            raise FieldcutError(f"{outputs[0]} is an earlier output of fieldcut, among the input. Move it elsewhere.")
        self.types: dict[str, pa.DataType] = {}
        self.untyped: set[str] = set()
        for part in self.parts:
            self._add_columns(part.types, part.is_text)
            self._add_columns({key: pa.string() for key in part.partitions if key not in part.types}, True)
        cells_per_row = max(1, *(part.cells // max(part.rows, 1) for part in self.parts))
        # A power of two, so that a new part seldom moves the units that are already encoded.
        self.chunk_rows = min(_CHUNK_ROWS, 2 ** max((_CHUNK_CELLS // cells_per_row).bit_length() - 1, 10))
        self.units = self._joined(self._cut_into_units())
        self.rows = sum(unit.rows for unit in self.units)
        self._sides: dict[str, _SideTable] = {}
        for join, of_join in zip(settings.joins, places, strict=True):
            found = [InputFile.of(place, place.parent) for place in of_join if place.exists()]
            # Rows to score may come joined already. If they do not, `require` names what they lack.
            if not scored or (found and join.key in self.types):
                if not found:
                    raise FieldcutError(f"data.joins names {of_join[0]}, which does not exist. Check the name.")
                self._add_side(open_part(found[0], join.text, [join.key], False, cache), join, bool(scored))

    @property
    def side_identities(self) -> list[tuple[object, ...]]:
        return sorted({side.file.identity for side in self._sides.values()})

    def require(self, columns: Collection[str], purpose: str) -> None:
        """Check every part before any row is read."""
        Problems.each(lambda name: self._require(name, purpose), [name for name in columns if name not in self._sides])

    def read(self, unit: Unit, columns: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        """Chunks of the unit, each with the number of its first row."""
        part, start = unit.part, unit.start
        keys = [side.key for side in self._sides.values()] if self._sides.keys() & set(columns) else []
        batches: Iterable[Any] = part.read(unit.row_groups, [*columns, *keys], self.chunk_rows)
        if unit.more:
            batches = [
                pa.concat_tables(
                    threaded(lambda each: each.whole([*columns, *keys]), (part, *unit.more)), promote_options="default"
                )
            ]
        for batch in batches:
            yield start, pa.table({column: self._column(column, batch, part) for column in columns})
            start += len(batch)
            # Otherwise the gaps that each chunk leaves in the heap add up over a long input.
            pa.system_memory_pool().release_unused()

    def peek(self, columns: Sequence[str]) -> pa.Table:
        """A few thousand rows, from the start, the middle and the end."""
        chunks = [next(self.read(unit.thinned(_PEEK_ROWS), columns))[1] for unit in evenly_spaced(self.units, 3)]
        chunks = [rows.take(evenly_spaced(range(len(rows)), _PEEK_ROWS)) for rows in chunks]
        return pa.table({name: joined(name, [rows[name] for rows in chunks]) for name in columns})

    def _require(self, column: str, purpose: str) -> None:
        lacking = [part for part in self.parts if column not in part.types and column not in part.constants]
        if len(lacking) == len(self.parts) and not self.settings.of(column).optional:
            hint = " If the file has no header row, set data.text.columns." * lacking[0].is_text
            raise FieldcutError(
                f"{lacking[0].file.location} has no column '{column}' ({purpose}). {suggest(column, self.types)}{hint}"
            )
        if lacking and not self.settings.of(column).optional:
            raise FieldcutError(
                f"{lacking[0].file.location} lacks the column '{column}', which other files have. Pick the files with "
                f"data.pattern, or set data.fields.{column}.optional=true to read it as null there, or .kind=ignore."
            )
        typed = {family(part.types[column]): part for part in self.parts if column in part.types and not part.is_text}
        typed.pop("null", None)
        if len(typed) > 1 and not self.settings.of(column).kind:
            first, second = [f"{part.types[column]} in {part.file.location}" for part in typed.values()][:2]
            raise FieldcutError(
                f"Column '{column}' is {first} but {second}. "
                f"Rewrite one of them, or say how to read both with data.fields.{column}.kind=."
            )

    def _column(self, name: str, batch: pa.RecordBatch, part: Part) -> pa.Array:
        if name in part.types:
            return batch[name]
        if side := self._sides.get(name):
            return side.rows[name].take(side.rows_of(self._column(side.key, batch, part)))
        return pa.repeat(part.constants.get(name), len(batch))

    def _add_columns(self, types: dict[str, pa.DataType], untyped: bool) -> None:
        for name, kind in types.items():
            if family(self.types.get(name, pa.null())) == "null":
                self.types[name] = kind
            elif kind not in (self.types[name], pa.null()):
                self.untyped.add(name)  # Samples of parts whose types differ are joined as text.
        self.untyped.update(types if untyped else ())

    def _add_side(self, part: Part, join: JoinSettings, scoring: bool) -> None:
        self.require([join.key], "a key of data.joins")
        rows, location = part.whole(list(part.types)), part.file.location
        if join.key not in part.types or len(as_text(rows[join.key]).unique()) < len(rows):
            raise FieldcutError(f"{location} must have exactly one row for each '{join.key}' to be joined.")
        side = _SideTable(join.key, rows, part.file)
        added = {name: kind for name, kind in part.types.items() if name not in self.types}
        if not scoring and (twice := part.types.keys() - {*added, join.key}):
            raise FieldcutError(f"'{min(twice)}' is a column of both the data and {location}. Rename one.")
        chunks = (chunk for unit in self.units for _, chunk in self.read(unit, [join.key]))
        if not scoring and not any(marks(side.rows_of(chunk[join.key]).is_valid()).any() for chunk in chunks):
            raise FieldcutError(f"No '{join.key}' of the data is in {location}. Check the key of data.joins.")
        self._add_columns(added, part.is_text)
        self._sides |= dict.fromkeys(added, side)

    def _joined(self, units: Iterable[Unit]) -> list[Unit]:
        """Join neighbouring units.

        Small files share a unit, or each would cost as much Python as a whole chunk does.
        """
        groups: list[list[Unit]] = []
        rows = 0
        for unit in units:
            first, rows = groups[-1][0] if groups else None, rows + unit.rows
            if first and rows <= self.chunk_rows and _kind_of(first) == _kind_of(unit) is not None:
                groups[-1].append(unit)
            else:
                groups.append([unit])
                rows = unit.rows
        return [
            dataclasses.replace(
                group[0], rows=sum(unit.rows for unit in group), more=tuple(unit.part for unit in group[1:])
            )
            for group in groups
        ]

    def _cut_into_units(self) -> Iterator[Unit]:
        start = 0
        for part in self.parts:
            first = rows = 0
            for group, group_rows in enumerate(part.row_groups, 1):
                rows += group_rows
                if rows and (rows >= self.chunk_rows or group == len(part.row_groups)):
                    yield Unit(part, range(first, group), start, rows)
                    first, start, rows = group, start + rows, 0


def _on_this_machine(parts: Sequence[Part], cache: Cache, world: World) -> list[Part]:
    """The parts as this machine can read them. Text that another machine converted lies in that one's cache."""
    files = {index: Path(*Path(part.parquet.path).parts[-3:]) for index, part in enumerate(parts) if part.is_text}
    replicate([str(file.parent) for file in files.values()], cache, world)
    return [
        dataclasses.replace(part, parquet=Location.of(cache.root / files[index])) if index in files else part
        for index, part in enumerate(parts)
    ]


def _kind_of(unit: Unit) -> tuple[object, ...] | None:
    """What whole parts must share to be read as one."""
    return (unit.part.file.folder, list(unit.part.types.items())) if unit.rows == unit.part.rows else None


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]
