"""Start a pruned model from the full one's weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig


def kept_columns(full: Sequence[EmbeddingBagConfig], pruned: Sequence[EmbeddingBagConfig]) -> list[int] | None:
    """Where each column of the pruned model's pooled output was in the full one's; None if one was not there."""
    starts, end = {}, 0
    for table in full:
        for name in table.feature_names:
            starts[table.name, name], end = (end, table.embedding_dim), end + table.embedding_dim
    columns: list[int] = []
    for table in pruned:
        for name in table.feature_names:
            start, width = starts.get((table.name, name), (0, 0))
            if width < table.embedding_dim:
                return None
            columns += range(start, start + table.embedding_dim)
    return columns


@torch.no_grad()
def carry_dense(
    stored: Mapping[str, torch.Tensor], model: nn.Module, columns: Sequence[int] | None, width: int
) -> list[str]:
    """Copy the tensors that fit. An axis that spanned the `width` pooled columns keeps only `columns`.

    Returns the names of the tensors that keep their fresh values.
    """
    fresh = []
    for name, target in model.state_dict().items():
        source = stored.get(name)
        if source is not None and columns is not None and source.dim() == target.dim():
            for axis, (before, after) in enumerate(zip(source.shape, target.shape, strict=True)):
                if before == width and after == len(columns) != width:
                    source = source.index_select(axis, torch.tensor(columns, device=source.device))
        if source is not None and source.shape == target.shape:
            target.copy_(source)
        else:
            fresh.append(name)
    return fresh
