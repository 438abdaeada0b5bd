"""Validation or test rows, and a network's scores for them, gathered from all ranks in one fixed order."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch

from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.network import ClickNetwork
from fieldcut.pipeline.data.fields.times import day_names
from fieldcut.pipeline.data.sources.values import Array, segment_names
from fieldcut.pipeline.data.stream.batches import Batch, Loader
from fieldcut.pipeline.data.stream.pieces import SEGMENT
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.replay import Replayed
from fieldcut.selection.metrics import summarise


class Holdout:
    """At most `limit` rows of a split, spread evenly over it. `weights` include the correction for downsampling."""

    def __init__(self, dataset: Dataset, split: str, world: World, room: int, limit: int | None = None) -> None:
        self._lanes, self._world, self._limit = dataset.lanes(split, world, room), world, limit
        self._negative_weight, encoded = dataset.negative_weights[split], dataset.splits[split]
        self.numbers = self._lanes.order.leading(limit or encoded.rows)
        starts = np.cumsum([0, *(rows for _, rows in encoded.files)])
        of_files = np.split(self.numbers, np.searchsorted(self.numbers, starts[1:-1]))
        files = zip(encoded.read(dataset.folder, ["label", "weight", *dataset.extras]), of_files, starts, strict=False)
        rows = pa.concat_tables(table.take(numbers - start) for table, numbers, start in files)
        self.labels = rows["label"].to_numpy()
        self.weights = rows["weight"].to_numpy() * np.where(self.labels > 0, 1.0, self._negative_weight)
        self.groups = rows["group"].to_numpy() if "group" in dataset.extras else None
        self.days = day_names(rows["day"].to_numpy()) if "day" in dataset.extras else None
        self.segments = {
            name.removeprefix(SEGMENT): segment_names(rows[name]) for name in dataset.extras if name.startswith(SEGMENT)
        }

    def __len__(self) -> int:
        return len(self.labels)

    def loader(self, network: ClickNetwork, steady: bool = False) -> Loader:
        return Loader(self._lanes, network.schema, network.tables.weighted, self._negative_weight, steady=steady)

    def leading(self, rows: int) -> Array:
        """Marks the rows that `loader(...).batches(..., stop=rows)` yields."""
        return np.isin(self.numbers, self._lanes.order.leading(rows))

    def scorer(self, network: ClickNetwork) -> Callable[[], Array]:
        """Gives the network's scores for all the rows, as its weights then stand."""
        replays = network.obstacle_to_replay is None
        predict: Replayed[Batch] | None = (
            Replayed(lambda batch: network.predict(batch.features, len(batch.labels)), "Scoring") if replays else None
        )
        return functools.partial(self._score, network, self.loader(network, steady=replays), predict)

    def _score(self, network: ClickNetwork, loader: Loader, replayed: Callable[[Batch], torch.Tensor] | None) -> Array:
        # Small tensors kept per batch would pin the large ones freed between them.
        device, done = self._world.device, 0
        most = -(-len(self) // len(self._lanes.order.lanes)) * len(self._lanes.order.lanes_of(self._world.rank))
        numbers, scores = (torch.empty(most, dtype=dtype, device=device) for dtype in (torch.int64, torch.float64))
        for batch in loader.batches(self._world.size * network.scoring_rows, stop=self._limit):
            rows = slice(done, done := done + len(batch.labels))
            scores[rows] = replayed(batch) if replayed else network.predict(batch.features, len(batch.labels))
            numbers[rows] = batch.row_keys
        ordered = np.empty(len(self))
        for of_rank in self._world.gather((numbers[:done].cpu().numpy(), scores[:done].cpu().numpy())):
            ordered[np.searchsorted(self.numbers, of_rank[0])] = of_rank[1]
        return ordered

    def metrics(self, scores: Array) -> dict[str, float | None]:
        return summarise(self.labels, scores, self.weights, self.groups)
