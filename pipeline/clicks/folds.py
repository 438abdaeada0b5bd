"""The folds that a verdict may use when a data set's own test rows are too few, each encoded when it is needed."""

import dataclasses
import functools
import math

from fieldcut import Problems
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.jobs import VerdictSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.alike import splits_are_alike
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import StreamedHoldout, scored_over
from fieldcut.pipeline.clicks.preparation import is_prepared, open_sources, training_rows
from fieldcut.pipeline.data.fields.fit import with_vocabularies
from fieldcut.pipeline.data.splits.clock import measure_span, sampled_times
from fieldcut.pipeline.data.splits.folds import Deals, deal_at_random, deal_by_time
from fieldcut.pipeline.data.splits.split import Deal, Task, plan_tasks
from fieldcut.pipeline.data.stream.pieces import encode_splits
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.judging.census import Census
from fieldcut.selection.judging.difference import least_margin
from fieldcut.selection.judging.looks import MOST_FOLDS
from fieldcut.selection.judging.tolerance import Tolerance

# The floors at which rows are enough, at which a search should give some up, and at which an interval says little.
_AMPLE, _SCARCE, _USABLE = 0.04, 0.33, 2


class Folds:
    """The folds of one data set. `count` says how many there are, with the data's own split as the first.

    `floor` is the margin that a verdict on that split has even between equal models, as a share of the tolerance.
    """

    def __init__(
        self,
        dataset: Dataset,
        data: DataSettings,
        verdict: VerdictSettings,
        tolerance: Tolerance,
        cache: Cache,
        world: World,
    ) -> None:
        self._dataset, self._data, self._cache, self._world = dataset, data, cache, world
        self._judges = world  # All the ranks, even where each machine must encode on its own.
        self._tasks: list[Task] = []
        self._deals, self.floor, most = Deals([], []), 0.0, verdict.folds or MOST_FOLDS
        is_even = len(set(dataset.negative_weights.values())) == 1
        if verdict.seeds is None and most > 1 and is_even and not (dataset.test_reused or is_prepared(data)):
            self.floor = self._measure_floor(tolerance)
            if self.floor > _AMPLE:
                self._deals = self._deal(math.ceil(min(self.floor / _AMPLE, most)))
        self.count = max(len(self._deals.folds), 1)
        self.dataset = functools.cache(self._fold)

    @property
    def count_after_search(self) -> int:
        """The number of folds that a new search should keep away from. It gives up rows only for a usable interval."""
        count = len(self._deals.searches)
        return count if _SCARCE < self.floor < _USABLE * count and self.for_search(count) else 1

    @functools.lru_cache(1)  # noqa: B019
    def for_search(self, count: int) -> Dataset | None:
        """The data without the rows that judge in the first `count` folds.

        Its tables are the data's own, as the costs are.
        """
        return self._dealt(self._deals.searches[count - 1], False) if 1 < count <= len(self._deals.searches) else None

    def inflation(self, count: int) -> float:
        """The factor on the sampling variance over that many folds (Nadeau and Bengio, 2003).

        Two rows meet twice if each is in the other's training, which doubles their part. In time they meet once.
        """
        if count == 1 or self._tasks[0].rule.method == "time":
            return 1.0
        splits = self._dataset.splits
        return min(1 + (count - 1) * splits["test"].rows / splits["train"].rows, 2.0)

    def test_rows(self, fold: Dataset) -> StreamedHoldout:
        return StreamedHoldout(fold, self._judges, 0, self._cache)

    def _fold(self, number: int) -> Dataset | None:
        """One fold's data. Its vocabularies come from its own training rows, unless `tables=` brought them."""
        return self._dealt(self._deals.folds[number], bool(self._dataset.inferred)) if number else self._dataset

    def _measure_floor(self, tolerance: Tolerance) -> float:
        test = self.test_rows(self._dataset)
        floors = []
        for task, totals in enumerate(self._dataset.splits["test"].tasks):
            if not all(totals.class_weights()):
                return 0.0
            # Only log loss needs the least and the greatest score, and these are usual.
            floors.append(Census(scored_over([(test, [], [])], task)).unseen(0.01, 0.99)[tolerance.tallied])
        return least_margin(max(floors)) / tolerance.loss

    def _deal(self, most: int) -> Deals:
        sources, self._world = open_sources(self._data, self._cache, self._world)
        settings, splits = next(iter(sources.values())).settings, self._dataset.splits
        self._tasks = plan_tasks(sources, settings, self._world)
        rule = self._tasks[0].rule
        if rule.method == "time" and (clock := rule.clock):
            spans = self._world.map(lambda task: measure_span(task.source, task.unit, clock), self._tasks)
            return deal_by_time(rule.cuts, sampled_times(spans), clock, settings, most)
        if rule.method != "given":
            return deal_at_random(rule.cuts, rule.cuts[0] / settings.test_share, most)
        if self._world.from_leader(lambda: splits_are_alike(self._dataset, settings.min_count)):
            return deal_at_random((1, 2), splits["train"].rows / splits["test"].rows, most)
        return Deals([], [])

    def _dealt(self, deal: Deal, counts_anew: bool) -> Dataset | None:
        """The data split as the `deal` says. None if one of its splits lacks a class."""
        dataset, world, tasks = self._dataset, self._world, [task.dealt(deal) for task in self._tasks]
        schema = dataset.schema
        if counts_anew:
            outline, read = dataclasses.replace(schema, vocabularies={}), functools.partial(training_rows, tasks, world)
            with self._cache.scratch() as scratch:
                schema, _ = with_vocabularies(outline, read, tasks[0].source.settings, scratch, world)
        lookups = sum(field.lookups for field in dataset.profile.values())
        splits, _ = encode_splits(tasks, schema, lookups, Problems(), self._cache, world)
        if not all(split.rows and all(all(task.class_weights()) for task in split.tasks) for split in splits.values()):
            return None
        return dataclasses.replace(dataset, schema=schema, splits=splits, key=digest(dataset.key, deal))
