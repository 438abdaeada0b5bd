"""Rows that a network is scored on: validation rows, which every rank holds, and test rows, which none does."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.network import ClickNetwork
from fieldcut.pipeline.clicks.scored_rows import in_parts, with_scores
from fieldcut.pipeline.data.fields.labels import MISSING
from fieldcut.pipeline.data.fields.tasks import by_task, label_columns
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.splits.split import AT_RANDOM
from fieldcut.pipeline.data.stream.batches import Batch, Loader
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.data.stream.pieces import EncodedSplit
from fieldcut.pipeline.runtime.buckets import BUCKET_ROWS
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.replay import Replayed
from fieldcut.selection.judging.comparison import tally
from fieldcut.selection.judging.metrics import row_losses
from fieldcut.selection.judging.scored import Parts, Scored
from fieldcut.selection.judging.tally import Tally

Predict = Callable[[Batch], torch.Tensor]
# Gives a model's scores of the test rows from one number up to another, [rows, tasks].
StoredScores = Callable[[int, int], Array]
_MAX_PROBED_ROWS = 2**15


def search_rows(validation_rows: int) -> int:
    """How many validation rows a search sees. The others are left for confirming the cut."""
    return -(-validation_rows // 2)


def probed_rows(validation_rows: int) -> int:
    """How many of the search's rows it puts through the network."""
    return min(search_rows(validation_rows), _MAX_PROBED_ROWS)


class Holdout:
    """Rows that every rank holds and scores.

    At most `limit` rows of a split, spread evenly over it. Scores are [rows, tasks].
    """

    def __init__(self, dataset: Dataset, split: str, world: World, room: int, limit: int | None = None) -> None:
        self._lanes, self._world, self._limit = dataset.lanes(split, world, room), world, limit
        negative_weight, encoded, self._labels = dataset.negative_weights[split], dataset.splits[split], dataset.labels
        self._negative_weights = [negative_weight] * len(self._labels)
        self.numbers = self._lanes.order.leading(limit or encoded.rows)
        starts = np.cumsum([0, *(rows for _, rows in encoded.files)])
        of_files = np.split(self.numbers, np.searchsorted(self.numbers, starts[1:-1]))
        columns = [*label_columns(len(self._labels)), "weight", *{"group"}.intersection(dataset.extras)]
        files = zip(encoded.read(dataset.folder, columns), of_files, starts, strict=False)
        rows = pa.concat_tables(table.take(numbers - start) for table, numbers, start in files)
        self.groups = rows["group"].to_numpy() if "group" in columns else np.arange(len(rows))
        self._tasks = [_of_task(rows, task, len(self._labels), negative_weight) for task in range(len(self._labels))]

    def __len__(self) -> int:
        return len(self.numbers)

    def loader(self, network: ClickNetwork, steady: bool = False) -> Loader:
        return Loader(self._lanes, network.schema, network.tables.weighted, self._negative_weights, steady=steady)

    def leading(self, rows: int) -> Array:
        """Marks the rows that `loader(...).batches(..., stop=rows)` yields."""
        return np.isin(self.numbers, self._lanes.order.leading(rows))

    def scorer(self, network: ClickNetwork) -> Callable[[], Array]:
        """Gives the network's scores for all the rows, as its weights then stand."""
        loader = self.loader(network, steady=network.obstacle_to_replay is None)
        return functools.partial(self._score, network, loader, _predictor(network))

    def scored(self, full: Array, pruned: Array | None = None, among: Array | None = None) -> Iterator[Scored]:
        """For each task, the rows that have its label; of those that `among` marks, if it is given."""
        for task, (known, rows) in enumerate(self._tasks):
            sides = ([] if scores is None else [scores[known, task]] for scores in (full, pruned))
            groups = rows["group"].to_numpy() if "group" in rows.column_names else None
            scored = Scored(rows["label"].to_numpy(), rows["weight"].to_numpy(), next(sides), next(sides), groups)
            yield scored if among is None else scored.take(among[known])

    def metrics(self, scores: Array) -> dict[str, Any]:
        of_tasks = [
            Tally.of(rows.labels, rows.full[0], rows.weights, rows.groups).summary(rows.groups is not None)
            for rows in self.scored(scores)
        ]
        return by_task(self._labels, of_tasks)

    def _score(self, network: ClickNetwork, loader: Loader, predict: Predict) -> Array:
        ordered = np.empty((len(self), len(self._labels)))
        for numbers, scores in self._world.gather(_own_scores(network, self._lanes, loader, predict, len(self))):
            ordered[np.searchsorted(self.numbers, numbers)] = scores
        return ordered


