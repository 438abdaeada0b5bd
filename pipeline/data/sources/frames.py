"""Tables that a caller holds in memory: Arrow's own, and pandas or Polars frames."""

import hashlib
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.sources.values import without_views

_ROW_GROUP = 2**17


def as_table(frame: Any) -> pa.Table:
    """Any frame as an Arrow table. A pandas index becomes a column only if it has a name."""
    try:
        table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise FieldcutError(
            f"Cannot read the {type(frame).__name__} as a table: {error}. "
            "Give an Arrow table, or a pandas or Polars frame whose columns each have one type."
        ) from None
    unnamed = [name for name in table.column_names if re.fullmatch(r"__index_level_\d+__", name)]
    return without_views(table.drop_columns(unnamed).replace_schema_metadata())


def cached_file(frame: Any, cache: Cache) -> Path:
    """The frame as Parquet. The same rows get the same file, so their encoding is reused and their run can resume."""
    with cache.scratch() as scratch:
        pq.write_table(as_table(frame), written := scratch / "rows.parquet", _ROW_GROUP)
        with written.open("rb") as file:
            entry = cache.entry("frames", hashlib.file_digest(file, "sha256").hexdigest())
        if not entry.exists():
            with cache.building(entry) as folder:
                written.rename(folder / written.name)
    return entry / written.name
