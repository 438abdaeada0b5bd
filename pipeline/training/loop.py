"""The one training loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from fieldcut import FieldcutError
from fieldcut.selection.ranks import rank_count, sum_over_ranks

B = TypeVar("B")
# Reading a loss makes a GPU wait, so losses are checked in bulk.
_CHECK_EVERY = 16


def train_steps(
    batches: Iterable[B],
    loss_share: Callable[[B], torch.Tensor],
    parameters: Sequence[torch.nn.Parameter],
    optimisers: Sequence[torch.optim.Optimizer],
    done: int = 0,
) -> Iterator[tuple[int, torch.Tensor]]:
    """Take a step per batch, and yield its number, from `done` + 1, and its `loss_share`.

    `loss_share` is this rank's part of the global batch's mean loss. `parameters` are the dense ones, whose gradients
    are added up here. TorchRec does that for the tables.
    """
    ranks, losses = rank_count(), []
    for step, batch in zip(itertools.count(done + 1), batches):
        for optimiser in optimisers:
            optimiser.zero_grad()
        loss = loss_share(batch)
        # TorchRec divides the tables' gradients by the number of ranks.
        (loss * ranks).backward()
        for parameter in parameters:
            if parameter.grad is None:  # This rank's rows did not use it, but another's may have.
                parameter.grad = torch.zeros_like(parameter)
        if ranks > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            torch._foreach_div_(gradients, ranks)
            sum_over_ranks(gradients)
        for optimiser in optimisers:
            optimiser.step()
        losses.append(loss.detach())
        if len(losses) == _CHECK_EVERY:
            finite, losses = torch.stack(losses).isfinite().tolist(), []
            if not all(finite):
                raise diverged(step - _CHECK_EVERY + 1 + finite.index(False))
        yield step, loss.detach()


def diverged(step: int) -> FieldcutError:
    return FieldcutError(
        f"The loss is not finite at step {step}. Lower train.learning_rate or train.table_learning_rate, "
        "or check the weights in the data."
    )
