"""Variational dropout over fields, as in TorchEasyRec: relaxed dropout rates that train along with the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.selection.rivals.learned import LearnedGates
from fieldcut.selection.selector import Probe

_TEMPERATURE = 0.1


class VariationalDropout(LearnedGates):
    """Learns a dropout rate for each field.

    All gates start equal, and `penalty` does not depend on the batch size. The original does neither.
    """

    def __init__(self, *args: Any, learning_rate: float = 0.01, penalty: float = 0.002) -> None:
        super().__init__(*args, learning_rate=learning_rate)
        self._penalty = penalty

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid((self.logits + self.noise(row_keys).logit()) / _TEMPERATURE)

    def gate(self, pooled: KeyedTensor, row_keys: torch.Tensor | None = None) -> KeyedTensor:
        return self.gated(pooled, self.row_keys(len(pooled.values()), row_keys))

    def penalty(self) -> torch.Tensor:
        return self._penalty * self.logits.sigmoid().sum()

    def update(self, probes: Sequence[Probe]) -> None:
        """Step the rates. The training step's backward pass has left this rank's gradient."""
        self.descend(self.gradients()[0], self.logits.new_ones(()))
