"""Caser (Tang and Wang, WSDM 2018), without its user embedding: filters across and along the history."""

import torch
from torch import nn

from fieldcut.models.layers import Dropout
from fieldcut.models.sequence.sequence_model import Events, History, SequenceModel

_MAX_HEIGHT = 5


class Caser(SequenceModel):
    is_steady = True

    def __init__(self, width: int, history: int, horizontal: int, vertical: int, dropout: float) -> None:
        super().__init__()
        self.events, heights = Events(width, history, dropout), range(1, min(history, _MAX_HEIGHT) + 1)
        self.horizontal = nn.ModuleList(nn.Conv1d(width, horizontal, height) for height in heights)
        self.vertical = nn.Linear(history, vertical)
        joined = horizontal * len(heights) + vertical * width
        self.output = nn.Sequential(Dropout(dropout / 2), nn.Linear(joined, width), nn.LayerNorm(width))

    def forward(self, history: History) -> torch.Tensor:
        x = self.events(history).transpose(1, 2).contiguous()
        across = [layer(x).relu().amax(2) for layer in self.horizontal]
        return self.output(torch.cat([*across, self.vertical(x).flatten(1)], 1))
