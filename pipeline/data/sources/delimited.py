"""CSV and its kin to tables of text. The header decides the delimiter, and the settings decide the quoting."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.configs.data_settings import TextSettings
from fieldcut.pipeline.data.sources.values import BadValue, matches

HEAD_LINES, _TITLE_CELLS, _TABLE_CELLS = 20, 4, 2**17
_DELIMITERS = (",", "\t", ";", "|", "\x01", "::", " ")
_QUOTING: dict[str | None, dict[str, Any]] = {"none": {"quoting": csv.QUOTE_NONE}, "backslash": {"escapechar": "\\"}}
_QUOTING_CURE = "If quotes are plain text there, set data.text.quoting=none; for Spark's \\\", set it to backslash."
_SWALLOWED_CURE = "If that is one value, set data.text.quoting=rfc4180; if quotes are plain text, set it to none."
# It stands in for a delimiter of several characters, which Python's reader does not take.
_STAND_IN = "\x1f"
_COMMA_NUMBER = r"^ *[-+]?(\d*|[1-9]\d?\d?(\.\d{3})+)(,\d+([eE][-+]?\d+)?)? *$"
_RECBOLE_TYPE = r":(token|float)(_seq)?$"
csv.field_size_limit(2**24)


def delimited_tables(
    head: list[str], rest: Iterable[str], settings: TextSettings, expected: Sequence[str], scoring: bool
) -> Iterator[pa.Table]:
    if not "".join(head).strip():
        return
    if "\0" in "".join(head):
        raise UnicodeError("it holds NUL characters")
    delimiter, names, skipped = _header(head, settings, expected)
    spaced = delimiter == " " or f"{delimiter} " in head[max(skipped - 1, 0)]
    reader = _reader(itertools.chain(head, rest), delimiter, settings, spaced, skipped)
    rows, line, decimals = list[str](), skipped, dict[int, bool]() if settings.decimal == "," else None
    try:
        for row in reader:
            first, line = line + 1, skipped + reader.line_num
            if line > first + 1 and not settings.quoting and _holds_rows(row, reader.dialect.delimiter):
                raise BadValue(f"a quote on line {first:,} swallows the rows up to line {line:,}. {_SWALLOWED_CURE}")
            if len(row) != len(names) and (row := _fitted(row, names, first)) == []:
                continue
            if row[0] in names and set(row) == set(names):
                raise BadValue(f"line {first:,} repeats the header. Remove it, or keep the files apart in a folder.")
            if scoring or any(row):
                rows.append("\0".join(row))
            if len(rows) * len(names) >= _TABLE_CELLS:
                yield _table(rows, names, delimiter, decimals)
                rows = []
    except csv.Error as error:
        raise BadValue(f"line {line + 1:,} is not quoted as RFC 4180 asks ({error}). {_QUOTING_CURE}") from None
    yield _table(rows, names, delimiter, decimals)


def _reader(lines: Iterable[str], delimiter: str, settings: TextSettings, spaced: bool = True, skipped: int = 0) -> Any:
    if len(delimiter) > 1:
        lines = (line.replace(delimiter, _STAND_IN) for line in lines)
    if settings.quoting == "backslash":
        # Only a quote or a backslash is escaped. Python's reader would also eat the backslash of \N.
        lines = (re.sub(r'(\\["\\])|\\', lambda found: found[1] or "\\\\", line) for line in lines)
    mark, quoting = _STAND_IN if len(delimiter) > 1 else delimiter, _QUOTING.get(settings.quoting, {})
    return csv.reader(
        itertools.islice(lines, skipped, None), delimiter=mark, skipinitialspace=spaced, strict=True, **quoting
    )


def _header(head: list[str], settings: TextSettings, expected: Sequence[str]) -> tuple[str, list[str], int]:
    """The delimiter, the column names with "" for an unnamed column, and the number of lines before the data."""
    given, known = {name.lower(): name for name in settings.columns}, {*expected, *settings.columns}
    first: list[tuple[str, list[str], int]] = []
    named = None
    for start in (start for start, line in enumerate(head) if line.strip()):
        readings = []
        for delimiter in [settings.separator] if settings.delimiter else _DELIMITERS:
            with suppress(csv.Error):
                reader = _reader(head[start:], delimiter, settings)
                cells = [cell.strip() for cell in next(reader, [])] or [""]
                # NumPy puts this before its header.
                if (cells[0] == "#" and delimiter == " ") or cells[0].removeprefix("# ") in known:
                    cells = cells[1:] if cells[0] == "#" else [cells[0].removeprefix("# "), *cells[1:]]
                cells = [given.get(cell.lower(), cell) for cell in cells]
                cells = cells if known.intersection(cells) else [re.sub(_RECBOLE_TYPE, "", cell) for cell in cells]
                readings.append((delimiter, cells, start + reader.line_num))
        # A title is full of spaces, so they part a header only if they part the last line alike.
        readings = [each for each in readings if each[0] != " " or len(each[1]) == len(head[-1].split())]
        readings.sort(key=lambda each: (-len(known.intersection(each[1])), -len(each[1]) * (each[0] != " ")))
        first = first or readings
        names_columns = readings and len(known.intersection(readings[0][1])) > len(given) // 2
        if names_columns and (not named or len(readings[0][1]) > len(named[1])):
            named = readings[0]  # It may yet be a title that happens to name a column, above a wider header.
        # Titles may stand above the header, but rows may not.
        elif named or any(sum(map(bool, cells)) > _TITLE_CELLS for delimiter, cells, _ in readings if delimiter != " "):
            break
    if named or not given:
        return named or (first or [(",", [], 0)])[0]
    # Publishers leave the label out of their test files.
    for names in (settings.columns, [name for name in settings.columns if name != expected[0]]):
        for delimiter, cells, _ in first:
            if len(cells) == len(names):
                return delimiter, names, 0
    raise BadValue(f"its first line lacks the {len(given)} columns of data.text.columns. Set data.text.delimiter.")


def _holds_rows(row: list[str], delimiter: str) -> bool:
    """Whether a value's inner lines are all whole rows, as when two stray quotes pair up."""
    inner_lines = (value.splitlines()[1:-1] for value in row)
    return len(row) > 1 and any(
        lines and all(line.count(delimiter) == len(row) - 1 for line in lines) for lines in inner_lines
    )


