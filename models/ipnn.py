"""The inner-product network (Qu et al., ICDM 2016): a perceptron over the embeddings and their pairs' products."""

from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Tables, field_widths, key_widths
from fieldcut.models.field_layers import FieldDropout
from fieldcut.models.interactions import PairProducts, Stack
from fieldcut.models.layers import Logit, Tower


class IPNN(ClickModel):
    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.dropout, self.stack = FieldDropout(field_widths(tables), dropout), Stack(key_widths(tables))
        self.pairs = PairProducts(self.stack.fields - 1, self.stack.width)
        self.tower = Tower(sum(key_widths(tables)) + self.pairs.outputs - self.stack.width, hidden, dropout)
        self.logit = Logit(self.tower.width)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        x = self.dropout(pooled.values())
        first, others = self.stack(x).tensor_split([1], dim=1)
        products = self.pairs(first.squeeze(1), others)[:, self.stack.width :]
        return self.logit(self.tower(torch.cat([x, products], dim=1)))
