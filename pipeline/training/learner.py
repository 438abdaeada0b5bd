"""A fresh click network with its optimiser and its stream of training batches."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from fieldcut.configs.jobs import TrainJob
from fieldcut.pipeline.data.batches import Batch, Loader
from fieldcut.pipeline.data.dataset import Dataset
from fieldcut.pipeline.data.schema import Schema
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.averaging import WeightAverage
from fieldcut.pipeline.training.loop import train_steps
from fieldcut.pipeline.training.network import ClickNetwork
from fieldcut.selection.selector import Selector


class Learner:
    def __init__(self, dataset: Dataset, schema: Schema, job: TrainJob, seed: int, world: World) -> None:
        settings, totals, rate = job.train, dataset.splits["train"], dataset.click_rate("train")
        self.batch_size = min(settings.batch_size or default_batch_size(totals.rows), totals.rows)
        self.steps_per_epoch = -(-totals.rows // self.batch_size)
        self.bf16 = settings.precision == "bf16" or (settings.precision == "auto" and _has_fast_bf16(world.device))
        self.network = ClickNetwork(
            schema,
            dataclasses.asdict(job.model),
            math.log(rate / (1 - rate)),
            world,
            seed,
            settings.table_learning_rate,
            # One row's gradient shrinks with the batch. Until a row's gradients add up to this, it moves less.
            settings.table_damping / self.batch_size,
        )
        self._parameters = list(self.network.model.parameters())
        self.optimiser = torch.optim.AdamW(
            self._parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self._loader = Loader(dataset.lanes("train", world), schema, world.device, 1, settings.rare_id_dropout)
        self._seed, self._averaging = seed, settings.averaging
        # A short last batch counts for less, and is not blown up to a full step.
        self._batch_weight = self.batch_size * totals.weight / totals.rows
        # The network predicts the true rate. Clicks are this much likelier among the rows that downsampling left.
        self._sampling_shift = math.log(dataset.negative_weights["train"])

    def steps(self, count: int, selector: Selector | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        epochs = (self._loader.batches(self.batch_size, (self._seed, epoch)) for epoch in itertools.count())
        batches = itertools.islice(itertools.chain.from_iterable(epochs), count)
        return train_steps(batches, lambda batch: self._loss_share(batch, selector), self._parameters, self.optimiser)

    def weight_average(self) -> WeightAverage:
        schema = self.network.schema
        # Averaging touches every table row, so with large tables it must be rare to stay a small part of the time.
        every = sum(table.num_embeddings for table in schema.all_tables) // (self.batch_size * len(schema.fields))
        return WeightAverage(self.network.weights(), self._averaging, max(8, every))

    def _loss_share(self, batch: Batch, selector: Selector | None) -> torch.Tensor:
        features = batch.features
        if selector:
            selector.observe(features, batch.labels, batch.weights, batch.row_keys)
            features = selector.restrict(features)
        pooled = self.network.tables(features, len(batch.labels))
        pooled = selector.gate(pooled, batch.row_keys) if selector else pooled
        logits = self.network.head(pooled, training=True, bf16=self.bf16) + self._sampling_shift
        return (
            F.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")
            / self._batch_weight
        )


def default_batch_size(rows: int) -> int:
    """Grows with the square root of the rows: 1,024 for 100,000 of them, and 4,096 from a million."""
    return 2 ** min(max(round(math.log2(3 * math.sqrt(rows))), 6), 12)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
