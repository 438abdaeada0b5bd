"""A fresh next-item network, learning from a log's windows."""

import dataclasses
from collections.abc import Iterator

import torch

from fieldcut.configs.cluster_settings import ShardingSettings
from fieldcut.configs.jobs import ManasJob
from fieldcut.configs.sequence_settings import SearchSettings
from fieldcut.models.sequence.losses import Softmax, pairwise_loss
from fieldcut.pipeline.runtime.memory import Needs
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.batches import WindowBatch, ids_on, window_batches
from fieldcut.pipeline.sequences.log_dataset import LogDataset
from fieldcut.pipeline.sequences.negatives import SharedNegatives, own_negatives
from fieldcut.pipeline.sequences.network import SequenceNetwork
from fieldcut.pipeline.sequences.reinforce import Reinforce
from fieldcut.pipeline.training.learner import Learner, Steps, default_batch_size
from fieldcut.pipeline.training.loop import train_step
from fieldcut.pipeline.training.replay import Changed, Replayed, say_eager

_MAX_INTERVAL = 4000


@dataclasses.dataclass(frozen=True)
class _Step:
    """The ids of one training step.

    `candidates` are each row's target, and under a pairwise loss a negative. Otherwise there are `shared` ones.
    """

    history: torch.Tensor
    candidates: torch.Tensor
    shared: torch.Tensor
    log_weights: torch.Tensor
    capacity: int


def new_network(dataset: LogDataset, job: ManasJob, seed: int, world: World, tables: TableTraining) -> SequenceNetwork:
    settings = dataclasses.asdict(job.model) | {"slices": job.train.ensemble}
    attributes = None if dataset.attributes is None else torch.from_numpy(dataset.attributes)
    return SequenceNetwork(dataset.vocabulary, settings, world, seed, tables, attributes, bool(job.data.rating))


class SequenceLearner(Learner):
    """A controller, if the model has one, learns once an epoch, or every 4,000 steps if that is sooner."""

    network: SequenceNetwork

    def __init__(self, dataset: LogDataset, job: ManasJob, seed: int, world: World) -> None:
        settings, rows = job.train, dataset.splits["train"].rows
        batch_size = settings.batch_size or default_batch_size(rows, most=2048)
        super().__init__(settings, rows, batch_size, seed, world.device)
        self._pairwise = settings.loss == "pairwise"
        self._negatives = SharedNegatives(dataset.vocabulary.entries["count"].to_numpy(), settings.negatives)
        self._replayed: Replayed[_Step] | None = None
        self._ensemble = settings.ensemble
        # TorchRec has no fused Adam on a CPU, and the paper's decays the whole table at every step.
        sharding = ShardingSettings(data_parallel=["*"]) if settings.optimiser == "adam" else job.sharding
        needs = Needs(epochs=settings.epochs, averages=bool(settings.averaging))
        tables = TableTraining(settings.table_learning_rate, settings.table_damping / self.batch_size, sharding, needs)
        self.network = new_network(dataset, job, seed, world, tables)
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
            if isinstance(job.model, SearchSettings) and job.model.has_controller
            else None
        )
        self.optimisers = [*self._own, *([self._policy.optimiser] if self._policy else [])]
        self._lanes = dataset.lanes("train", world, self.network.table_bytes)
        self.validation_interval = min(self.steps_per_epoch, _MAX_INTERVAL)
        self.averaging_interval = max(8, self.network.rows // (self._negatives.size + self.batch_size))

    @property
    def replayed_steps(self) -> int:
        return self._replayed.replays if self._replayed else 0

    def steps(self, last: int) -> Steps:
        take_step = train_step(self._loss_share, self._parameters, self._own, self.network.world)
        if obstacle := self.network.obstacle_to_replay:
            say_eager("Training", obstacle)
        elif obstacle is None:
            take_step = self._replayed = Replayed(take_step, "Training", self._changed, lambda: self.reseed(self.step))
        for step, loss in self.train(last, lambda batch: take_step(self._with_negatives(batch))):
            if self._policy and step % self.validation_interval == 0:
                self.reseed(step, 1)
                self._policy.improve(self.seed, step)
            yield step, loss

    def epoch(self, number: int, skipped: int) -> Iterator[WindowBatch]:
        return window_batches(
            self._lanes, ["seen"] * self._pairwise, self.batch_size, (self.seed, number), skipped=skipped
        )

    def _with_negatives(self, batch: WindowBatch) -> _Step:
        """A batch with its negatives.

        They follow from the seed and the step, and the shared ones are the same on every rank.
        """
        device, targets = self.network.world.device, batch.targets[:, None]
        if self._pairwise:
            own = own_negatives(batch, self.network.vocabulary.counted, self.seed, self.step)
            return _Step(batch.history, torch.cat([targets, own[:, None]], 1), own[:0], own[:0], batch.capacity)
        ids, log_weights = self._negatives.draw(self.seed, self.step)
        return _Step(
            batch.history, targets, ids_on(ids, device), torch.from_numpy(log_weights).to(device), batch.capacity
        )

    def _loss_share(self, step: _Step) -> torch.Tensor:
        network, model, rows = self.network, self.network.model, len(step.history)
        network.set_training(True)
        history, (chosen, shared) = network.history(step.history, step.capacity, step.candidates, shared=step.shared)
        if not rows:
            return 0 * shared.sum()
        with torch.autocast(network.world.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            if self._pairwise:
                queries, penalty = model.queries_and_penalty(history, chosen)
            else:
                columns, steady = _columns_of(step.candidates, step.shared), self._replayed is not None
                softmax = Softmax(chosen[:, 0], shared, step.log_weights, columns, self._ensemble, self.bf16, steady)
                losses, penalty = model.softmax_losses(history, softmax)
        if self._pairwise:
            losses = pairwise_loss(model.scores(queries.float(), model.keys(chosen)))
        return (losses.sum() + penalty * rows / self.batch_size) / self.batch_size

    def _changed(self, step: _Step) -> list[Changed]:
        return self.changed_by([self.network.lookups(step.history.abs(), [step.candidates, step.shared]).values()])


def _columns_of(targets: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """[rows, 2]: the first and the last place of each target among the sorted `shared` ids, or -1."""
    first, stop = (torch.searchsorted(shared, targets.contiguous(), right=right) for right in (False, True))
    return torch.cat([first, stop - 1], 1).where(stop > first, -1)
