"""xDeepFM (Lian et al., KDD 2018): a compressed interaction network beside a perceptron and wide weights."""

from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import Tables
from fieldcut.models.interactions import CompressedInteractions, Stack
from fieldcut.models.layers import Logit
from fieldcut.models.wide_deep import WideDeep


class XDeepFM(WideDeep):
    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float, maps: Sequence[int]) -> None:
        super().__init__(tables, hidden, dropout)
        self.stack = Stack(self.split.widths)
        self.cin = CompressedInteractions(self.stack.fields, maps)
        self.cin_logit = Logit(self.cin.outputs)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        linear, x = self.split(pooled.values())
        x = self.dropout(x)
        return linear + self.cin_logit(self.cin(self.stack(x))) + self.logit(self.tower(x))