class StreamedHoldout:
    """Scores all the test rows. A rank holds only a bounded stretch of them at a time, with its scores."""

    def __init__(self, dataset: Dataset, world: World, room: int, cache: Cache) -> None:
        self._dataset, self._split, self._world, self._cache = dataset, dataset.splits["test"], world, cache
        # Rows stay on the device only if they are all one stretch.
        self._lanes = functools.lru_cache(1)(lambda number: self._lanes_of(number, room))
        self._stretches = _stretches(self._split, BUCKET_ROWS * world.size)

    def __len__(self) -> int:
        return self._split.rows

    def score(self, network: ClickNetwork) -> Iterator[tuple[int, Array]]:
        """Score this rank's runs of neighbouring rows: the number of each one's first row, and their scores."""
        predict, steady = _predictor(network), network.obstacle_to_replay is None
        for number, (first, stretch) in enumerate(self._stretches):
            lanes = self._lanes(number)
            loader = Loader(lanes, network.schema, network.tables.weighted, steady=steady)
            numbers, scores = _own_scores(network, lanes, loader, predict, stretch.rows)
            if len(numbers):
                yield first + int(numbers.min()), scores[np.argsort(numbers)]

    def chunks(
        self, full: Sequence[StoredScores], pruned: Sequence[StoredScores], task: int, rows_before: int
    ) -> Iterator[pa.Table]:
        """This rank's share of the rows that have this task's label, with their scores."""
        for first, stretch in self._world.share(_stretches(self._split, BUCKET_ROWS)):
            known, rows = self._read(stretch, self._dataset.extras, task)
            sides = ([scores(first, first + stretch.rows)[known, task] for scores in side] for side in (full, pruned))
            if len(rows):
                yield with_scores(rows, rows_before + first + np.flatnonzero(known), *sides)

    def metrics(self, scores: StoredScores) -> dict[str, Any]:
        labels, with_groups = self._dataset.labels, "group" in self._dataset.extras
        tallies = (tally(scored_over([(self, [scores], [])], task))[0][0] for task in range(len(labels)))
        return by_task(labels, [each.summary(with_groups) for each in tallies])

    def logloss(self, scores: StoredScores) -> float:
        """The first task's log loss, for one rank to work out alone."""
        loss = weight = 0.0
        for first, stretch in _stretches(self._split, BUCKET_ROWS):
            known, rows = self._read(stretch, [], 0)
            labels, weights = rows["label"].to_numpy(), rows["weight"].to_numpy()
            loss += weights @ row_losses(labels, scores(first, first + stretch.rows)[known, 0])
            weight += weights.sum()
        return loss / weight

    def _read(self, stretch: EncodedSplit, extras: Sequence[str], task: int) -> tuple[Array, pa.Table]:
        tasks = len(self._split.tasks)
        rows = pa.concat_tables(stretch.read(self._dataset.folder, [*label_columns(tasks), "weight", *extras]))
        return _of_task(rows, task, tasks, self._dataset.negative_weights["test"])

    def _lanes_of(self, number: int, room: int) -> Lanes:
        only = dataclasses.replace(self._dataset, splits=self._dataset.splits | {"test": self._stretches[number][1]})
        return only.lanes("test", self._world, room if len(self._stretches) == 1 else 0)


def scored_over(
    folds: Sequence[tuple[StreamedHoldout, Sequence[StoredScores], Sequence[StoredScores]]], task: int
) -> Parts:
    """The rows that have this task's label, from each fold's test rows and its full and pruned models' scores."""

    def chunks() -> Iterator[pa.Table]:
        for fold, (test, full, pruned) in enumerate(folds):
            for rows in test.chunks(full, pruned, task, sum(len(earlier) for earlier, *_ in folds[:fold])):
                yield rows.append_column("fold", [np.full(len(rows), fold, np.int8)]) if folds[1:] else rows

    first, sizes = folds[0][0], [test._split.tasks[task].rows for test, *_ in folds]
    return in_parts(chunks(), sizes, first._dataset.split != AT_RANDOM, first._cache.scratch_folder, first._world)


def _stretches(split: EncodedSplit, rows: int) -> list[tuple[int, EncodedSplit]]:
    """Neighbouring files with about this many rows together, after the number of their first row."""
    starts, found = np.cumsum([0, *(size for _, size in split.files)]).tolist(), []
    for _, group in itertools.groupby(range(len(split.files)), lambda file: starts[file] // rows):
        files = list(group)
        first, stop = files[0], files[-1] + 1
        found.append(
            (starts[first], EncodedSplit(split.files[first:stop], split.block_rows, starts[stop] - starts[first]))
        )
    return found


def _of_task(rows: pa.Table, task: int, tasks: int, negative_weight: float) -> tuple[Array, pa.Table]:
    """Marks the rows that have the task's label, and gives them with that `label` and corrected for downsampling."""
    columns = label_columns(tasks)
    labels, weights = (
        rows[columns[task]],
        rows["weight"].to_numpy() * np.where(rows["label"].to_numpy() == 0, negative_weight, 1.0),
    )
    rows = rows.drop_columns([*columns, "weight"]).append_column("label", labels).append_column("weight", [weights])
    return (known := labels.to_numpy() != MISSING), rows.filter(known)


def _predictor(network: ClickNetwork) -> Predict:
    def predict(batch: Batch) -> torch.Tensor:
        return network.predict(batch.features, len(batch.labels))

    return Replayed(predict, "Scoring") if network.obstacle_to_replay is None else predict


def _own_scores(
    network: ClickNetwork, lanes: Lanes, loader: Loader, predict: Predict, rows: int
) -> tuple[Array, Array]:
    """The numbers and the scores of this rank's share of the leading `rows`."""
    # Small tensors kept per batch would pin the large ones freed between them.
    world, done = network.world, 0
    most = -(-rows // len(lanes.order.lanes)) * len(lanes.order.lanes_of(world.rank))
    numbers = torch.empty(most, dtype=torch.int64, device=world.device)
    scores = torch.empty(most, len(network.base_logits), dtype=torch.float64, device=world.device)
    for batch in loader.batches(world.size * network.scoring_rows, stop=rows):
        own = slice(done, done := done + len(batch.labels))
        scores[own], numbers[own] = predict(batch), batch.row_keys
    return numbers[:done].cpu().numpy(), scores[:done].cpu().numpy()
