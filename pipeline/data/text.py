"""Convert CSV, TSV and JSON Lines to Parquet, once. Delimited values stay text, so no id loses a digit."""

import functools
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import TextSettings
from fieldcut.pipeline.cache import Cache
from fieldcut.pipeline.data.files import JSON_SUFFIXES, InputFile

_ROW_GROUP_CELLS = 2**21


def converted(file: InputFile, settings: TextSettings, label: str, scoring: bool, cache: Cache) -> Path:
    """The file as Parquet. When `scoring`, rows with no values stay, since each row must get a score."""
    entry = cache.entry("text", file.identity, settings, label if settings.columns else None, scoring)
    if not entry.exists():
        with cache.building(entry) as folder, cache.scratch() as scratch:
            _convert(file, settings, label, scoring, _plain_copy(file, settings, scratch), folder / "rows.parquet")
    return entry / "rows.parquet"


def _plain_copy(file: InputFile, settings: TextSettings, scratch: Path) -> Path:
    """The file on local disk, uncompressed and in UTF-8, under a name that DuckDB cannot take for a glob."""
    location, copy = file.location, scratch / "rows"
    try:
        with location.filesystem.open_input_stream(location.path) as stream, copy.open("wb") as target:
            shutil.copyfileobj(pa.transcoding_input_stream(stream, settings.encoding, "utf-8"), target, 2**22)
    except (LookupError, UnicodeError, OSError) as error:
        raise FieldcutError(f"Cannot read {location} as {settings.encoding} text: {error}") from None
    return copy


def _convert(file: InputFile, settings: TextSettings, label: str, scoring: bool, source: Path, target: Path) -> None:
    import duckdb  # Jobs on Parquet or prepared data must run without it.

    options = {"memory_limit": "1GB", "temp_directory": str(source.parent), "autoinstall_known_extensions": False}
    is_json = any(suffix in JSON_SUFFIXES for suffix in PurePosixPath(file.location.name.lower()).suffixes)
    try:
        with duckdb.connect(config=options) as connection:  # type: ignore[arg-type]
            connection.execute("SET enable_progress_bar = false")
            if is_json:
                rows = connection.read_json(
                    str(source), sample_size=-1, hive_partitioning=False, map_inference_threshold=-1
                )
                names = rows.columns
            else:
                rows, names = _read_delimited(connection, source, file, settings, label)
            _write(rows, names, target, settings, scoring)
    except (duckdb.Error, OSError) as error:
        cause = " ".join(re.split(r"\n\s*\n|Possible|The search space", str(error))[0].split())[:400]
        cure = "Mend that line, or set data.text.delimiter or data.text.encoding."
        raise FieldcutError(
            f"Cannot read {file.location}: {cause.replace(str(source), file.location.name)} {cure}"
        ) from None


def _read_delimited(
    connection: Any, source: Path, file: InputFile, settings: TextSettings, label: str
) -> tuple[Any, list[str]]:
    def read(header: bool) -> Any:
        delimiter = {"sep": settings.delimiter} if settings.delimiter else {}
        return connection.read_csv(
            str(source), header=header, all_varchar=True, hive_partitioning=False, comment="", **delimiter
        )

    given = {name.lower(): name for name in settings.columns}
    if given:
        rows = read(header=False)
        (first,) = rows.limit(1).fetchall() or [()]
        if 2 * sum(str(value).strip().lower() in given for value in first) <= len(first):
            # Publishers leave the label out of their test files.
            names = [name for name in settings.columns if name != label or len(first) == len(given)]
            if len(names) != len(first):
                raise FieldcutError(
                    f"{file.location} has {len(first)} columns, but data.text.columns names {len(given)}. "
                    "Check the file, or set data.text.delimiter."
                )
            return rows, names
    rows = read(header=True)
    return rows, [given.get(name.lower(), name) for name in rows.columns]


def _write(rows: Any, names: list[str], target: Path, settings: TextSettings, scoring: bool) -> None:
    reader = rows.to_arrow_reader(max(2**12, _ROW_GROUP_CELLS // len(names)))
    with pq.ParquetWriter(target, _cleaned(reader.schema.empty_table(), names, settings).schema) as writer:
        for batch in reader:
            table = _cleaned(batch, names, settings)
            if not scoring and all(column.null_count for column in table.columns):
                table = table.filter(functools.reduce(pc.or_, (column.is_valid() for column in table.columns)))
            writer.write_table(table)


def _cleaned(rows: pa.Table | pa.RecordBatch, names: list[str], settings: TextSettings) -> pa.Table:
    columns = []
    for column in rows.columns:
        if pa.types.is_decimal(column.type):
            # DuckDB's type for JSON integers past 63 bits.
            column = column.cast(pa.string())
        if pa.types.is_string(column.type):
            column = pc.utf8_trim_whitespace(column)
            if settings.decimal == ",":
                column = pc.replace_substring_regex(column, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
            column = pc.if_else(pc.equal(column, ""), None, column)
        columns.append(column)
    return pa.table(columns, names=names)
