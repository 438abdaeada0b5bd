"""Which rows are used, and for which split. No answer depends on the number of workers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import SPLITS, DataSettings
from fieldcut.pipeline.data.fields.times import STRAY_SHARE
from fieldcut.pipeline.data.sources.hashing import hash_values, mix, unit_interval
from fieldcut.pipeline.data.sources.source import Source, Unit, evenly_spaced
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.splits.clock import Clock, Span, choose_cuts, find_clock, measure_span, sampled_times
from fieldcut.pipeline.runtime.world import World

AT_RANDOM = "at random"
_MIN_SAMPLED_UNITS = 64


@dataclass(frozen=True)
class Rule:
    """How rows are assigned to splits.

    `cuts` are the times, or the points of (0, 1), at which validation and test begin.
    """

    method: str
    cuts: tuple[float, float] = (0.0, 0.0)
    clock: Clock | None = None
    group: str | None = None

    def describe(self) -> str:
        if self.method == "time" and self.clock:
            valid, test = map(self.clock.show, self.cuts)
            return f"by time ({self.clock.column}): validation from {valid}, test from {test}"
        return {"given": "as given", "random": AT_RANDOM, "group": f"by group ({self.group})"}[self.method]


@dataclass(frozen=True)
class Deal:
    """Other splits of the same rows, which lie on a line: by their times, or else at random points of (0, 1).

    `edges` cut that line into stretches, and `splits` names each one's split. The rows of None are left out.
    """

    edges: tuple[float, ...]
    splits: tuple[str | None, ...]

    def assign(self, places: Array) -> Array:
        numbers = np.array([SPLITS.index(split) if split else -1 for split in self.splits])
        return numbers[np.digitize(places, self.edges)]


@dataclass(frozen=True)
class Sampling:
    """Take one row from each of `wanted` equal runs of `total` rows. The unit begins at row `offset` of those."""

    offset: int
    total: int
    wanted: int

    def mask(self, start: int, rows: int) -> Array:
        numbers = np.arange(self.offset + start, self.offset + start + rows)
        run_length = self.total / self.wanted
        runs = np.arange(max(int(numbers[0] / run_length) - 1, 0), min(int(numbers[-1] / run_length) + 2, self.wanted))
        first, end = (np.ceil(edge * run_length).astype(np.int64).clip(max=self.total) for edge in (runs, runs + 1))
        return np.isin(numbers, first + (unit_interval(mix(~runs)) * (end - first)).astype(np.int64))


@dataclass(frozen=True)
class Task:
    """A unit, the splits that it can feed, and how its rows are chosen."""

    source: Source
    unit: Unit
    splits: tuple[str, ...]
    rule: Rule
    all_in_range: bool = True
    sampling: Sampling | None = None
    deal: Deal | None = None

    def dealt(self, deal: Deal) -> "Task":
        """Splits that were given lie one after the other on the line, each with a length of 1."""
        start = SPLITS.index(self.splits[0]) if self.rule.method == "given" else 0
        own = Deal(tuple(edge - start for edge in deal.edges), deal.splits)
        return dataclasses.replace(self, splits=SPLITS, deal=own)

    def selection(self, split: str) -> object:
        """All that decides which rows go to a split. A unit that goes whole to any split reads the same."""
        if len(self.splits) == 1 and self.all_in_range:
            return self.sampling
        return split, self.rule, self.unit.start, self.sampling, *filter(None, [self.deal])

    def read(self, columns: Sequence[str], splits: Sequence[str]) -> Iterator[tuple[str, Array, pa.Table]]:
        """Chunk by chunk, each split's row numbers and rows."""
        rule = self.rule
        helpers = [name for name in (rule.group, rule.clock and rule.clock.column) if name]
        for start, chunk in self.source.read(self.unit, list(dict.fromkeys([*columns, *helpers]))):
            numbers = np.arange(start, start + len(chunk))
            assigned = self._assign(chunk, numbers)
            for split in splits:
                chosen = assigned == SPLITS.index(split)
                if chosen.any():
                    yield split, numbers[chosen], chunk if chosen.all() else chunk.filter(chosen)

    def _assign(self, chunk: pa.Table, numbers: Array) -> Array:
        rule = self.rule
        if len(self.splits) == 1:
            assigned = np.full(len(chunk), SPLITS.index(self.splits[0]))
        else:
            assigned = (self.deal or Deal(rule.cuts, SPLITS)).assign(self._places(chunk, numbers))
        if rule.clock and not self.all_in_range:
            assigned[~rule.clock.covers(rule.clock.read(chunk))] = -1
        if self.sampling:
            assigned[~self.sampling.mask(int(numbers[0]) - self.unit.start, len(chunk))] = -1
        return assigned

    def _places(self, chunk: pa.Table, numbers: Array) -> Array:
        rule = self.rule
        if rule.method == "time" and rule.clock:
            return rule.clock.read(chunk)
        return unit_interval(mix(mix(group_keys(chunk[rule.group], numbers) if rule.group else numbers)))


