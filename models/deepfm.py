"""DeepFM (Guo et al., IJCAI 2017): a factorisation machine and a perceptron on the same embeddings."""

from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import Tables
from fieldcut.models.interactions import Stack, summed_pairs
from fieldcut.models.wide_deep import WideDeep


class DeepFM(WideDeep):
    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float) -> None:
        super().__init__(tables, hidden, dropout)
        self.stack = Stack(self.split.widths)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        linear, x = self.split(pooled.values())
        x = self.dropout(x)
        return linear + summed_pairs(self.stack(x)) + self.logit(self.tower(x))
