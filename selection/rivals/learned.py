"""What the selectors with one learned number per field share."""

from collections.abc import Sequence
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut import FieldcutError
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rivals.ranking import Ranking
from fieldcut.selection.selector import Probe


class LearnedGates(Ranking):
    """After `warm_up` of the steps, `logits` take an Adam step on a validation batch once in `every` steps."""

    def __init__(self, *args: Any, learning_rate: float, every: int = 1, warm_up: float = 0, start: float = 0) -> None:
        super().__init__(*args)
        self.logits = torch.full((len(self.fields),), float(start), device=self.device, requires_grad=True)
        self._optimizer = torch.optim.Adam([self.logits], learning_rate)
        self._every, self._first_update = every, warm_up * self.steps

    def keep_probabilities(self) -> torch.Tensor:
        return self.logits.detach().sigmoid()

    def gated(self, pooled: KeyedTensor, row_keys: torch.Tensor) -> KeyedTensor:
        """As `gate`, with a gradient for the logits."""
        return self.gates(pooled, self.gate_values(row_keys))

    def gradients(self) -> list[torch.Tensor]:
        if self.logits.grad is None:
            self.logits.grad = torch.zeros_like(self.logits)
        return [self.logits.grad]

    def penalty(self) -> torch.Tensor:
        """Added to the mean loss that the logits learn from."""
        return 0 * self.logits.sum()

    def update(self, probes: Sequence[Probe]) -> None:
        if self.step < self._first_update or self.step % self._every:
            return
        probe = probes[self.step // self._every % len(probes)]
        row_keys = self.row_keys(len(probe.labels), probe.rows.keys)
        gated = self.gated(probe.pooled(), -1 - row_keys)
        (gradient,) = torch.autograd.grad(probe.summed_loss(probe.head(gated)), self.logits)
        self.descend(gradient, probe.weights[:, 0].sum())

    def descend(self, gradient: torch.Tensor, weight: torch.Tensor) -> None:
        """Step along the ranks' summed `gradient` over their summed `weight`."""
        sum_over_ranks([gradient, weight])
        self.gradients()[0].copy_(gradient / weight.clamp(min=1e-12))
        self.penalty().backward()
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)

    def scores(self, probes: Sequence[Probe]) -> list[float]:
        if not self.step:
            raise FieldcutError("This selector learns during training. To rank a trained model, use elimination.")
        return self.logits.tolist()
