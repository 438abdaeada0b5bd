"""GRU4Rec (Hidasi et al., ICLR 2016)."""

import torch
from torch import nn

from fieldcut.models.sequence.sequence_model import Events, History, SequenceModel


class GRU4Rec(SequenceModel):
    def __init__(self, width: int, history: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.events, self.gru = Events(width, history, dropout), nn.GRU(width, hidden, batch_first=True)
        self.output = nn.Sequential(nn.Linear(hidden, width), nn.LayerNorm(width))

    def forward(self, history: History) -> torch.Tensor:
        return self.output(self.gru(self.events(history))[0][:, -1])
