"""A multilayer perceptron over the joined embeddings, as in AutoField (Wang et al., WWW 2022)."""

from collections.abc import Sequence

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.layers import Dropout, Logit, Tower


class MLP(nn.Module):
    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        hidden: Sequence[int],
        dropout: float,
        input_dropout: bool,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        width = sum(table.embedding_dim * len(table.feature_names) for table in tables)
        self.dropout = Dropout(dropout if input_dropout else 0)
        self.tower = Tower(width, hidden, dropout, batch_norm)
        self.logit = Logit(self.tower.width)

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        """Pooled embeddings, [rows, sum of widths] in the order of the tables, to logits, [rows]."""
        return self.logit(self.tower(self.dropout(pooled.values())))
