"""Find the column that orders rows in time, and where to cut it into training, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.data.fields.times import DAY, STANDARD, as_seconds, name_words, time_format
from fieldcut.pipeline.data.sources.hashing import mix, unit_interval
from fieldcut.pipeline.data.sources.source import Source, Unit
from fieldcut.pipeline.data.sources.values import Array, BadValue, blaming

_EVENT_WORDS = {"event", "request", "impression", "log", "time", "timestamp", "ts", "date", "datetime", "dt", "hour"}
_SAMPLED_TIMES = 200_000


@dataclass(frozen=True)
class Clock:
    """A time column, and the range [since, until) of it that is used. With no `form` it holds plain numbers."""

    column: str
    form: str | None
    since: float = -np.inf
    until: float = np.inf

    def read(self, rows: pa.Table) -> Array:
        with blaming(self.column, f"Mend the value, or set data.fields.{self.column}.format, data.time or data.split."):
            seconds = as_seconds(rows[self.column], self.form)
            if np.isnan(seconds).any():
                raise BadValue("some rows have no time, so they belong to no split")
        return seconds

    def covers(self, seconds: Array) -> Array:
        return (seconds >= self.since) & (seconds < self.until)

    def show(self, seconds: float) -> str:
        if self.form is None:
            return f"{seconds:.12g}"
        return str(np.datetime64(int(seconds), "s")).removesuffix("T00:00:00")


@dataclass(frozen=True)
class Span:
    """A unit's earliest and latest time, its rows in the clock's range, and a sample of their times."""

    first: float
    last: float
    rows: int
    sample: Array


def date_format_cure(column: str) -> str:
    return f"Give its format, such as data.fields.{column}.format=%d/%m/%Y, or set its .kind=categorical."


def find_clock(source: Source, settings: DataSettings, must_choose: bool) -> Clock | None:
    """The column that the user named, else a date partition, else the one time column that every row has."""
    if settings.time:
        source.require([settings.time], "data.time")
    unavailable = (settings.label, settings.weight)
    names = (
        [settings.time]
        if settings.time
        else [name for name in source.types if name not in unavailable and settings.of(name).kind in (None, "time")]
    )
    _, rows = next(source.read(source.units[-1], names))
    rows = rows.slice(0, 4096)
    forms = {}
    for name in names:
        declared = name == settings.time or settings.of(name).kind == "time"
        with blaming(name, date_format_cure(name)):
            form = settings.of(name).format or time_format(name, rows[name], declared)
        if name == settings.time or (form and not rows[name].null_count):
            forms[name] = form
    partitions = [name for name in forms if len({part.file.partitions.get(name) for part in source.parts}) >= 3]
    events = [name for name in forms if name_words(name) <= _EVENT_WORDS]
    chosen = next((found for found in (list(forms), partitions, events) if len(found) == 1), None)
    if chosen is None:
        if forms and must_choose:
            raise FieldcutError(
                f"Several columns hold times: {', '.join(forms)}. "
                "Name the one to split by with data.time=, or set data.split=random."
            )
        return None
    column, form = chosen[0], forms[chosen[0]]
    return Clock(column, form, _bound(settings, "since", form, -np.inf), _bound(settings, "until", form, np.inf))


def _bound(settings: DataSettings, key: str, form: str | None, default: float) -> float:
    text = getattr(settings, key)
    if text is None:
        return default
    try:
        value = pa.array([text])
        return float(as_seconds(value, form and (time_format(key, value, declared=True) or STANDARD))[0])
    except (BadValue, pa.ArrowInvalid):
        example = "a date such as 2024-05-31" if form else "a number, as the time column holds"
        raise FieldcutError(f"data.{key}={text} is not valid: it must be {example}.") from None


def measure_span(source: Source, unit: Unit, clock: Clock) -> Span:
    first, last, rows, samples = np.inf, -np.inf, 0, []
    for start, chunk in source.read(unit, [clock.column]):
        seconds = clock.read(chunk)
        covered = clock.covers(seconds)
        first, last, rows = min(first, seconds.min()), max(last, seconds.max()), rows + int(covered.sum())
        drawn = unit_interval(mix(np.arange(start, start + len(chunk)))) < _SAMPLED_TIMES / source.rows
        samples.append(seconds[covered & drawn])
    return Span(first, last, rows, np.concatenate(samples))


def choose_cuts(spans: Sequence[Span], clock: Clock, settings: DataSettings) -> tuple[float, float] | None:
    """The first time of the validation rows and of the test rows, or None with under three distinct times.

    Cuts fall at midnight if that leaves usable shares, so that what holds only within a day earns nothing.
    """
    times = np.concatenate([span.sample for span in spans])
    wanted = np.array([1 - settings.valid_share - settings.test_share, settings.valid_share, settings.test_share])
    for candidates in ([times // DAY * DAY] if clock.form else []) + [times]:
        starts, counts = np.unique(candidates, return_counts=True)
        if len(starts) < 3:
            continue
        before = (np.cumsum(counts) - counts) / len(times)
        test = 2 + int(np.abs(before[2:] - (1 - wanted[2])).argmin())
        valid = 1 + int(np.abs(before[1:test] - (before[test] - wanted[1])).argmin())
        shares = np.diff([0, before[valid], before[test], 1])
        if candidates is times or (shares >= wanted * [0.6, 0.3, 0.3]).all():
            return float(starts[valid]), float(starts[test])
    return None
