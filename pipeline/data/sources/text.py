"""Convert a text file to Parquet, once. Every value stays text, and only the schema gives it a type."""

import decimal
import io
import itertools
import json
import lzma
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import TextSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.sources.delimited import HEAD_LINES, delimited_tables
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.values import BadValue, text_column

_ROW_GROUP_CELLS, _JSON_ROWS = 2**21, 2048
_JSON_NAME, _JSON_START = r"(?i)\.(jsonl?|ndjson)\b(?!\.[ct]sv)", r'\s*(\[\s*)?\{\s*["}]'
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".deflate": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


def converted(file: InputFile, settings: TextSettings, expected: Sequence[str], scoring: bool, cache: Cache) -> Path:
    """The Parquet copy of a text file.

    The header is known by its `expected` columns, the label first. When `scoring`, rows with no values stay.
    """
    entry, location = cache.entry("text", file.identity, settings, expected, scoring), file.location
    if entry.exists():
        return entry / "rows.parquet"
    suffix = Path(location.name.lower()).suffix
    try:
        with cache.building(entry) as folder, cache.scratch() as scratch:
            stream = location.filesystem.open_input_stream(location.path, _CODECS.get(suffix))
            with (
                stream,
                io.TextIOWrapper(
                    lzma.open(stream) if suffix == ".xz" else stream, settings.encoding, newline=""
                ) as text,
            ):
                head = [line.removeprefix("\ufeff") for line in itertools.islice(text, HEAD_LINES)]
                if re.search(_JSON_NAME, location.name) or (
                    re.match(_JSON_START, "".join(head)) and not settings.delimiter
                ):
                    tables = _json_tables(head, text, scratch)
                else:
                    tables = delimited_tables(head, text, settings, expected, scoring)
                _write(tables, folder / "rows.parquet")
            file.require_unchanged()
    except UnicodeEncodeError as error:
        raise FieldcutError(
            f"{location} holds half of a character, in {error.object[:40]!r}. Mend the value."
        ) from None
    except (LookupError, UnicodeError) as error:
        cure = "Set data.text.encoding; or if it is neither text nor Parquet, convert it or set data.pattern."
        raise FieldcutError(f"Cannot read {location} as {settings.encoding}: {error}. {cure}") from None
    except (BadValue, OSError, EOFError, lzma.LZMAError) as error:
        raise FieldcutError(f"Cannot read {location}: {error}") from None
    return entry / "rows.parquet"


def _write(tables: Iterator[pa.Table], target: Path) -> None:
    group = [next(tables, pa.table({}))]
    with pq.ParquetWriter(target, group[0].schema) as writer:
        for table in tables:
            if len(group) * len(table) * table.num_columns >= _ROW_GROUP_CELLS:
                writer.write_table(pa.concat_tables(group))
                group.clear()
            group.append(table)
        writer.write_table(pa.concat_tables(group))


def _json_tables(head: list[str], rest: Iterable[str], scratch: Path) -> Iterator[pa.Table]:
    """JSON lines as tables. Any line may bring a new key, so the rows wait on disk until all the keys are known."""
    lines: Iterable[str] = itertools.chain(head, rest)
    # A file that is one JSON list counts as one line of many rows.
    lines = ["".join(lines)] if "".join(head).lstrip().startswith("[") else lines
    rows = itertools.chain.from_iterable(
        _json_rows(line, number) for number, line in enumerate(lines, 1) if line.strip()
    )
    names, paths = dict[str, str](), list[Path]()
    while chunk := list(itertools.islice(rows, _JSON_ROWS)):
        for name in dict.fromkeys(itertools.chain(*chunk)):
            if (other := names.setdefault(name.strip().lower(), name)) != name:
                raise BadValue(f"it has both the keys '{other}' and '{name}'. Spell them alike, or rename one.")
        columns = {name: text_column([row.get(name) for row in chunk]) for name in names.values()}
        paths.append(scratch / str(len(paths)))
        with pa.ipc.new_file(paths[-1], (table := pa.table(columns)).schema) as writer:
            writer.write_table(table)
    every_key = pa.schema(dict.fromkeys(names.values(), pa.string())).empty_table()
    for path in paths:
        yield pa.concat_tables([every_key, pa.ipc.open_file(path).read_all()], promote_options="default")


def _json_rows(line: str, number: int) -> list[dict[str, Any]]:
    try:
        value = _decode(line)
    except json.JSONDecodeError as error:
        raise BadValue(f"line {number:,} is not JSON ({error.msg}). Write one whole object a line.") from None
    rows = value if isinstance(value, list) else [value]
    if not all(isinstance(row, dict) for row in rows):
        raise BadValue(f"line {number:,} is not a JSON object. Write one object a line.")
    return rows


_decode = json.JSONDecoder(parse_float=decimal.Decimal).decode
