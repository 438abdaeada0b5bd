"""Recognise columns of times, and read them as seconds since 1970 in UTC."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.pipeline.data.sources import values as raw
from fieldcut.pipeline.data.sources.values import Array, BadValue, Column, as_numbers, family, matches

DAY, _END_OF_9999 = 86_400, 253_402_300_800
# Timestamps, dates, ISO 8601 text, or seconds to nanoseconds since 1970.
STANDARD = "standard"
# Days since 30 December 1899.
SPREADSHEET = "spreadsheet"
# A column holds times if no more than this share of its values are something else.
STRAY_SHARE = 0.05
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "ds", "day", "hour", "at", "epoch", "pt"}
_ZONE = r" ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)"
_ISO = rf"^\d{{4}}-[01]\d-[0-3]\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?({_ZONE})?)?$"
_CLOCKS = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S %z", " %H:%M:%S%z")
_PARTS = {"Y": r"\d{4}", "y": r"\d\d", "m": "(0?[1-9]|1[0-2])", "d": r"(0?[1-9]|[12]\d|3[01])", "b": "[A-Za-z]{3,9}"}
_CLEAR = ("%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y")
# Only a day past the 12th tells these apart.
_EITHER = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y")
# How all of these begin, and ISO 8601 too.
_WRITTEN_START = r"^(\d+[-/. ]|[A-Za-z]+ \d)"
_MONTH_DAY, _HOUR = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])"
_NUMERIC = {
    "%Y%m%d": rf"^(19\d\d|20\d\d|9999){_MONTH_DAY}$",
    "%y%m%d%H": rf"^\d\d{_MONTH_DAY}{_HOUR}$",
    "%Y%m%d%H%M%S": rf"^(20\d\d|9999){_MONTH_DAY}\d{{6}}$",
    SPREADSHEET: r"^[34]\d{4}(\.\d+)?$",
    "%Y%m%d%H": rf"^20[0-2]\d{_MONTH_DAY}{_HOUR}$",
}
_DATES_IN_DIGITS = ((0, 1e8), (2e9, 2.1e9), (2e13, 1e14))
_PATTERNS = {STANDARD: _ISO, **_NUMERIC} | {
    form: "^" + re.sub("%(.)", lambda part: _PARTS[part[1]], form.replace(".", r"\.")) + r"( \d\d?:\d\d.*)?$"
    for form in (*_CLEAR, *_EITHER)
}


def name_words(name: str) -> list[str]:
    """The words of a column's name. `unixReviewTime` and `unix_review_time` give the same words."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def time_format(name: str, values: Column, declared: bool = False) -> str | None:
    """How to read the values as times, or None. Numbers count only if `declared`, or if the name suggests it."""
    kind, words = family(values.type), set(name_words(name))
    may_be_numbers = declared or words & _TIME_WORDS
    if kind != "string" and not (kind == "number" and may_be_numbers):
        return STANDARD if kind == "time" else None
    text = raw.without_gaps(raw.as_text(values)).drop_null()
    # The first few values rule out most columns, and most forms.
    if not may_be_numbers and not matches(text[:64], _WRITTEN_START).any():
        return None

    def fitting(*forms: str) -> list[str]:
        found = {
            form: matches(text, _PATTERNS[form]).mean() for form in forms if matches(text[:64], _PATTERNS[form]).any()
        }
        return [form for form, share in found.items() if share == max(found.values()) >= 1 - STRAY_SHARE]

    if len(either := fitting(*_EITHER)) > 1:
        raise BadValue(f"'{text[0]}' looks like a date, but the order of its day and month is not certain")
    if (written := fitting(STANDARD, *_CLEAR) or either) or not may_be_numbers or not len(text):
        return written[0] if written else None
    if compact := fitting(
        *(form for form in _NUMERIC if form != SPREADSHEET or words & {"date", "datetime", "timestamp"})
    ):
        return compact[0]
    seconds = _epoch_seconds(as_numbers(text, strict=False))
    return STANDARD if np.mean((seconds > 3e8) & (seconds < 4.2e9)) >= 1 - STRAY_SHARE else None


