"""A network in training: its optimisers, its stream of batches, and its place in that stream."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from fieldcut.configs.train_settings import FitSettings
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.training.averaging import WeightAverage
from fieldcut.pipeline.training.loop import train_steps
from fieldcut.pipeline.training.network import Network

Steps = Iterator[tuple[int, torch.Tensor]]


class Learner(ABC):
    """The data position and every random draw follow from the seed and `step`, so that is all a resume needs."""

    network: Network
    optimisers: list[torch.optim.Optimizer]
    # Steps between validations, and between looks at the weights for their average.
    validation_interval: int
    averaging_interval: int

    def __init__(self, settings: FitSettings, rows: int, batch_size: int, seed: int, device: torch.device) -> None:
        self.settings, self.seed, self.step = settings, seed, 0
        self.batch_size = min(batch_size, rows)
        self.steps_per_epoch = -(-rows // self.batch_size)
        self.bf16 = settings.precision == "bf16" or (settings.precision == "auto" and _has_fast_bf16(device))

    @abstractmethod
    def steps(self, last: int) -> Steps:
        """Train on to step `last`, and yield each step's number and this rank's share of its loss."""

    @abstractmethod
    def epoch(self, number: int, skipped: int) -> Iterator[Any]:
        """An epoch's batches, without the first `skipped`."""

    def weight_average(self) -> WeightAverage:
        return WeightAverage(self.network.weights(), self.settings.averaging, self.averaging_interval)

    def state_dict(self) -> dict[str, Any]:
        """All but the network and the fused optimiser. It is the same on every rank."""
        return {"step": self.step, "optimisers": [optimiser.state_dict() for optimiser in self.optimisers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for optimiser, stored in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)

    def accumulators(self) -> list[torch.Tensor]:
        """Row-wise Adagrad's summed squares, [rows], for each of the tables' shards."""
        tables = self.network.tables
        fused = {name: iter(state.local_shards()) for name, state in tables.optimiser_state().items()}
        replicated = {table.data_ptr(): self.optimisers[1].state[table]["sum"][:, 0] for table in tables.replicas}
        return [
            replicated[shard.weights.data_ptr()] if shard.replicated else next(fused[shard.table]).tensor
            for shard in tables.shards
        ]

    def optimiser_bytes(self) -> int:
        fused = self.network.tables.optimiser_state().values()
        local = sum(shard.tensor.nbytes for state in fused for shard in state.local_shards())
        states = [state for optimiser in self.optimisers for state in optimiser.state.values()]
        return sum(self.network.world.gather(local)) + sum(part.nbytes for state in states for part in state.values())

    def default_optimisers(self, parameters: Sequence[torch.Tensor], tables: TableTraining) -> list[Any]:
        """Replicated tables get no fused optimiser, so they take the same update from an ordinary one."""
        settings, replicas = self.settings, self.network.tables.replicas
        dense = torch.optim.AdamW(parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)
        return [dense, RowWiseAdagrad(replicas, tables.learning_rate, eps=tables.eps)] if replicas else [dense]

    def train(
        self,
        last: int,
        loss_share: Callable[[Any], torch.Tensor],
        parameters: Sequence[torch.nn.Parameter],
        optimisers: Sequence[torch.optim.Optimizer],
    ) -> Steps:
        def seeded(batch: Any) -> torch.Tensor:
            self.reseed(self.step)
            return loss_share(batch)

        first, skipped = divmod(self.step, self.steps_per_epoch)
        epochs = (self.epoch(number, skipped * (number == first)) for number in itertools.count(first))
        batches = itertools.islice(itertools.chain.from_iterable(epochs), max(0, last - self.step))
        for step, loss in train_steps(batches, seeded, parameters, optimisers, self.step):
            self.step = step
            yield step, loss

    def reseed(self, *draw: int) -> None:
        """Ranks must not draw the same dropout masks."""
        seed, device = hash((self.seed, self.network.world.rank, *draw)) % 2**63, self.network.world.device
        generators = torch.cuda.default_generators if device.type == "cuda" else [torch.default_generator]
        generators[device.index or 0].manual_seed(seed)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def default_batch_size(rows: int, most: int) -> int:
    """Grows with the square root of the rows, from 64 up to `most`: 1,024 for 100,000 of them."""
    return min(1 << max(round(math.log2(3 * math.sqrt(rows))), 6), most)
