"""IDARTS, as the AutoField paper runs it: the fields compete in one softmax."""

from typing import Any

import torch

from fieldcut.selection.rivals.learned import LearnedGates


class IDARTS(LearnedGates):
    """Gates that are one softmax over the fields.

    The gates add up to 1, which shrinks the model's input. With `rescale` they average 1 instead.
    """

    def __init__(
        self, *args: Any, learning_rate: float = 0.001, every: int = 2, warm_up: float = 0.1, rescale: bool = False
    ) -> None:
        super().__init__(*args, learning_rate=learning_rate, every=every, warm_up=warm_up)
        self._total = len(self.fields) if rescale else 1

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        return self._total * self.logits.softmax(0).unsqueeze(0)

    def keep_probabilities(self) -> torch.Tensor:
        return self.logits.detach().softmax(0)