def _fitted(row: list[str], names: list[str], line: int) -> list[str]:
    """A row with as many values as the header has.

    Only a blank line, or separators at the end of a line, may change the number of values.
    """
    if not "".join(row).strip():
        return [""] if len(names) == 1 else []
    if any(row[len(names) :]) or any(names[len(row) :]):
        raise BadValue(
            f"line {line:,} has {len(row)} values, where the header has {len(names)}. "
            "Mend the line, or set data.text.delimiter or data.text.quoting."
        )
    return [*row, *[""] * len(names)][: len(names)]


def _table(rows: list[str], names: list[str], delimiter: str, decimals: dict[int, bool] | None) -> pa.Table:
    """Rows of text as a table. Unnamed columns go: they come from a trailing separator, or hold a data frame's index.

    With `decimals`, the first values of each column settle there whether its commas are decimal ones.
    """
    lines = pa.array([row.replace(_STAND_IN, delimiter) for row in rows] if len(delimiter) > 1 else rows, pa.string())
    cells = pc.split_pattern(lines, "\0").flatten()
    if len(cells) != len(rows) * len(names):
        raise BadValue("it holds NUL characters, as a file does that was damaged in writing. Replace it.")
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    columns = [cells.take(np.arange(index, len(cells), len(names))) for index, name in enumerate(names) if name]
    for index, column in enumerate(columns):
        if decimals is not None and column.null_count < len(column):
            is_number = matches(column, _COMMA_NUMBER)
            # Lists such as 1,2,3 and numbers such as 0.5 show that a column is something else.
            if decimals.setdefault(index, not (matches(column, r"^[-\d,. ]*\d[,.][\d,. ]*$") & ~is_number).any()):
                pointed = pc.replace_substring(pc.replace_substring(column, ".", ""), ",", ".")
                columns[index] = pc.if_else(is_number, pointed, column)
    return pa.table(columns, list(filter(None, names)))
