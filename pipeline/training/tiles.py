"""Parts of named tensors, which can be copied and stored a bounded piece at a time, wherever they lie."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fieldcut.pipeline.runtime.memory import PIECE_BYTES


@dataclass(frozen=True)
class Tile:
    """The part of a tensor of shape `whole` that begins at `corner`. `open` gives its values, to read or to change."""

    name: str
    whole: tuple[int, ...]
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    open: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, name: str, values: torch.Tensor, whole: Sequence[int] = (), corner: Sequence[int] = ()) -> "Tile":
        """A tile of these values. By default it is all of the tensor."""
        shape = tuple(values.shape)
        return cls(name, tuple(whole or shape), tuple(corner or [0] * len(shape)), shape, values.dtype, lambda: values)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def holding(self, values: torch.Tensor) -> "Tile":
        return replace(self, open=lambda: values)

    def pieces(self) -> Iterator["Tile"]:
        """Runs of whole rows."""
        if self.bytes <= PIECE_BYTES:
            yield self
            return
        rows = piece_rows(self.bytes // self.shape[0])
        for start in range(0, self.shape[0], rows):
            yield replace(
                self,
                corner=(self.corner[0] + start, *self.corner[1:]),
                shape=(min(rows, self.shape[0] - start), *self.shape[1:]),
                open=partial(self._rows, start, start + rows),
            )

    def _rows(self, start: int, stop: int) -> torch.Tensor:
        return self.open()[start:stop]


def piece_rows(row_bytes: int) -> int:
    return max(1, PIECE_BYTES // row_bytes)


def tiles_of(name: str, tensor: Any) -> list[Tile]:
    """This rank's parts of a tensor, which may be a `ShardedTensor`."""
    if not hasattr(tensor, "local_shards"):
        return [Tile.of(name, tensor.detach())]
    shards = tensor.local_shards()
    return [Tile.of(name, shard.tensor.detach(), tensor.size(), shard.metadata.shard_offsets) for shard in shards]


def copy_tiles(sources: Sequence[Tile], targets: Sequence[Tile]) -> None:
    for source, target in zip(sources, targets, strict=True):
        for given, taken in zip(source.pieces(), target.pieces(), strict=True):
            taken.open().copy_(given.open())


def room_for(tiles: Sequence[Tile], folder: Path | None) -> list[Tile]:
    """Tiles like these, in host memory. Given a folder, the matrices lie in a nameless file there.

    The file is mapped only while a piece is open, so it takes no memory that the system cannot reclaim.
    """
    if folder is None:
        return [tile.holding(torch.empty(tile.shape, dtype=tile.dtype)) for tile in tiles]
    folder.mkdir(parents=True, exist_ok=True)
    file, end, others = tempfile.TemporaryFile(dir=folder), 0, []  # noqa: SIM115 (It lives as long as the tiles.)

    def mapped(start: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.from_numpy(np.memmap(file, np.float32, "r+", start, shape))

    for tile in tiles:
        if tile.dtype == torch.float32 and len(tile.shape) == 2 and tile.bytes:
            others.append(replace(tile, open=partial(mapped, end, tile.shape)))
            end += tile.bytes
        else:
            others += room_for([tile], None)
    # Writing through a map to a disk that is full would kill the process.
    os.posix_fallocate(file.fileno(), 0, max(end, 1))
    return others
