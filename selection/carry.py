"""Start a pruned model from the full one's weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig

from fieldcut import FieldcutError
from fieldcut.selection.shards import Shard, find_collection, local_shards, tables_of


@torch.no_grad()
def carry_tables(full: nn.Module, pruned: nn.Module) -> None:
    """Copy each of the pruned model's tables from the full one. Either may be sharded; then every rank must call."""
    sources = tables_of(find_collection(full))
    for name, table in tables_of(find_collection(pruned)).items():
        if name not in sources:
            raise FieldcutError(f"The full model has no table '{name}'. Build the pruned one from its cut.")
        for source in _every_shard(name, sources[name]):
            for shard in local_shards(name, table):
                shard.copy_from(source)


def _every_shard(name: str, table: Any) -> Iterator[Shard]:
    """On every rank, one at a time."""
    own = local_shards(name, table)
    if own and own[0].replicated:
        yield own[0]
        return
    held, on_gpu = {(shard.first_row, shard.first_column): shard.weights for shard in own}, dist.get_backend() == "nccl"
    for place in table.metadata().shards_metadata:
        row, column = place.shard_offsets
        weights = torch.empty(place.shard_sizes, device="cuda" if on_gpu else "cpu")
        if (row, column) in held:
            weights.copy_(held[row, column])
        dist.broadcast(weights, place.placement.rank())
        yield Shard(name, row, column, weights)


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
