"""The default child network: modules that keep their operands, and a score that is one inner product."""

import torch
from torch import nn

from fieldcut.models.sequence.child import Child, TwoLayers
from fieldcut.models.sequence.sequence_model import Events, History

_HIDDEN_DROPOUT = 0.2


class ResidualChild(Child):
    """NOT(x) starts as -x, and AND and OR as x + y. Each learns gates on its operands, and a correction."""

    def __init__(self, width: int, history: int, hidden: int, dropout: float) -> None:
        super().__init__(width)
        self.inputs = Events(width, history, dropout)
        self.recency = nn.Parameter(torch.arange(history, 0, -1).rsqrt()[:, None].repeat(1, width))
        self.unary = TwoLayers(width, hidden, width, _HIDDEN_DROPOUT, count=1)
        self.binary = TwoLayers(2 * width, hidden, 3 * width, _HIDDEN_DROPOUT, count=2)
        self.norm = nn.LayerNorm(width)
        nn.init.zeros_(self.unary.second.weight)
        nn.init.zeros_(self.binary.second.weight)

    def events(self, history: History) -> tuple[torch.Tensor, torch.Tensor]:
        slots, events = history.slots, self.inputs.at(history, history.slots)
        return slots, events * self.recency.index_select(0, slots % len(self.recency))

    def negate(self, x: torch.Tensor) -> torch.Tensor:
        return self.unary(x) - x

    def combine(self, op: torch.Tensor, operands: torch.Tensor) -> torch.Tensor:
        width = operands.shape[2]
        gates, correction = self.binary(operands.flatten(1), op).split([2 * width, width], dim=1)
        return correction.add((gates.sigmoid().unflatten(1, (2, width)) * operands).sum(1), alpha=2)

    def query(self, negated_premise: torch.Tensor) -> torch.Tensor:
        """(not premise) or v is the truer, the more v opposes (not premise)."""
        return self.norm(-negated_premise)
