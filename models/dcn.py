"""The deep and cross network (Wang et al., ADKDD 2017)."""

from collections.abc import Sequence

import torch
from torch import nn
from torchrec.modules.crossnet import VectorCrossNet
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Fields, Tables, field_widths, key_widths
from fieldcut.models.field_layers import FieldDropout, FieldTower
from fieldcut.models.layers import Logit


class CrossAndDeep(ClickModel):
    """A cross network and a perceptron side by side."""

    def __init__(self, cross: nn.Module, fields: Fields, hidden: Sequence[int], dropout: float) -> None:
        super().__init__()
        width = sum(width for _, width in fields)
        self.dropout, self.cross, self.tower = FieldDropout(fields, dropout), cross, FieldTower(fields, hidden, dropout)
        self.cross_logit, self.logit = Logit(width), Logit(self.tower.width)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        x = self.dropout(pooled.values())
        return self.cross_logit(self.cross(x)) + self.logit(self.tower(x))


class DCN(CrossAndDeep):
    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float, cross_layers: int) -> None:
        width = sum(key_widths(tables))
        super().__init__(_Cross(width, cross_layers), field_widths(tables), hidden, dropout)


class _Cross(VectorCrossNet):
    """TorchRec's cross network, whose own `forward` takes a matrix product per row and fails in bf16 on a CPU."""

    # Each layer multiplies by a sum over all columns, which at full size swamps the perceptron.
    GAIN = 0.2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first = x = x * self.GAIN
        for weight, bias in zip(self.kernels, self.bias, strict=True):
            x = torch.addcmul(x + bias[:, 0].to(x.dtype), first, x @ weight)
        return x