def group_keys(values: pa.ChunkedArray, row_numbers: Array) -> Array:
    """A number per group. A row with no group is a group of its own."""
    hashes = hash_values(values)
    return np.where(hashes == hash_values(pa.nulls(1))[0], mix(~row_numbers), hashes)


def plan_tasks(sources: Mapping[str, Source], settings: DataSettings, world: World) -> list[Task]:
    """Divide the reading into tasks. `sources` holds either `path` or the three splits."""
    given = "path" not in sources
    by_time = not given and settings.split in ("auto", "time")
    bounded = settings.since is not None or settings.until is not None
    wants_clock = by_time or bounded or settings.time
    clock = find_clock(next(iter(sources.values())), settings) if wants_clock else None
    if clock is None and (bounded or (by_time and settings.split == "time")):
        raise FieldcutError("No time column was found to split or bound the rows by. Name one with data.time=.")

    units = [(name, source, unit) for name, source in sources.items() for unit in source.units]
    spans: Sequence[Span | None] = [None] * len(units)
    cuts = None
    if clock and (by_time or bounded):
        for source in sources.values():
            source.require([clock.column], "data.time")
        spans = measured = world.map(lambda entry: measure_span(entry[1], entry[2], clock), units)
        untimed = sum(span.untimed for span in measured) / sum(source.rows for source in sources.values())
        if untimed > STRAY_SHARE:
            raise FieldcutError(
                f"Column '{clock.column}': {untimed:.0%} of the rows have no time to split by. {clock.cure}"
            )
        if not any(span.rows for span in measured):
            first, last = min(span.first for span in measured), max(span.last for span in measured)
            raise FieldcutError(
                f"No row lies between data.since and data.until: '{clock.column}' runs from "
                f"{clock.show(first)} to {clock.show(last)}. Widen the range."
            )
        if by_time:
            cuts = choose_cuts(sampled_times(measured), clock, settings.valid_share, settings.test_share)
        if by_time and cuts is None and (settings.time or settings.split == "time"):
            raise FieldcutError(f"'{clock.column}' has under three distinct times to split by. Set data.split=random.")

    shares = (1 - settings.valid_share - settings.test_share, 1 - settings.test_share)
    if given:
        rule = Rule("given", clock=clock)
    elif cuts:
        rule = Rule("time", cuts, clock)
    elif settings.split == "group":
        rule = Rule("group", shares, clock, settings.group)
    else:
        rule = Rule("random", shares, clock)

    tasks, used = [], 0
    for (name, source, unit), span in zip(units, spans, strict=True):
        if span is None or span.rows:
            splits: tuple[str, ...] = (name,) if given else SPLITS
            if span and cuts:
                splits = SPLITS[np.digitize(span.first, cuts) : np.digitize(span.last, cuts) + 1]
            tasks.append(Task(source, unit, splits, rule, span is None or span.rows == unit.rows))
            used += span.rows if span else unit.rows
    return _sampled(tasks, settings.sample / used) if settings.sample and settings.sample < used else tasks


def _sampled(tasks: Sequence[Task], rate: float) -> list[Task]:
    """Tasks that read only that `rate` of the rows. A small sample of a large input skips most units unread."""
    sampled = []
    for splits in dict.fromkeys(task.splits for task in tasks):
        alike = [task for task in tasks if task.splits == splits]
        wanted = int(rate * sum(task.unit.rows for task in alike) + 1e-6)
        read = evenly_spaced(alike, max(_MIN_SAMPLED_UNITS, int(4 * rate * len(alike))))
        *offsets, total = np.cumsum([0] + [task.unit.rows for task in read]).tolist()
        for task, offset in zip(read, offsets, strict=True):
            if wanted:
                sampled.append(dataclasses.replace(task, sampling=Sampling(offset, total, min(wanted, total))))
    return sampled
