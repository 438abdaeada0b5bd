"""Training steps on several ranks: TorchRec's train pipeline sends the next batch's ids while this one trains."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.pipeline.runtime.world import World

LossShare = Callable[[KeyedTensor, Any], torch.Tensor]


class Pipelined:
    """Steps through TorchRec's train pipeline.

    `loss_share` takes the pooled embeddings and the batch. Its dense model must average its own gradients.
    """

    def __init__(
        self, sharded: nn.Module, loss_share: LossShare, optimisers: Sequence[torch.optim.Optimizer], world: World
    ) -> None:
        self._pipeline = TrainPipelineSparseDist(
            _Step(sharded, loss_share, world.size), _Optimisers(optimisers), world.device
        )

    def losses(self, batches: Iterator[Any], reseed: Callable[[], None]) -> Iterator[torch.Tensor]:
        while True:
            reseed()
            try:
                yield self._pipeline.progress(batches)
            except StopIteration:
                return

    def detach(self) -> None:
        """Lets other batches through the tables, until the next step."""
        self._pipeline.detach()


class _Step(nn.Module):
    """The lookup and the loss of one step. The pipeline traces this, to find which part of a batch the tables take."""

    def __init__(self, sharded: nn.Module, loss_share: LossShare, ranks: int) -> None:
        super().__init__()
        self.tables, self.loss = sharded.module, _Loss(loss_share, ranks)

    def forward(self, batch: Any) -> Any:
        return self.loss(self.tables(batch.features), batch)  # type: ignore[operator]


class _Loss(nn.Module):
    """The part of a step that follows the lookup. As a module of its own, it is not traced."""

    def __init__(self, loss_share: LossShare, ranks: int) -> None:
        super().__init__()
        self._loss_share, self._ranks = loss_share, ranks

    def forward(self, pooled: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        loss = self._loss_share(pooled.wait(), batch)
        # Both TorchRec and DDP divide gradients by the number of ranks.
        return loss * self._ranks, loss.detach()


class _Optimisers:
    def __init__(self, optimisers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimisers = optimisers

    def zero_grad(self) -> None:
        for optimiser in self._optimisers:
            optimiser.zero_grad()

    def step(self) -> None:
        for optimiser in self._optimisers:
            optimiser.step()
