"""The parts of a table that this rank holds, whether TorchRec has sharded it or not."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Shard:
    """A block of one table's rows and columns. Every rank holds the same shard of a `replicated` table."""

    table: str
    first_row: int
    first_column: int
    weights: torch.Tensor
    replicated: bool = False

    def copy_from(self, other: "Shard") -> None:
        """Copy another shard's values, where the two overlap."""
        self._within(other).copy_(other._within(self))

    def _within(self, other: "Shard") -> torch.Tensor:
        row, column = other.first_row - self.first_row, other.first_column - self.first_column
        rows, columns = other.weights.shape
        return self.weights[max(row, 0) : max(row + rows, 0), max(column, 0) : max(column + columns, 0)]


def tables_of(collection: nn.Module) -> dict[str, Any]:
    """A collection's tables by name, each a `ShardedTensor`, or a tensor if it is whole."""
    return {table_name(key): table for key, table in collection.state_dict().items()}


def table_name(state_key: str) -> str:
    return state_key.partition(".")[2].removesuffix(".weight")


def local_shards(name: str, table: Any) -> list[Shard]:
    if not hasattr(table, "local_shards"):
        return [Shard(name, 0, 0, table.detach(), replicated=True)]
    places = [(shard.metadata.shard_offsets, shard.tensor.detach()) for shard in table.local_shards()]
    return [Shard(name, row, column, weights) for (row, column), weights in places]
