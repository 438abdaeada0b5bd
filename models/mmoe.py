"""A multi-gate mixture of experts (Ma et al., KDD 2018): each task mixes the same experts in its own way."""

from collections.abc import Sequence

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.click_model import ClickModel, Tables, field_widths, key_widths
from fieldcut.models.field_layers import FieldDropout, FieldLinear, FieldTower
from fieldcut.models.layers import Logit, Tower


class MMoE(ClickModel):
    has_heads = True

    def __init__(
        self, tables: Tables, tasks: int, hidden: Sequence[int], dropout: float, experts: int, tower: Sequence[int]
    ) -> None:
        super().__init__()
        fields, width = field_widths(tables), sum(key_widths(tables))
        self.dropout = FieldDropout(fields, dropout)
        self.experts = nn.ModuleList(FieldTower(fields, hidden, dropout) for _ in range(experts))
        self.gates = FieldLinear(fields, tasks * experts)
        towers = [Tower([width, *hidden][-1], tower, dropout) for _ in range(tasks)]
        self.heads = nn.ModuleList(nn.Sequential(each, Logit(each.width)) for each in towers)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        x = self.dropout(pooled.values())
        outputs = torch.stack([expert(x) for expert in self.experts], dim=1)
        shares = self.gates(x).unflatten(1, (len(self.heads), -1)).softmax(2).to(outputs.dtype)
        mixed = ((outputs * share.unsqueeze(2)).sum(1) for share in shares.unbind(1))
        return torch.stack([head(own) for head, own in zip(self.heads, mixed, strict=True)], dim=1)
