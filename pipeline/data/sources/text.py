"""Convert CSV, TSV and JSON Lines to Parquet, once. Delimited values stay text, so no id loses a digit."""

import functools
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import TextSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.sources.files import JSON_SUFFIXES, InputFile

_ROW_GROUP_CELLS, _HEADER_ROWS = 2**21, 10


def converted(file: InputFile, settings: TextSettings, label: str, scoring: bool, cache: Cache) -> Path:
    """The file as Parquet. When `scoring`, rows with no values stay, since each row must get a score."""
    entry = cache.entry("text", file.identity, settings, label, scoring)
    if not entry.exists():
        with cache.building(entry) as folder, cache.scratch() as scratch:
            _convert(file, settings, label, scoring, _plain_copy(file, settings, scratch), folder / "rows.parquet")
    return entry / "rows.parquet"


def _plain_copy(file: InputFile, settings: TextSettings, scratch: Path) -> Path:
    """The file on local disk as plain UTF-8 lines, under a name that DuckDB cannot take for a glob."""
    location, copy = file.location, scratch / "rows"
    try:
        with location.filesystem.open_input_stream(location.path) as stream, copy.open("w", encoding="utf-8") as target:
            # A line of only spaces would make DuckDB take the file for one column.
            lines = io.TextIOWrapper(stream, settings.encoding)
            target.writelines(line for line in lines if line[0] != " " or line.strip(" \n"))
    except (LookupError, UnicodeError) as error:
        raise FieldcutError(
            f"Cannot read {location} as {settings.encoding}: {error}. Set data.text.encoding."
        ) from None
    except OSError as error:
        raise FieldcutError(f"Cannot convert {location}: {error}") from None
    return copy


def _convert(file: InputFile, settings: TextSettings, label: str, scoring: bool, source: Path, target: Path) -> None:
    import duckdb  # Jobs on Parquet or prepared data must run without it.

    options: Any = {"memory_limit": "1GB", "temp_directory": str(source.parent), "autoinstall_known_extensions": False}
    is_json = any(suffix in JSON_SUFFIXES for suffix in PurePosixPath(file.location.name.lower()).suffixes)
    if not source.stat().st_size:
        raise FieldcutError(f"{file.location} is empty. Check the path.")
    try:
        with duckdb.connect(config=options) as connection:
            connection.execute("SET enable_progress_bar = false")
            if is_json:
                rows = connection.read_json(
                    str(source), sample_size=-1, hive_partitioning=False, map_inference_threshold=-1
                )
                names, skipped = rows.columns, 0
            else:
                given: Any = {"sep": settings.delimiter} if settings.delimiter else {}
                rows = connection.read_csv(
                    str(source), header=False, all_varchar=True, hive_partitioning=False, comment="", **given
                )
                names, skipped = _header(rows.limit(_HEADER_ROWS).fetchall(), file, settings, label)
            _write(rows, names, skipped, target, settings, scoring)
    except (duckdb.Error, OSError) as error:
        cause = " ".join(re.split(r"\n\s*\n|Possible|The search space", str(error))[0].split())[:400]
        cure = "Check that every line has the same columns, or set data.text.delimiter."
        raise FieldcutError(
            f"Cannot read {file.location}: {cause.replace(str(source), file.location.name)} {cure}"
        ) from None


def _header(
    head: Sequence[Sequence[str | None]], file: InputFile, settings: TextSettings, label: str
) -> tuple[list[str], int]:
    """The column names, with "" for an unnamed column, and the number of rows before the data."""
    rows = [[(cell or "").strip() for cell in row] for row in head] or [[""]]
    given = {name.lower(): name for name in settings.columns}
    if not given:
        # A spreadsheet's title rows stand above the row that names the label.
        header = next((number for number, row in enumerate(rows) if label and label in row), 0)
        return rows[header], header + 1
    if 2 * sum(cell.lower() in given for cell in rows[0]) > len(rows[0]):
        return [given.get(cell.lower(), cell) for cell in rows[0]], 1
    # Publishers leave the label out of their test files.
    names = [name for name in settings.columns if name != label or len(rows[0]) == len(given)]
    if len(names) != len(rows[0]):
        raise FieldcutError(
            f"{file.location} has {len(rows[0])} columns, but data.text.columns names {len(given)}. "
            "Check the file, or set data.text.delimiter."
        )
    return names, 0


def _write(rows: Any, names: list[str], skipped: int, target: Path, settings: TextSettings, scoring: bool) -> None:
    reader = rows.to_arrow_reader(max(2**12, _ROW_GROUP_CELLS // len(names)))
    with pq.ParquetWriter(target, _cleaned(reader.schema.empty_table(), names, settings).schema) as writer:
        for batch in reader:
            table, skipped = _cleaned(batch, names, settings).slice(skipped), max(skipped - len(batch), 0)
            if not scoring and table.columns and all(column.null_count for column in table.columns):
                table = table.filter(functools.reduce(pc.or_, (column.is_valid() for column in table.columns)))
            writer.write_table(table)


def _cleaned(rows: pa.Table | pa.RecordBatch, names: list[str], settings: TextSettings) -> pa.Table:
    """Unnamed columns go: they come from a trailing separator, or hold a data frame's index."""
    columns = []
    for column in itertools.compress(rows.columns, names):
        if pa.types.is_decimal(column.type):
            # DuckDB's type for JSON integers past 63 bits.
            column = column.cast(pa.string())
        if pa.types.is_string(column.type):
            column = pc.utf8_trim_whitespace(column)
            if settings.decimal == ",":
                column = pc.replace_substring_regex(column, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
            column = pc.if_else(pc.equal(column, ""), None, column)
        columns.append(column)
    return pa.table(columns, names=list(filter(None, names)))
