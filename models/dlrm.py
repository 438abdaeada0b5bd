"""DLRM (Naumov et al., 2019). Numbers arrive as embeddings too, so the bottom perceptron reads all the fields."""

from collections.abc import Sequence

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Tables, field_widths, key_widths
from fieldcut.models.field_layers import FieldDropout, FieldTower
from fieldcut.models.interactions import PairProducts, Stack
from fieldcut.models.layers import Logit, Tower


class DLRM(ClickModel):
    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float, bottom: Sequence[int]) -> None:
        super().__init__()
        self.dropout, self.stack = FieldDropout(field_widths(tables), dropout), Stack(key_widths(tables))
        tower = FieldTower(field_widths(tables), bottom, dropout)
        self.bottom = nn.Sequential(tower, nn.Linear(tower.width, self.stack.width))
        self.pairs = PairProducts(self.stack.fields, self.stack.width)
        self.top = Tower(self.pairs.outputs, hidden, dropout)
        self.logit = Logit(self.top.width)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        x = self.dropout(pooled.values())
        return self.logit(self.top(self.pairs(self.bottom(x), self.stack(x))))
