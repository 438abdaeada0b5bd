"""What the pipeline expects of a click model."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.sparse.jagged_tensor import KeyedTensor

Tables = Sequence[EmbeddingBagConfig]
# The name and the width of each field, in the order of the pooled embeddings.
Fields = Sequence[tuple[str, int]]


class ClickModel(nn.Module):
    """Built as `Model(tables, **options)`. Maps a pooled `KeyedTensor`, in the order of the tables, to logits, [rows].

    A model that sets `wide` gets every table twice: the second half of `tables` are their twins, in the same order,
    with one weight per row in the first of four columns.

    A model that sets `has_heads` is also given `tasks`, their number, and returns [rows, tasks]. Any other is built
    once for each task.
    """

    wide: ClassVar[bool] = False
    has_heads: ClassVar[bool] = False


class OneForEachTask(nn.ModuleList):
    """Models that read the same embeddings: a pooled `KeyedTensor` to [rows, tasks]."""

    def forward(self, pooled: KeyedTensor) -> torch.Tensor:
        return torch.stack([model(pooled).flatten() for model in self], dim=1)


def field_widths(tables: Tables) -> Fields:
    return [(name, table.embedding_dim) for table in tables for name in table.feature_names]


def key_widths(tables: Tables) -> list[int]:
    return [width for _, width in field_widths(tables)]
