"""One training step, and the check of its losses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from fieldcut import FieldcutError
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.ranks import sum_over_ranks

B = TypeVar("B")
# Reading a loss makes a GPU wait, so losses are checked in bulk.
_CHECK_EVERY = 16


def train_step(
    loss_share: Callable[[B], torch.Tensor],
    parameters: Sequence[torch.nn.Parameter],
    optimisers: Sequence[torch.optim.Optimizer],
    world: World,
) -> Callable[[B], torch.Tensor]:
    """A function that trains on a batch, and returns its `loss_share`: this rank's part of the global mean loss.

    `parameters` are the dense ones, whose gradients are added up here. TorchRec does that for the tables.
    """

    def step(batch: B) -> torch.Tensor:
        for optimiser in optimisers:
            optimiser.zero_grad()
        loss = loss_share(batch)
        # TorchRec divides the tables' gradients by the number of ranks.
        (loss * world.size).backward()
        for parameter in parameters:
            if parameter.grad is None:  # This rank's rows did not use it, but another's may have.
                parameter.grad = torch.zeros_like(parameter)
        if world.size > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            torch._foreach_div_(gradients, world.size)
            sum_over_ranks(gradients)
        for optimiser in optimisers:
            optimiser.step()
        return loss.detach()

    return step


def checked(losses: Iterable[torch.Tensor], done: int = 0) -> Iterator[tuple[int, torch.Tensor]]:
    """Each loss with its step's number, from `done` + 1. Raises FieldcutError soon after one that is not finite."""
    unread = []
    for step, loss in enumerate(losses, done + 1):
        unread.append(loss)
        if len(unread) == _CHECK_EVERY:
            finite, unread = torch.stack(unread).isfinite().tolist(), []
            if not all(finite):
                raise diverged(step - _CHECK_EVERY + 1 + finite.index(False))
        yield step, loss


def diverged(step: int) -> FieldcutError:
    return FieldcutError(
        f"The loss is not finite at step {step}. Lower train.learning_rate or train.table_learning_rate, "
        "or check the weights in the data."
    )
