"""Recognise columns of times, and read them as seconds since 1970 in UTC."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.pipeline.data.sources.values import (
    NUMBER_PATTERN,
    Array,
    BadValue,
    as_numbers,
    as_text,
    family,
    per_distinct,
    plain,
    without_missing_words,
)

DAY = 86_400
# Timestamps, dates, ISO 8601 text, or seconds to nanoseconds since 1970.
STANDARD = "standard"
# Days since 30 December 1899.
SPREADSHEET = "spreadsheet"
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "ds", "day", "hour", "at", "epoch", "pt"}
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?(Z| ?UTC|[-+]\d\d(:?\d\d)?)?)?$"
_MONTH_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WRITTEN = {
    "%Y/%m/%d": r"^\d{4}/\d\d?/\d\d?$",
    "%d.%m.%Y": r"^[0-3]?\d\.[01]?\d\.(19|20)\d\d$",
    "%d %b %Y": rf"^\d\d? {_MONTH} \d{{4}}$",
    "%d-%b-%Y": rf"^\d\d?-{_MONTH}-\d{{4}}$",
    "%d-%b-%y": rf"^\d\d?-{_MONTH}-\d\d$",
    "%b %d, %Y": rf"^{_MONTH} \d\d?, \d{{4}}$",
}
_COMPACT = {
    "%Y%m%d": rf"^(19|20)\d\d{_MONTH_DAY}$",
    "%y%m%d%H": rf"^\d\d{_MONTH_DAY}([01]\d|2[0-3])$",
    "%Y%m%d%H": rf"^20\d\d{_MONTH_DAY}([01]\d|2[0-3])$",
    "%Y%m%d%H%M%S": rf"^20\d\d{_MONTH_DAY}\d{{6}}$",
}


def name_words(name: str) -> set[str]:
    """`unixReviewTime` and `unix_review_time` give the same words."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def time_format(name: str, values: pa.Array | pa.ChunkedArray, declared: bool = False) -> str | None:
    """How to read the values as times, or None. Numbers count only if `declared`, or if the name suggests it."""
    kind = family(values.type)
    if kind == "time":
        return STANDARD
    if kind not in ("string", "number"):
        return None
    text = without_missing_words(as_text(plain(values).unique())).drop_null()
    if _all_match(text, _ISO):
        return STANDARD
    if written := next((form for form, pattern in _WRITTEN.items() if _all_match(text, pattern)), None):
        return written
    if _all_match(text, r"^(\d\d?[/.-]\d\d?[/.-]\d{4}|\d\d?/\d\d?/\d\d|\d{4}/\d\d?/\d\d?)([ T]\d\d?:\d\d.*)?$"):
        raise BadValue(f"'{text[0]}' looks like a date, but the order of its day and month is not certain")
    if not (declared or name_words(name) & _TIME_WORDS) or not _all_match(text, NUMBER_PATTERN):
        return None
    if compact := next((form for form, pattern in _COMPACT.items() if _all_match(text, pattern)), None):
        return compact
    if name_words(name) & {"date", "datetime"} and _all_match(text, r"^[34]\d{4}(\.\d+)?$"):
        return SPREADSHEET
    seconds = _epoch_seconds(as_numbers(text))
    return STANDARD if ((seconds > 3e8) & (seconds < 4.2e9)).all() else None


def as_seconds(values: pa.Array | pa.ChunkedArray, form: str | None) -> Array:
    """Nulls become NaN. With no `form`, the values are plain numbers that only give an order."""
    values = plain(values)
    if family(values.type) == "time":
        return as_numbers(values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    if form is None:
        return as_numbers(values)
    if form == SPREADSHEET:
        return np.round((as_numbers(values) - 25_569) * DAY)
    if form == STANDARD and family(values.type) == "number":
        return _epoch_seconds(as_numbers(values))
    return per_distinct(values, lambda distinct: _parse(without_missing_words(as_text(distinct)), form))


def day_names(days: Array) -> Array:
    return days.astype("datetime64[D]").astype(str)


def _parse(text: pa.Array, form: str) -> Array:
    if form != STANDARD:
        return as_seconds(pc.strptime(text, form, "s"), form)
    if _all_match(text.drop_null(), NUMBER_PATTERN):
        return _epoch_seconds(as_numbers(text))
    text = pc.replace_substring_regex(text, r" ?UTC$", "Z")
    zoned = pc.match_substring_regex(text, r"[T ].*(Z|[-+]\d\d(:?\d\d)?)$")
    with_zone = pc.if_else(zoned, text, None).cast(pa.timestamp("ns", "UTC"))
    without_zone = pc.if_else(zoned, None, text).cast(pa.timestamp("ns"))
    return np.fmax(as_seconds(with_zone, form), as_seconds(without_zone, form))


def _epoch_seconds(numbers: Array) -> Array:
    """Each value's size tells its unit: seconds stay below 1e11 until the year 5138."""
    return numbers / 1000.0 ** np.digitize(np.abs(numbers), [1e11, 1e14, 1e17])


def _all_match(text: pa.Array, pattern: str) -> bool:
    # The first few values rule out most columns.
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (text[:16], text))
