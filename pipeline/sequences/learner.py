"""A fresh next-item network, learning from a log's windows."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from fieldcut.configs.cluster_settings import ShardingSettings
from fieldcut.configs.jobs import ManasJob
from fieldcut.configs.sequence_settings import ManasSettings
from fieldcut.models.sequence.losses import pairwise_loss, softmax_loss
from fieldcut.models.sequence.sequence_model import History
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID
from fieldcut.pipeline.data.sources.hashing import mix
from fieldcut.pipeline.runtime.memory import Needs
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.batches import WindowBatch, ids_on, window_batches
from fieldcut.pipeline.sequences.log_dataset import LogDataset
from fieldcut.pipeline.sequences.network import SequenceNetwork
from fieldcut.pipeline.sequences.reinforce import Reinforce
from fieldcut.pipeline.training.learner import Learner, Steps, default_batch_size
from fieldcut.pipeline.training.loop import train_step

_MAX_INTERVAL = 4000
_NEGATIVE_DRAWS = 6


class SequenceLearner(Learner):
    """A controller, if the model has one, learns once an epoch, or every 4,000 steps if that is sooner."""

    network: SequenceNetwork

    def __init__(self, dataset: LogDataset, job: ManasJob, seed: int, world: World) -> None:
        settings, rows = job.train, dataset.splits["train"].rows
        batch_size = settings.batch_size or default_batch_size(rows, most=2048)
        super().__init__(settings, rows, batch_size, seed, world.device)
        self._pairwise, self._negatives = settings.loss == "pairwise", min(settings.negatives, len(dataset.vocabulary))
        self._ensemble = settings.ensemble
        # TorchRec has no fused Adam on a CPU, and the paper's decays the whole table at every step.
        sharding = ShardingSettings(data_parallel=["*"]) if settings.optimiser == "adam" else job.sharding
        needs = Needs(epochs=settings.epochs, averages=bool(settings.averaging))
        tables = TableTraining(settings.table_learning_rate, settings.table_damping / self.batch_size, sharding, needs)
        self.network = SequenceNetwork(dataset.vocabulary, dataclasses.asdict(job.model), world, seed, tables)
        check_names(job.sharding, self.network.tables.configs)
        named = self.network.model.named_parameters()
        self._parameters = [parameter for name, parameter in named if not name.startswith("controller.")]
        if settings.optimiser == "adam":
            # The decay is given against a summed loss, and ours is a mean.
            everything, size = [*self._parameters, *self.network.tables.replicas], self.batch_size
            decay = settings.weight_decay / size
            self._own = [
                torch.optim.Adam(everything, settings.learning_rate, eps=1e-8 / size, weight_decay=decay, fused=True)
            ]
        else:
            self._own = self.default_optimisers(self._parameters, tables)
        self._policy = (
            Reinforce(self.network, dataset, job.model.controller, self.bf16, self._ensemble)
            if isinstance(job.model, ManasSettings)
            else None
        )
        self.optimisers = [*self._own, *([self._policy.optimiser] if self._policy else [])]
        self._lanes = dataset.lanes("train", world, self.network.table_bytes)
        self.validation_interval = min(self.steps_per_epoch, _MAX_INTERVAL)
        self.averaging_interval = max(8, self.network.rows // (self._negatives + self.batch_size))

    def steps(self, last: int) -> Steps:
        for step, loss in self.train(
            last, train_step(self._loss_share, self._parameters, self._own, self.network.world)
        ):
            if self._policy and step % self.validation_interval == 0:
                self.reseed(step, 1)
                self._policy.improve(self.seed, step)
            yield step, loss

    def epoch(self, number: int, skipped: int) -> Iterator[WindowBatch]:
        return window_batches(
            self._lanes, ["seen"] * self._pairwise, self.batch_size, (self.seed, number), skipped=skipped
        )

    def _loss_share(self, batch: WindowBatch) -> torch.Tensor:
        network, rows = self.network, len(batch.targets)
        network.set_training(True)
        candidates = (
            torch.stack([batch.targets, self._own_negatives(batch)], 1) if self._pairwise else batch.targets[:, None]
        )
        shared = batch.targets[:0] if self._pairwise else self._shared_negatives()
        spare = (batch.capacity - rows) * (batch.history.shape[1] + candidates.shape[1])
        items, chosen, negatives = network.embed(batch.history, [candidates, shared], spare)
        if not rows:
            return 0 * negatives.sum()
        with torch.autocast(network.world.device.type, torch.bfloat16, enabled=self.bf16):
            queries, penalty = network.model.queries_and_penalty(
                History(items, (batch.history != NULL_ID).sum(1)), chosen
            )
        if self._pairwise:
            losses = pairwise_loss(network.model.scores(queries.float(), network.model.keys(chosen)))
        else:
            columns = torch.searchsorted(shared, batch.targets.contiguous()).clamp(max=len(shared) - 1)
            columns = columns.where(shared[columns] == batch.targets, -1)
            share = len(shared) / len(network.vocabulary)
            # Each slice of the width must rank on its own. Their summed scores then act as an ensemble's.
            slices = zip(
                *(part.chunk(self._ensemble, 1) for part in (queries.float(), chosen[:, 0], negatives)), strict=True
            )
            losses = torch.stack([softmax_loss(q, t, n, columns, share, self.bf16) for q, t, n in slices]).mean(0)
        return (losses.sum() + penalty * rows / self.batch_size) / self.batch_size

    def _shared_negatives(self) -> torch.Tensor:
        """In rising order, and the same on every rank."""
        items = len(self.network.vocabulary)
        drawn = np.arange(self._negatives)
        if self._negatives < items:
            drawn = np.sort(np.random.default_rng([self.seed, self.step]).choice(items, self._negatives, replace=False))
        return ids_on(drawn + FIRST_ID, self.network.world.device)

    def _own_negatives(self, batch: WindowBatch) -> torch.Tensor:
        """Of a few draws that follow from the row and the step, the first that is no training item of the user."""
        salt = np.random.default_rng([self.seed, self.step]).integers(2**62)
        keys = mix(batch.numbers[:, None] * _NEGATIVE_DRAWS + np.arange(_NEGATIVE_DRAWS) + salt)
        draws = ids_on(keys % np.uint64(len(self.network.vocabulary)), batch.targets.device) + FIRST_ID
        clashes = torch.zeros_like(draws).index_add_(
            0, batch.seen.rows, (draws[batch.seen.rows] == batch.seen.items[:, None]).long()
        )
        return draws.gather(1, clashes.argmin(1, keepdim=True))[:, 0]
