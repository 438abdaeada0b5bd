"""A factorisation machine (Rendle, ICDM 2010)."""

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Tables
from fieldcut.models.field_layers import FieldDropout
from fieldcut.models.interactions import Stack, WideAndDeep, summed_pairs


class FM(ClickModel):
    wide = True

    def __init__(self, tables: Tables, dropout: float) -> None:
        super().__init__()
        self.split = WideAndDeep(tables)
        self.dropout, self.stack = FieldDropout(self.split.fields, dropout), Stack(self.split.widths)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        linear, x = self.split(pooled.values())
        return self.bias + linear + summed_pairs(self.stack(self.dropout(x)))
