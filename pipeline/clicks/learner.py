"""A fresh click network, learning from a prepared data set."""

import dataclasses
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from fieldcut.configs.jobs import ClickJob
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.network import ClickNetwork
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.stream.batches import Batch, Loader
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.learner import Learner, Steps, default_batch_size
from fieldcut.selection.selector import Selector

# Validation runs twice an epoch, within these numbers of steps.
_MIN_INTERVAL, _MAX_INTERVAL = 20, 2000


class ClickLearner(Learner):
    network: ClickNetwork

    def __init__(self, dataset: Dataset, schema: Schema, job: ClickJob, seed: int, world: World) -> None:
        settings, totals, rate = job.train, dataset.splits["train"], dataset.click_rate("train")
        batch_size = settings.batch_size or default_batch_size(totals.rows, most=4096)
        super().__init__(settings, totals.rows, batch_size, seed, world.device)
        # One row's gradient shrinks with the batch. Until a row's gradients add up to the damping, it moves less.
        tables = TableTraining(settings.table_learning_rate, settings.table_damping / self.batch_size, job.sharding)
        model = dataclasses.asdict(job.model)
        self.network = ClickNetwork(schema, model, math.log(rate / (1 - rate)), world, seed, tables)
        self._parameters = list(self.network.model.parameters())
        self.optimisers = self.default_optimisers(self._parameters, tables)
        self._loader = Loader(dataset.lanes("train", world), schema, world.device, 1, settings.rare_id_dropout)
        # A short last batch counts for less, and is not blown up to a full step.
        self._batch_weight = self.batch_size * totals.weight / totals.rows
        # The network predicts the true rate. Clicks are this much likelier among the rows that downsampling left.
        self._sampling_shift = math.log(dataset.negative_weights["train"])
        self.validation_interval = min(max(-(-self.steps_per_epoch // 2), _MIN_INTERVAL), _MAX_INTERVAL)
        # Averaging touches every table row, so with large tables it must be rare to stay a small part of the time.
        rows = sum(table.num_embeddings for table in self.network.schema.all_tables)
        self.averaging_interval = max(8, 2 * rows // (self.batch_size * len(schema.fields)))

    def steps(self, last: int, selector: Selector | None = None) -> Steps:
        return self.train(last, lambda batch: self._loss_share(batch, selector), self._parameters, self.optimisers)

    def epoch(self, number: int, skipped: int) -> Iterator[Batch]:
        return self._loader.batches(self.batch_size, (self.seed, number), skipped=skipped)

    def _loss_share(self, batch: Batch, selector: Selector | None) -> torch.Tensor:
        features = batch.features
        if selector:
            selector.observe(features, batch.labels, batch.weights, batch.row_keys)
            features = selector.restrict(features)
        pooled = self.network.tables(features, len(batch.labels))
        pooled = selector.gate(pooled, batch.row_keys) if selector else pooled
        logits = self.network.head(pooled, training=True, bf16=self.bf16) + self._sampling_shift
        summed = F.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")
        return summed / self._batch_weight
