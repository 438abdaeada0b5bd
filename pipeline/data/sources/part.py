"""One input file, read as Parquet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import TextSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.ownership import SEAL
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.files import PARQUET_SUFFIXES, InputFile, partitions_of
from fieldcut.pipeline.data.sources.text import converted
from fieldcut.pipeline.data.sources.values import type_without_views, without_views


@dataclass(frozen=True)
class Part:
    """One input file.

    `partitions` come from the folders below the given path, and `constants` also from that path itself.

    `cells` counts its values, with lists and long strings counting for several.
    """

    file: InputFile
    parquet: Location
    types: dict[str, pa.DataType]
    partitions: dict[str, str | None]
    constants: dict[str, str | None]
    row_groups: list[int]
    column_bytes: dict[str, int]
    cells: int
    is_output: bool

    @property
    def rows(self) -> int:
        return sum(self.row_groups)

    @property
    def is_text(self) -> bool:
        return self.parquet.path != self.file.location.path

    def read(self, row_groups: range, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        left = sum(self.row_groups[row_groups.start : row_groups.stop])
        with _reading(self.file, self.parquet) as reader:
            for batch in reader.iter_batches(size, row_groups, self._stored(columns)):
                yield without_views(batch)
                left -= len(batch)
            if left:
                raise pa.ArrowInvalid("It holds other rows than its footer says.")

    def whole(self, columns: Sequence[str]) -> pa.Table:
        with _reading(self.file, self.parquet) as reader:
            return without_views(reader.read(self._stored(columns), use_threads=False))

    def _stored(self, columns: Sequence[str]) -> list[str]:
        """The stored columns to read. There is at least one, to count the rows by."""
        return [name for name in dict.fromkeys(columns) if name in self.types] or list(self.types)[:1]


def open_part(file: InputFile, text: TextSettings, expected: Sequence[str], scoring: bool, cache: Cache) -> Part:
    parquet = file.location
    if not parquet.name.lower().endswith(PARQUET_SUFFIXES):
        with parquet.open() as stream:
            is_text = stream.read(4) != b"PAR1"
        parquet = Location.of(converted(file, text, expected, scoring, cache)) if is_text else parquet
    with _reading(file, parquet) as reader:
        schema, metadata = reader.schema_arrow, reader.metadata
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise FieldcutError(f"{file.location} has more than one column named '{repeated[0]}'. Rename one.")
    # pandas stores its row index under this name.
    types = {
        column.name: type_without_views(column.type)
        for column in schema
        if not column.name.startswith("__index_level_")
    }
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    column_bytes, cells = Counter[str](), 0
    for index in range(metadata.num_columns):
        path, chunks = metadata.schema.column(index).path, [group.column(index) for group in groups]
        column_bytes[path if path in types else path.rsplit(".", 2)[0]] += sum(c.total_compressed_size for c in chunks)
        cells += sum(max(chunk.num_values, chunk.total_uncompressed_size // 32) for chunk in chunks)
    partitions = partitions_of(file.folder)
    constants = partitions_of(file.root.path) | partitions
    return Part(
        file,
        parquet,
        types,
        partitions,
        constants,
        [g.num_rows for g in groups],
        dict(column_bytes),
        cells,
        SEAL in (metadata.metadata or {}),
    )


@contextmanager
def _reading(file: InputFile, parquet: Location) -> Iterator[pq.ParquetFile]:
    # Spark's INT96 times, read as nanoseconds, would wrap around after the year 2262.
    options = {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
    try:
        with parquet.open() as stream:
            yield pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False, **options)
    except (OSError, pa.ArrowInvalid) as error:
        file.require_unchanged()
        cause = str(error).splitlines()[0]
        raise FieldcutError(f"Cannot read {file.location}: {cause} Replace the file, or leave it out.") from None
    file.require_unchanged()
