"""Wide & Deep (Cheng et al., DLRS 2016), with one wide weight per id and no hand-made crosses."""

from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Tables
from fieldcut.models.field_layers import FieldDropout, FieldTower
from fieldcut.models.interactions import WideAndDeep
from fieldcut.models.layers import Logit


class WideDeep(ClickModel):
    wide = True

    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.split = WideAndDeep(tables)
        self.dropout = FieldDropout(self.split.fields, dropout)
        self.tower = FieldTower(self.split.fields, hidden, dropout)
        self.logit = Logit(self.tower.width)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        linear, x = self.split(pooled.values())
        return linear + self.logit(self.tower(self.dropout(x)))
