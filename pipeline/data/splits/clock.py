"""Find the column that orders rows in time, and where to cut it into training, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError, Problems
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.data.fields.infer import date_format_cure
from fieldcut.pipeline.data.fields.times import DAY, STANDARD, STRAY_SHARE, as_seconds, name_words, time_format
from fieldcut.pipeline.data.sources.hashing import mix, unit_interval
from fieldcut.pipeline.data.sources.source import Source, Unit
from fieldcut.pipeline.data.sources.values import Array, BadValue, blaming, family

_EVENT_WORDS = {"event", "request", "impression", "log", "time", "timestamp", "ts", "date", "datetime", "dt", "hour"}
_CLOCK_WORDS = {"timestamp", "ts", "date", "datetime"}
# Such a time belongs to a user or an item.
_ATTRIBUTE_WORDS = {
    *("birth", "birthday", "birthdate", "born", "dob", "signup", "registered", "registration", "joined", "install"),
    *("release", "published", "expiry", "expires", "expiration", "end", "until", "since", "first", "last", "updated"),
}
_SAMPLED_TIMES, NO_TIME = 200_000, -1e30


@dataclass(frozen=True)
class Clock:
    """A time column, and the range [since, until) of it that is used. With no `form` it holds plain numbers."""

    column: str
    form: str | None
    since: float = -np.inf
    until: float = np.inf

    def read(self, rows: pa.Table) -> Array:
        """Each row's time. A row with no time comes before all others, so it trains."""
        with blaming(self.column, self.cure):
            return np.nan_to_num(as_seconds(rows[self.column], self.form, strict=False), nan=NO_TIME)

    @property
    def cure(self) -> str:
        return f"Mend the values, or set data.fields.{self.column}.format, data.time or data.split=random."

    def covers(self, seconds: Array) -> Array:
        is_bounded = (self.since, self.until) != (-np.inf, np.inf)
        return (seconds >= self.since) & (seconds < self.until) & ~(is_bounded & (seconds == NO_TIME))

    def days(self, rows: pa.Table) -> Array:
        return (self.read(rows) // DAY).clip(0, 2**22).astype(np.int32)

    def show(self, seconds: float) -> str:
        if self.form is None or seconds == NO_TIME:
            return "no time" if seconds == NO_TIME else f"{seconds:.12g}"
        return str(np.datetime64(int(seconds), "s")).removesuffix("T00:00:00")


@dataclass(frozen=True)
class Span:
    """A unit's earliest and latest time, its rows in the clock's range and with no time, and a sample of times."""

    first: float
    last: float
    rows: int
    untimed: int
    sample: Array


def find_clock(source: Source, settings: DataSettings) -> Clock | None:
    """The column that the user named; else a date partition, or the one column that may be the event's time."""
    names = [name for name in source.types if name not in (*settings.labels, settings.weight)]
    names = [name for name in names if settings.of(name).kind in (None, "time")]
    if settings.time:
        source.require(names := [settings.time], "data.time")
    rows = source.peek(
        [name for name in names if family(source.types.get(name, pa.null())) not in ("list", "other")] or names
    )

    def format_of(name: str) -> str | None:
        with blaming(name, date_format_cure(name)):
            declared = name == settings.time or settings.of(name).kind == "time"
            return settings.of(name).format or time_format(name, rows[name], declared)

    forms = Problems.each(format_of, rows.column_names)
    column = settings.time or _event_time(source, rows, forms)
    if column is None:
        return None
    form = forms[column]
    return Clock(column, form, _bound(settings, "since", form, -np.inf), _bound(settings, "until", form, np.inf))


def _event_time(source: Source, rows: pa.Table, forms: dict[str, str | None]) -> str | None:
    words = {name: set(name_words(name)) for name in forms}
    gaps = {name: np.isnan(as_seconds(rows[name], form, strict=False)).mean() for name, form in forms.items() if form}
    named = [
        name for name in forms if words[name] <= _EVENT_WORDS and (words[name] & _CLOCK_WORDS or words[name] > {"time"})
    ]
    # A time that half of the rows lack, such as that of the click, is not the event's.
    times = [name for name in gaps if gaps[name] < 0.5 or name in named] or named
    partitions = [name for name in times if len({part.partitions.get(name) for part in source.parts}) >= 3]
    events = [name for name in times if words[name] <= _EVENT_WORDS]
    others = [name for name in times if not words[name] & _ATTRIBUTE_WORDS and gaps.get(name, 0) <= STRAY_SHARE]
    for found in (partitions, [name for name in events if name in others], events or others):
        if len(found) == 1:
            return found[0]
    if times:
        raise FieldcutError(
            f"{'Several columns hold' if len(times) > 1 else 'A column holds'} times: {', '.join(times)}. "
            "Name the time of the event with data.time=, or set data.split=random."
        )
    return None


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
    first, last, rows, untimed, samples = np.inf, -np.inf, 0, 0, []
    for start, chunk in source.read(unit, [clock.column]):
        seconds = clock.read(chunk)
        covered = clock.covers(seconds)
        first, last, rows = min(first, seconds.min()), max(last, seconds.max()), rows + int(covered.sum())
        drawn = unit_interval(mix(np.arange(start, start + len(chunk)))) < _SAMPLED_TIMES / source.rows
        untimed += int(np.sum(seconds == NO_TIME))
        samples.append(seconds[covered & drawn & (seconds != NO_TIME)])
    return Span(first, last, rows, untimed, np.concatenate(samples))


def sampled_times(spans: Sequence[Span]) -> Array:
    return np.concatenate([span.sample for span in spans])


def choose_cuts(times: Array, clock: Clock, valid_share: float, test_share: float) -> tuple[float, float] | None:
    """The first time of the validation rows and of the test rows, or None with under three distinct times.

    Cuts fall at midnight if that leaves usable shares, so that what holds only within a day earns nothing.
    """
    wanted = np.array([1 - valid_share - test_share, valid_share, test_share])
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
