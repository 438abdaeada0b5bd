"""What the pipeline expects of a click model."""

from collections.abc import Sequence
from typing import ClassVar

from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig

Tables = Sequence[EmbeddingBagConfig]


class ClickModel(nn.Module):
    """Built as `Model(tables, **options)`. Maps a pooled `KeyedTensor`, in the order of the tables, to logits, [rows].

    A model that sets `wide` gets every table twice: the second half of `tables` are their twins, in the same order,
    with one weight per row in the first of four columns.
    """

    wide: ClassVar[bool] = False


def key_widths(tables: Tables) -> list[int]:
    return [table.embedding_dim for table in tables for _ in table.feature_names]
