"""ShuffleGate: each gate mixes a field with the same field of another row, and pays for staying open."""

from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.selection.gates import with_values
from fieldcut.selection.rivals.learned import LearnedGates

# The published gate is sigmoid(5 t), and t starts at 1.
_START = 5.0


class ShuffleGate(LearnedGates):
    """Gates that mix each field with another row's.

    `penalty` is per field, so that it carries over between schemas. Rows are shuffled within a rank's batch.

    `travel` is the learning rate times the steps, so that the gates can close in a run of any length.
    """

    mixes_rows = True

    def __init__(self, *args: Any, travel: float = 12, penalty: float = 0.01) -> None:
        super().__init__(*args, learning_rate=travel, start=_START)
        self._optimizer.param_groups[0]["lr"] /= max(self.steps, 1)
        self._penalty = penalty

    def gate(self, pooled: KeyedTensor, row_keys: torch.Tensor | None = None) -> KeyedTensor:
        return self._mixed(pooled, self.row_keys(len(pooled.values()), row_keys), self.keep_probabilities())

    def gated(self, pooled: KeyedTensor, row_keys: torch.Tensor) -> KeyedTensor:
        return self._mixed(pooled, row_keys, self.logits.sigmoid())

    def penalty(self) -> torch.Tensor:
        return self._penalty * self.logits.sigmoid().sum()

    def _mixed(self, pooled: KeyedTensor, row_keys: torch.Tensor, gates: torch.Tensor) -> KeyedTensor:
        orders = self.gates.per_column(pooled, self.noise(row_keys).argsort(dim=0))
        shuffled = pooled.values().detach().gather(0, orders)
        return with_values(pooled, torch.lerp(shuffled, pooled.values(), self.gates.per_column(pooled, gates[None])))
