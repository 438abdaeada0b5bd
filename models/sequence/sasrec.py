"""SASRec (Kang and McAuley, ICDM 2018): causal self-attention."""

import torch

from fieldcut.models.sequence.attention import Encoder
from fieldcut.models.sequence.sequence_model import Events, History, SequenceModel


class SASRec(SequenceModel):
    is_steady = True

    def __init__(self, width: int, history: int, blocks: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.events, self.encoder = Events(width, history, dropout), Encoder(width, blocks, heads, dropout)

    def forward(self, history: History) -> torch.Tensor:
        present = history.present
        itself = torch.eye(present.shape[1], dtype=torch.bool, device=present.device)
        return self.encoder(self.events(history), (present[:, None] | itself).tril())
