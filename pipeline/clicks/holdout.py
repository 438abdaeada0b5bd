"""Validation or test rows, and a network's scores for them, gathered from all ranks in one fixed order."""

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.network import ClickNetwork
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.times import day_names
from fieldcut.pipeline.data.sources.values import Array, segment_names
from fieldcut.pipeline.data.stream.batches import Loader, scoring_rows
from fieldcut.pipeline.data.stream.pieces import SEGMENT
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.metrics import summarise


class Holdout:
    """At most `limit` rows of a split, spread evenly over it. `weights` include the correction for downsampling."""

    def __init__(self, dataset: Dataset, split: str, world: World, limit: int | None = None) -> None:
        self._lanes, self._world, self._limit = dataset.lanes(split, world), world, limit
        self._negative_weight = dataset.negative_weights[split]
        windows = list(self._lanes.windows(["label", "weight", *dataset.extras], 2**16, stop=limit))
        self._own_rows = sum(len(window.numbers) for window in windows)
        windows = [window for of_rank in world.gather(windows) for window in of_rank]
        numbers = np.concatenate([window.numbers for window in windows])
        order = np.argsort(numbers)
        self.numbers, rows = numbers[order], pa.concat_tables(window.rows for window in windows).take(order)
        self.labels = rows["label"].to_numpy()
        self.weights = rows["weight"].to_numpy() * np.where(self.labels > 0, 1.0, self._negative_weight)
        self.groups = rows["group"].to_numpy() if "group" in dataset.extras else None
        self.days = day_names(rows["day"].to_numpy()) if "day" in dataset.extras else None
        self.segments = {
            name.removeprefix(SEGMENT): segment_names(rows[name]) for name in dataset.extras if name.startswith(SEGMENT)
        }

    def __len__(self) -> int:
        return len(self.labels)

    def loader(self, schema: Schema) -> Loader:
        return Loader(self._lanes, schema, self._world.device, self._negative_weight)

    def leading(self, rows: int) -> Array:
        """Marks the rows that `loader(...).batches(..., stop=rows)` yields."""
        own = np.concatenate([window.numbers for window in self._lanes.windows(["label"], 2**16, stop=rows)])
        return np.isin(self.numbers, np.concatenate(self._world.gather(own)))

    def score(self, network: ClickNetwork) -> Array:
        # Small arrays kept per batch would pin the large ones freed between them.
        places, scores, done = np.empty(self._own_rows, np.int64), np.empty(self._own_rows), 0
        size = self._world.size * scoring_rows(network.schema)
        for batch in self.loader(network.schema).batches(size, stop=self._limit):
            rows = slice(done, done := done + len(batch.labels))
            scores[rows] = network.predict(batch.features, len(batch.labels)).cpu().numpy()
            places[rows] = np.searchsorted(self.numbers, batch.row_keys.cpu().numpy())
        ordered = np.empty(len(self))
        for places_of_rank, scores_of_rank in self._world.gather((places, scores)):
            ordered[places_of_rank] = scores_of_rank
        # Give the loader's memory back, so that what comes next does not stack on top of it.
        pa.system_memory_pool().release_unused()
        return ordered

    def metrics(self, scores: Array) -> dict[str, float | None]:
        return summarise(self.labels, scores, self.weights, self.groups)
