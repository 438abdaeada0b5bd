"""A running average of the weights, which scores better than the last step's."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch


class WeightAverage:
    """Averages over about the last `span` of the steps so far, looking at the weights once in `every` steps.

    `seen` is the last step that it looked at.
    """

    def __init__(self, weights: Sequence[torch.Tensor], span: float, every: int) -> None:
        self._weights, self._span, self._every = list(weights), span, every
        self.tensors = [tensor.clone() for tensor in weights] if span else []
        self.seen = 0

    def after_step(self, step: int, force: bool = False) -> None:
        if self.tensors and (force or step - self.seen >= self._every):
            torch._foreach_lerp_(self.tensors, self._weights, min(1.0, (step - self.seen) / (self._span * step)))
            self.seen = step

    def applied(self, step: int) -> AbstractContextManager[None]:
        """Within the block, the network holds the average."""
        self.after_step(step, force=True)
        return swapped(self._weights, self.tensors)


@contextmanager
def swapped(weights: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> Iterator[None]:
    """Within the block, each list holds the other's values. With no `others` nothing changes."""

    def swap() -> None:
        for other, tensor in zip(others, weights, strict=False):
            held = tensor.clone()
            tensor.copy_(other)
            other.copy_(held)

    swap()
    try:
        yield
    finally:
        swap()
