"""Start a pruned model from the full one's weights."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig

from fieldcut import FieldcutError
from fieldcut.selection.model_tables import collections_of
from fieldcut.selection.shards import Shard, local_shards, tables_of

_PIECE_VALUES = 2**22


@torch.no_grad()
def carry_tables(full: nn.Module, pruned: nn.Module) -> None:
    """Copy each of the pruned model's tables from the full one. Either may be sharded; then every rank must call."""
    sources = _tables(full)
    for (path, name), table in _tables(pruned).items():
        namesakes = {at: source for (at, own), source in sources.items() if own == name}
        if path not in namesakes and len(namesakes) != 1:
            raise FieldcutError(f"The full model has no table '{name}' at '{path}'. Build the pruned one from its cut.")
        source, targets = namesakes.get(path, next(iter(namesakes.values()))), local_shards(name, table)
        if hasattr(source, "local_shards"):
            _send_overlaps(name, source, table, targets)
        else:
            for target in targets:
                target.copy_from(local_shards(name, source)[0])


def _tables(model: nn.Module) -> dict[tuple[str, str], Any]:
    return {
        (path, name): table for path, each in collections_of(model).items() for name, table in tables_of(each).items()
    }


def _send_overlaps(name: str, source: Any, table: Any, targets: Sequence[Shard]) -> None:
    """Copy one table between two shardings.

    Each rank gets only what its own shards of `table` need, in bounded pieces. All go through them in one order.
    """
    rank, device = dist.get_rank(), "cuda" if dist.get_backend() == "nccl" else "cpu"
    held = local_shards(name, source)
    for (sender, given), (receiver, wanted) in itertools.product(_places(source), _places(table)):
        rows, columns = (range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(given, wanted, strict=True))
        if not columns or rank not in (sender, receiver):
            continue
        for first in rows[:: (step := max(1, _PIECE_VALUES // len(columns)))]:
            piece = Shard(
                name, first, columns.start, torch.empty(min(step, rows.stop - first), len(columns), device=device)
            )
            for shard in held if rank == sender else ():
                piece.copy_from(shard)
            if sender != receiver:
                dist.send(piece.weights, receiver) if rank == sender else dist.recv(piece.weights, sender)
            for target in targets if rank == receiver else ():
                target.copy_from(piece)


def _places(table: Any) -> list[tuple[int, list[range]]]:
    """Each shard's rank, with its rows and columns. Every rank holds all of a table that is not sharded."""
    if not hasattr(table, "local_shards"):
        return [(rank, [range(size) for size in table.shape]) for rank in range(dist.get_world_size())]
    return [
        (
            shard.placement.rank(),
            [range(at, at + size) for at, size in zip(shard.shard_offsets, shard.shard_sizes, strict=True)],
        )
        for shard in table.metadata().shards_metadata
    ]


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
