"""A multilayer perceptron over the joined embeddings, as in AutoField (Wang et al., WWW 2022)."""

from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Tables, field_widths
from fieldcut.models.field_layers import FieldDropout, FieldTower
from fieldcut.models.layers import Logit


class MLP(ClickModel):
    def __init__(
        self, tables: Tables, hidden: Sequence[int], dropout: float, input_dropout: bool, batch_norm: bool
    ) -> None:
        super().__init__()
        self.dropout = FieldDropout(field_widths(tables), dropout if input_dropout else 0)
        self.tower = FieldTower(field_widths(tables), hidden, dropout, batch_norm)
        self.logit = Logit(self.tower.width)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        return self.logit(self.tower(self.dropout(pooled.values())))
