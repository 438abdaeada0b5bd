"""NARM (Li et al., CIKM 2017): a GRU's last state, beside its attention over all its states."""

import torch
from torch import nn

from fieldcut.models.sequence.sequence_model import Events, History, SequenceModel


class NARM(SequenceModel):
    def __init__(self, width: int, history: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.events, self.gru = Events(width, history, dropout), nn.GRU(width, hidden, batch_first=True)
        self.last_key, self.state_key = nn.Linear(hidden, hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.attention = nn.Linear(hidden, 1, bias=False)
        self.output = nn.Sequential(nn.Linear(2 * hidden, width), nn.LayerNorm(width))

    def forward(self, history: History) -> torch.Tensor:
        states = self.gru(self.events(history))[0]
        weights = self.attention((self.last_key(states[:, -1:]) + self.state_key(states)).sigmoid())
        return self.output(torch.cat([states[:, -1], (weights * history.present[:, :, None] * states).sum(1)], 1))
