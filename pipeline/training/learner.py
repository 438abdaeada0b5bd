"""A network in training: its optimisers, its stream of batches, and its place in that stream."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from fieldcut.configs.train_settings import FitSettings
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.training.averaging import WeightAverage
from fieldcut.pipeline.training.loop import checked
from fieldcut.pipeline.training.network import TABLE, Network
from fieldcut.pipeline.training.replay import Changed

CPU_BATCH_LIMIT = 4096
Steps = Iterator[tuple[int, torch.Tensor]]


class Learner(ABC):
    """Trains a network, step by step.

    The data position and every random draw follow from the seed and `step`, so that is all a resume needs.
    """

    network: Network
    optimisers: list[torch.optim.Optimizer]
    # Steps between validations, and between looks at the weights for their average.
    validation_interval: int
    averaging_interval: int

    def __init__(self, settings: FitSettings, rows: int, batch_size: int, seed: int, device: torch.device) -> None:
        self.settings, self.seed, self.step = settings, seed, 0
        self.batch_size = min(batch_size, rows)
        self.steps_per_epoch = -(-rows // self.batch_size)
        self.bf16 = uses_bf16(settings.precision, device)

    @abstractmethod
    def steps(self, last: int) -> Steps:
        """Train on to step `last`, and yield each step's number and this rank's share of its loss."""

    @abstractmethod
    def epoch(self, number: int, skipped: int) -> Iterator[Any]:
        """An epoch's batches, without the first `skipped`."""

    def weight_average(self) -> WeightAverage:
        frequent = {TABLE + name: rows for name, rows in self.frequent_rows().items()}
        return WeightAverage(self.network.weights(), frequent, self.settings.averaging, self.averaging_interval)

    def frequent_rows(self) -> dict[str, torch.Tensor]:
        """The rows to average, in rising order, of each table that is not averaged whole."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """The learner's state, but for the network and the fused optimiser. It is the same on every rank."""
        return {
            "step": self.step,
            "batch_size": self.batch_size,
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Another device may have another batch size. Format version 1 had the CPU's on all of them.
        stored_size = state.get(
            "batch_size", self.batch_size if self.settings.batch_size else min(self.batch_size, CPU_BATCH_LIMIT)
        )
        self.step = state["step"] * stored_size // self.batch_size
        for optimiser, stored in zip(self.optimisers, state["optimisers"], strict=True):
            # Options such as `capturable` belong to the device at hand.
            optimiser.load_state_dict(stored | {"param_groups": optimiser.state_dict()["param_groups"]})

    def accumulators(self) -> list[torch.Tensor]:
        """Row-wise Adagrad's summed squares, [rows], for each of the tables' shards."""
        tables = self.network.tables
        fused = {name: iter(states) for name, states in tables.summed_squares().items()}
        replicated = {table.data_ptr(): self.optimisers[1].state[table]["sum"][:, 0] for table in tables.replicas}
        return [
            replicated[shard.weights.data_ptr()] if shard.replicated else next(fused[shard.table])
            for shard in tables.shards
        ]

    def changed_by(self, rows: Sequence[torch.Tensor]) -> list[Changed]:
        """All that a step may change if it looks up these rows of each table."""
        shards, states = self.network.tables.shards, (each.state.values() for each in self.optimisers)
        moments = [tensor for state in itertools.chain.from_iterable(states) for tensor in state.values()]
        return [
            *zip((shard.weights for shard in shards), rows, strict=True),
            *zip(self.accumulators(), rows, strict=True),
            *((tensor, None) for tensor in (*self.network.model.state_dict().values(), *moments)),
        ]

    def optimiser_bytes(self) -> int:
        local = sum(state.nbytes for states in self.network.tables.summed_squares().values() for state in states)
        states = [state for optimiser in self.optimisers for state in optimiser.state.values()]
        return sum(self.network.world.gather(local)) + sum(part.nbytes for state in states for part in state.values())

    def default_optimisers(self, parameters: Sequence[torch.Tensor], tables: TableTraining) -> list[Any]:
        """The optimisers of the dense weights.

        Replicated tables get no fused optimiser, so they take the same update from an ordinary one.
        """
        settings, replicas = self.settings, self.network.tables.replicas
        dense = torch.optim.AdamW(
            parameters,
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=self.network.world.device.type == "cuda",
        )
        return [dense, RowWiseAdagrad(replicas, tables.learning_rate, eps=tables.eps)] if replicas else [dense]

    def batches(self, last: int) -> Iterator[Any]:
        """The batches of the steps from here to `last`."""
        first, skipped = divmod(self.step, self.steps_per_epoch)
        epochs = (self.epoch(number, skipped * (number == first)) for number in itertools.count(first))
        return itertools.islice(itertools.chain.from_iterable(epochs), max(0, last - self.step))

    def train(self, last: int, take_step: Callable[[Any], torch.Tensor]) -> Steps:
        def seeded(batch: Any) -> torch.Tensor:
            self.reseed(self.step)
            return take_step(batch)

        return self.counted(map(seeded, self.batches(last)))

    def counted(self, losses: Iterator[torch.Tensor]) -> Steps:
        for step, loss in checked(losses, self.step):
            self.step = step
            self.network.share_statistics()
            yield step, loss

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, other batches may go through the network."""
        yield

    def reseed(self, *draw: int) -> None:
        """Seed this step's random draws. Ranks must not draw the same dropout masks."""
        seed, device = hash((self.seed, self.network.world.rank, *draw)) % 2**63, self.network.world.device
        generators = torch.cuda.default_generators if device.type == "cuda" else [torch.default_generator]
        generators[device.index or 0].manual_seed(seed)


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def default_batch_size(rows: int, most: int) -> int:
    """Grows with the square root of the rows, from 64 up to `most`: 1,024 for 100,000 of them."""
    return min(1 << max(round(math.log2(3 * math.sqrt(rows))), 6), most)
