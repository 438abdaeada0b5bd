"""A fresh click network, learning from a prepared data set."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.configs.jobs import ClickJob
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.loss import Loss
from fieldcut.pipeline.clicks.network import ClickNetwork
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.stream.batches import Batch, Loader
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.runtime.memory import Cluster, Needs
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.learner import CPU_BATCH_LIMIT, Learner, Steps, default_batch_size
from fieldcut.pipeline.training.loop import train_step
from fieldcut.pipeline.training.pipelined import Pipelined
from fieldcut.pipeline.training.replay import Changed, Replayed, say_eager
from fieldcut.selection.selector import Selector

# Validation runs twice an epoch, within these numbers of steps.
_MIN_INTERVAL, _MAX_INTERVAL = 20, 2000
# A GPU's default batch has at most this many bags of ids.
_GPU_BATCH_BAGS = 2**20
# The sample that shows which rows of a large table are frequent.
_SAMPLED_ROWS, _SAMPLED_IDS = 2**19, 2**23


def click_batch_size(rows: int, fields: int, device_type: str) -> int:
    """The default."""
    gpu_limit = 1 << max(_GPU_BATCH_BAGS // fields, CPU_BATCH_LIMIT).bit_length() - 1
    return default_batch_size(rows, gpu_limit if device_type == "cuda" else CPU_BATCH_LIMIT)


class ClickLearner(Learner):
    """Trains a click network.

    `lanes` are the training rows, which several learners may share. Steps pass through the `selector`'s gates.
    """

    network: ClickNetwork

    def __init__(
        self,
        dataset: Dataset,
        lanes: Lanes,
        schema: Schema,
        job: ClickJob,
        seed: int,
        world: World,
        needs: Needs,
        cluster: Cluster | None = None,
    ) -> None:
        settings, totals = job.train, dataset.splits["train"]
        # It follows from all the fields, so that a cut trains as the full model does.
        batch_size = settings.batch_size or click_batch_size(totals.rows, len(dataset.schema.fields), world.device.type)
        super().__init__(settings, totals.rows, batch_size, seed, world.device)
        # One row's gradient shrinks with the batch. Until a row's gradients add up to the damping, it moves less.
        damping = settings.table_damping / self.batch_size
        tables = TableTraining(settings.table_learning_rate, damping, job.sharding, needs, cluster)
        model, weighted = dataclasses.asdict(job.model), dataset.weighted(schema)
        base_logits = [math.log(rate / (1 - rate)) for rate in dataset.click_rates("train")]
        self.network = ClickNetwork(schema, model, base_logits, world, seed, tables, weighted=weighted)
        self._loss = Loss(totals, dataset.negative_weights["train"], self.batch_size, world.device)
        self._parameters = list(self.network.model.parameters())
        self.optimisers = self.default_optimisers(self._parameters, tables)
        replays = self.network.obstacle_to_replay is None
        self._loader = Loader(
            lanes, schema, weighted, self._loss.negative_weights, settings.rare_id_dropout, steady=replays
        )
        self._lanes = lanes
        self.selector: Selector | None = None
        self.last_batch: Batch | None = None
        self._pipelined: Pipelined | None = None
        self._replayed: Replayed[Batch] | None = None
        self.validation_interval = min(max(-(-self.steps_per_epoch // 2), _MIN_INTERVAL), _MAX_INTERVAL)
        self._dataset, self._averaged_rows = dataset, needs.averaged_rows(self.network.tables.configs)
        # Averaging touches each averaged row and empties a GPU's cache of rows, so with many of those it must be rare.
        cached = {place.table for place in self.network.tables.plan.placements if place.cached}
        rows = sum(
            c.num_embeddings if c.name in cached else self._averaged_rows[c.name] for c in self.network.tables.configs
        )
        self.averaging_interval = max(8, 2 * rows // (self.batch_size * len(schema.fields)))

    @property
    def replayed_steps(self) -> int:
        return self._replayed.replays if self._replayed else 0

    def steps(self, last: int) -> Steps:
        network, selector, reseed = self.network, self.selector, lambda: self.reseed(self.step)
        if obstacle := network.obstacle_to_replay:
            say_eager("Training", obstacle)
        # A search changes what the tables are asked for from one step to the next, so it cannot send ids ahead.
        if network.world.size > 1 and not selector:
            self._pipelined = self._pipeline()
            return self.counted(self._pipelined.losses(self.batches(last), reseed))
        take_step = train_step(
            functools.partial(self.loss_share, selector=selector), self._parameters, self.optimisers, network.world
        )
        if obstacle is None:
            take_step = self._replayed = Replayed(
                take_step, "Training", functools.partial(self._changed, selector), reseed
            )

        def noted(batch: Batch) -> torch.Tensor:
            self.last_batch = batch
            return take_step(batch)

        return self.train(last, noted)

    def plain_batches(self, rows: int) -> Iterator[Batch]:
        """Batches of at most that many training rows, each once and with no id hidden."""
        loader = Loader(self._lanes, self.network.schema, self.network.tables.weighted, self._loss.negative_weights)
        yield from loader.batches(max(self.batch_size, self.network.scoring_rows), stop=rows)

    def epoch(self, number: int, skipped: int) -> Iterator[Batch]:
        return self._loader.batches(self.batch_size, (self.seed, number), skipped=skipped)

    def frequent_rows(self) -> dict[str, torch.Tensor]:
        """The commonest ids of some training rows, which are the same for any ranks and any seed."""
        tables, schema = self.network.tables, self.network.schema
        held = {shard.table for shard in tables.shards}
        sampled = [c for c in tables.configs if c.name in held and 0 < self._averaged_rows[c.name] < c.num_embeddings]
        if not sampled:
            return {}
        lanes = self._dataset.lanes("train", World.alone(), 0)
        lookups = sum(self._dataset.profile[name].lookups for name in schema.fields)
        seen: dict[str, list[torch.Tensor]] = {name: [] for config in sampled for name in config.feature_names}
        stop = min(int(_SAMPLED_IDS / max(lookups, 1)), _SAMPLED_ROWS)
        for batch in Loader(lanes, schema, tables.weighted).batches(CPU_BATCH_LIMIT, stop=stop):
            for name, ids in zip(batch.fields, batch.ids.split(batch.sizes), strict=True):
                seen.get(name, []).append(ids.int())
        frequent = {}
        for config in sampled:
            ids, counts = torch.cat([ids for name in config.feature_names for ids in seen[name]]).unique(
                return_counts=True
            )
            commonest = counts.argsort(descending=True, stable=True)[: self._averaged_rows[config.name]]
            frequent[config.name] = ids[commonest].sort().values.long()
        return frequent

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._pipelined:
            self._pipelined.detach()
        yield

    def loss_share(self, batch: Batch, selector: Selector | None) -> torch.Tensor:
        features = selector.restrict(batch.features) if selector else batch.features
        pooled = self.network.tables(features, len(batch.labels))
        return self._dense_loss(selector.gate(pooled, batch.row_keys) if selector else pooled, batch)

    def _dense_loss(self, pooled: KeyedTensor, batch: Batch, wrapped: nn.Module | None = None) -> torch.Tensor:
        return self._loss(self.network.head(pooled, True, self.bf16, wrapped), batch.labels, batch.weights)

    def _pipeline(self) -> Pipelined:
        tables = self.network.tables
        # Batch norm's statistics are shared after each step instead. Without the search for unused parameters, DDP
        # would reorder its sums after the first step, and a resumed run would differ in the last digits.
        wrapped = nn.parallel.DistributedDataParallel(
            self.network.model, broadcast_buffers=False, find_unused_parameters=True
        )

        def loss_share(pooled: KeyedTensor, batch: Batch) -> torch.Tensor:
            return self._dense_loss(tables.in_order(pooled, len(batch.labels)), batch, wrapped)

        return Pipelined(tables.sharded, loss_share, self.optimisers, self.network.world)

    def _changed(self, selector: Selector | None, batch: Batch) -> list[Changed]:
        """All that a step on this batch may change."""
        tables, features = self.network.tables, selector.restrict(batch.features) if selector else batch.features
        ids = dict(zip(batch.fields, features.values().split(batch.sizes), strict=True))
        rows = [torch.cat([ids[name] for name in config.feature_names]) for config in tables.configs]
        return [*self.changed_by(rows), *((each, None) for each in (selector.gradients() if selector else ()))]