def as_seconds(values: Column, form: str | None, strict: bool = True) -> Array:
    """Times as seconds since 1970.

    Nulls become NaN, and so does what is no time unless `strict`. With no `form`, numbers only give an order.
    """
    values = raw.plain(values)
    if family(values.type) == "time":
        return as_numbers(values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    if form is None:
        return as_numbers(values, strict)
    if form == STANDARD and family(values.type) == "number":
        numbers = as_numbers(values)
        if not any(((numbers > low) & (numbers < high)).any() for low, high in _DATES_IN_DIGITS):
            return _epoch_seconds(numbers)
    return raw.per_distinct(values, lambda each: _parse(raw.without_gaps(raw.as_text(each)), form, strict))


def day_names(days: Array) -> Array:
    return days.astype("datetime64[D]").astype(str)


def _parse(text: pa.Array, form: str, strict: bool) -> Array:
    """Read each value by `form`, else by any spelling that cannot be misread, else as a count from 1970."""
    seconds, left = np.full(len(text), np.nan), np.flatnonzero(raw.marks(text.is_valid()))
    # One time in a hundred from the year 2033 looks like a date with its hour, so that needs all the values.
    hourly = len(left) > 1 and matches(text.drop_null(), _NUMERIC["%Y%m%d%H"]).all()
    for each in (form, STANDARD, *_CLEAR, *list(_NUMERIC)[: None if hourly else -1]):
        if len(rows := left[matches(text.take(left), _PATTERNS.get(each, ""))] if len(left) else left):
            seconds[rows] = _read(text.take(rows), each)
            left = left[np.isnan(seconds[left])]
    numbers = as_numbers(text.take(left), strict=False)
    seconds[left] = _spreadsheet_seconds(numbers) if form == SPREADSHEET else _epoch_seconds(numbers)
    if strict and np.isnan(numbers).any():
        raise BadValue(f"'{text[left[np.isnan(numbers)][0]]}' is not a time")
    return seconds


def _read(text: pa.Array, form: str) -> Array:
    if form == SPREADSHEET:
        return _spreadsheet_seconds(as_numbers(text))
    if form != STANDARD:
        whole = pc.replace_substring_regex(text, r"(:\d\d)\.\d+| ?(Z|UTC|GMT)$", r"\1") if form in _PATTERNS else text
        forms = [form + clock for clock in _CLOCKS] if form in (*_CLEAR, *_EITHER) else [form]
        return as_seconds(pc.coalesce(*(pc.strptime(whole, each, "s", error_is_null=True) for each in forms)), form)
    # Microseconds reach the year 9999, and nanoseconds do not.
    if matches(text, r"\.\d{7}|UTC|GMT| [-+Z]").any():
        text = pc.replace_substring_regex(text, r"(\.\d{6})\d+| ([-+Z])", r"\1\2")
        text = pc.replace_substring_regex(text, " ?(UTC|GMT)", "Z")
    zoned = matches(text, rf"[T ].*{_ZONE}$")
    try:
        with_zone = pc.if_else(zoned, text, None).cast(pa.timestamp("us", "UTC"))
        without_zone = pc.if_else(zoned, None, text).cast(pa.timestamp("us"))
    except pa.ArrowInvalid:  # Such as 30 February. Arrow does not say where.
        half = len(text) // 2
        return np.r_[_read(text[:half], form), _read(text[half:], form)] if half else np.array([np.nan])
    return np.fmax(as_seconds(with_zone, form), as_seconds(without_zone, form))


def _spreadsheet_seconds(days: Array) -> Array:
    return np.round((days - 25_569) * DAY)


def _epoch_seconds(numbers: Array) -> Array:
    """Counts from 1970 as seconds.

    Each value's size tells its unit: seconds stay below 1e11 until the year 5138, but for "no end" in 9999.
    """
    units = np.digitize(np.abs(numbers), [1e11, 1e14, 1e17])
    seconds, usual = numbers / 1000.0**units, np.bincount(units[np.isfinite(numbers)], minlength=1).argmax()
    # Among milliseconds, a date near 1970 is as small as seconds would be.
    is_unlikely = (seconds < 3e8) | (seconds > 4.2e9) | (np.nan_to_num(seconds) % (1000 * DAY) == 0)
    seconds = np.where((units < usual) & is_unlikely, numbers / 1000.0**usual, seconds)
    return np.where(np.abs(1000 * seconds - _END_OF_9999) <= 2 * DAY, 1000 * seconds, seconds)
