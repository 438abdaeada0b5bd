"""Many files as one table, cut into units that ranks can read on their own."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.checks import suggest
from fieldcut.configs.data_settings import DataSettings, TextSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.files import PARQUET_SUFFIXES, InputFile, input_file
from fieldcut.pipeline.data.sources.text import converted
from fieldcut.pipeline.data.sources.values import as_text, family
from fieldcut.pipeline.runtime.world import World

_CHUNK_ROWS, _CHUNK_CELLS = 2**17, 2**23


@dataclass(frozen=True)
class Part:
    """One input file as Parquet. The strings of a text file may be numbers.

    `cells` counts its values, with lists and long strings counting for several.
    """

    file: InputFile
    parquet: Location
    is_text: bool
    types: dict[str, pa.DataType]
    row_groups: list[int]
    column_bytes: dict[str, int]
    cells: int


@dataclass(frozen=True)
class Unit:
    """Neighbouring row groups of one part. `start` is the number of its first row in the whole source."""

    part: Part
    row_groups: range
    start: int
    rows: int


@dataclass(frozen=True)
class _SideTable:
    key: str
    rows: pa.Table
    identity: tuple[object, ...]


class Source:
    """`types` holds each column's type, and `untyped` the columns whose strings may be numbers."""

    def __init__(
        self, files: Sequence[InputFile], settings: DataSettings, cache: Cache, world: World, scoring: bool = False
    ) -> None:
        self.settings = settings
        self.parts = world.map(lambda file: _open_part(file, settings.text, settings.label, scoring, cache), files)
        self.parts = [part for part in self.parts if sum(part.row_groups)] or self.parts
        self.types: dict[str, pa.DataType] = {}
        self.untyped: set[str] = set()
        for part in self.parts:
            self._add_columns(part.types, part.is_text)
            self._add_columns({key: pa.string() for key in part.file.partitions if key not in part.types}, True)
        self._sides: dict[str, _SideTable] = {}
        for join in settings.joins:
            location = files[0].location.parent / join.file
            if location.exists() and join.key in self.types:
                side = _open_part(input_file(location, location.parent), join.text, "", False, cache)
                self._add_side(side, join.key)
        cells_per_row = max(1, *(part.cells // max(sum(part.row_groups), 1) for part in self.parts))
        # A power of two, so that a new part seldom moves the units that are already encoded.
        self.chunk_rows = min(_CHUNK_ROWS, 2 ** max((_CHUNK_CELLS // cells_per_row).bit_length() - 1, 10))
        self.units = list(self._cut_into_units())
        self.rows = sum(unit.rows for unit in self.units)

    @property
    def side_identities(self) -> list[tuple[object, ...]]:
        return sorted({side.identity for side in self._sides.values()})

    def require(self, columns: Collection[str], purpose: str) -> None:
        """Check every part before any row is read."""
        for column in columns:
            if column in self._sides:
                continue
            lacking = [part for part in self.parts if not _provides(part, column)]
            if len(lacking) == len(self.parts) and not self.settings.of(column).optional:
                hint = " If the file has no header row, set data.text.columns." * lacking[0].is_text
                raise FieldcutError(
                    f"{lacking[0].file.location} has no column '{column}' ({purpose}). "
                    f"{suggest(column, self.types)}{hint}"
                )
            if lacking and not self.settings.of(column).optional:
                raise FieldcutError(
                    f"{lacking[0].file.location} lacks the column '{column}', which other files have. Set "
                    f"data.fields.{column}.optional=true to read it as null there, or .kind=ignore to leave it out."
                )
            self._require_one_family(column)

    def read(self, unit: Unit, columns: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        """Chunks of the unit, each with the number of its first row."""
        part, start = unit.part, unit.start
        keys = [self._sides[column].key for column in columns if column in self._sides]
        stored = [column for column in dict.fromkeys([*columns, *keys]) if column in part.types]
        with _reading(part.file), part.parquet.open() as stream:
            reader = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)
            for batch in reader.iter_batches(self.chunk_rows, unit.row_groups, stored or list(part.types)[:1]):
                yield start, pa.table({column: self._column(column, batch, part) for column in columns})
                start += len(batch)
                # Otherwise the gaps that each chunk leaves in the heap add up over a long input.
                pa.system_memory_pool().release_unused()

    def _column(self, name: str, batch: pa.RecordBatch, part: Part) -> pa.Array:
        if name in part.types:
            return batch[name]
        if side := self._sides.get(name):
            return side.rows[name].take(pc.index_in(as_text(batch[side.key]), as_text(side.rows[side.key])))
        partitions = part.file.outer_partitions | part.file.partitions
        return pa.repeat(partitions[name], len(batch)) if name in partitions else pa.nulls(len(batch))

    def _add_columns(self, types: dict[str, pa.DataType], untyped: bool) -> None:
        for name, kind in types.items():
            if family(self.types.get(name, pa.null())) == "null":
                self.types[name] = kind
            if untyped:
                self.untyped.add(name)

    def _add_side(self, side: Part, key: str) -> None:
        rows = pq.read_table(side.parquet.path, filesystem=side.parquet.filesystem)
        if key not in side.types or len(as_text(rows[key]).unique()) < len(rows):
            raise FieldcutError(f"{side.file.location} must have exactly one row for each '{key}' to be joined.")
        added = {name: kind for name, kind in side.types.items() if name not in self.types}
        self._add_columns(added, side.is_text)
        self._sides |= dict.fromkeys(added, _SideTable(key, rows, side.file.identity))

    def _require_one_family(self, column: str) -> None:
        typed = {family(part.types[column]): part for part in self.parts if column in part.types and not part.is_text}
        typed.pop("null", None)
        if len(typed) > 1 and ("list" in typed or not self.settings.of(column).kind):
            first, second = [f"{part.types[column]} in {part.file.location}" for part in typed.values()][:2]
            raise FieldcutError(
                f"Column '{column}' is {first} but {second}. "
                f"Rewrite one of them, or say how to read both with data.fields.{column}.kind=."
            )

    def _cut_into_units(self) -> Iterator[Unit]:
        start = 0
        for part in self.parts:
            first = rows = 0
            for group, group_rows in enumerate(part.row_groups, 1):
                rows += group_rows
                if rows and (rows >= self.chunk_rows or group == len(part.row_groups)):
                    yield Unit(part, range(first, group), start, rows)
                    first, start, rows = group, start + rows, 0


def _provides(part: Part, column: str) -> bool:
    return column in part.types or column in part.file.partitions or column in part.file.outer_partitions


@contextmanager
def _reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        cause = str(error).splitlines()[0]
        raise FieldcutError(f"Cannot read {file.location}: {cause} Replace the file, or leave it out.") from None


def _open_part(file: InputFile, text: TextSettings, label: str, scoring: bool, cache: Cache) -> Part:
    with _reading(file), file.location.open() as stream:
        is_text = not file.location.name.lower().endswith(PARQUET_SUFFIXES) and stream.read(4) != b"PAR1"
    parquet = Location.of(converted(file, text, label, scoring, cache)) if is_text else file.location
    with _reading(file), parquet.open() as stream:
        reader = pq.ParquetFile(stream)
    schema, metadata = reader.schema_arrow, reader.metadata
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise FieldcutError(f"{file.location} has more than one column named '{repeated[0]}'. Rename one.")
    # pandas stores its row index under this name.
    types = {column.name: column.type for column in schema if not column.name.startswith("__index_level_")}
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    column_bytes: Counter[str] = Counter()
    cells = 0
    for index in range(metadata.num_columns):
        path = metadata.schema.column(index).path
        name = path if path in types else path.rpartition(".list.")[0]
        chunks = [group.column(index) for group in groups]
        column_bytes[name] += sum(chunk.total_compressed_size for chunk in chunks)
        cells += sum(max(chunk.num_values, chunk.total_uncompressed_size // 32) for chunk in chunks)
    return Part(file, parquet, is_text, types, [group.num_rows for group in groups], dict(column_bytes), cells)
