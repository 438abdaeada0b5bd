"""BERT4Rec (Sun et al., CIKM 2019): attention in both directions, read at a mask token after the history.

Every item is the last of some training row, so only the last place is ever masked.
"""

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut.models.sequence.attention import Encoder
from fieldcut.models.sequence.sequence_model import Events, History, SequenceModel


class BERT4Rec(SequenceModel):
    is_steady = True

    def __init__(self, width: int, history: int, blocks: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.events, self.encoder = Events(width, history, dropout), Encoder(width, blocks, heads, dropout)
        self.mask = nn.Parameter(0.1 * torch.randn(width))

    def forward(self, history: History) -> torch.Tensor:
        x = torch.cat([self.events(history), self.mask.expand(len(history.items), 1, -1)], 1)
        return self.encoder(x, F.pad(history.present, (0, 1), value=True)[:, None])
