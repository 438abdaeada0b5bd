"""A running average of the weights, which scores better than the last step's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


class WeightAverage:
    """Averages over about the last `span` of the steps so far, looking at the weights once in `every` steps."""

    def __init__(self, weights: Sequence[torch.Tensor], span: float, every: int) -> None:
        self._weights, self._span, self._every = list(weights), span, every
        self._average = [tensor.clone() for tensor in weights] if span else []
        self._seen = 0

    def after_step(self, step: int, force: bool = False) -> None:
        if self._average and (force or step - self._seen >= self._every):
            torch._foreach_lerp_(self._average, self._weights, min(1.0, (step - self._seen) / (self._span * step)))
            self._seen = step

    @contextmanager
    def applied(self, step: int) -> Iterator[None]:
        """Within the block, the network holds the average."""
        self.after_step(step, force=True)
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, tensor in zip(self._average, self._weights, strict=False):
            held = tensor.clone()
            tensor.copy_(average)
            average.copy_(held)
