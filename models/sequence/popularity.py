"""The same query for every history. With pair counts added to its scores, that is the counting model."""

import torch
from torch import nn

from fieldcut.models.sequence.sequence_model import History, SequenceModel


class Popularity(SequenceModel):
    is_steady = True

    def __init__(self, width: int, history: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.ones(width))

    def forward(self, history: History) -> torch.Tensor:
        return self.query.expand(len(history.lengths), -1)
