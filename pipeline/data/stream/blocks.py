"""Encoded rows as a few tensors, so that shuffling and cutting them takes no work per column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from fieldcut.pipeline.data.sources.values import Array, plain


class Channels:
    """Where each column lies in a block's `values`. A pair or a list of fixed size takes several channels.

    A ragged list has its lengths there. Those come last, in the order of a row's items.
    """

    def __init__(self, types: Mapping[str, pa.DataType]) -> None:
        self.types, self.ragged = dict(types), [name for name, kind in types.items() if pa.types.is_large_list(kind)]
        self.of: dict[str, range] = {}
        self.count = 0
        for name in sorted(types, key=self.ragged.__contains__):
            width = 2 if types[name] == pa.int64() else getattr(types[name], "list_size", 1)
            self.of[name], self.count = range(self.count, self.count + width), self.count + width
        self.first_length = self.count - len(self.ragged)


@dataclass(frozen=True)
class Block:
    """Encoded rows as tensors.

    `values` is [channels, rows], and `items` [2, items]: the ids and weights of the ragged lists, row by row.

    Both are int32, with floats as their bits. Row i has the items from offsets[i] to offsets[i + 1], and its place in
    storage is numbers[i]. `offsets` stay on the host, so that nothing waits for the device.
    """

    values: torch.Tensor
    numbers: torch.Tensor
    items: torch.Tensor
    offsets: Array

    @classmethod
    def decode(cls, rows: pa.Table, channels: Channels, number: int, pinned: bool) -> "Block":
        values = torch.empty(channels.count, len(rows), dtype=torch.int32, pin_memory=pinned)
        target, rest = values.numpy(), dict(channels.types)
        for kind in (pa.int32(), pa.float32()):
            if names := [name for name, own in channels.types.items() if own == kind]:
                # One call for them all, which lets other threads run.
                matrix = rows.select(names).combine_chunks().to_batches()[0].to_tensor(row_major=False).to_numpy()
                target[[channels.of[name][0] for name in names]] = matrix.T.view(np.int32)
                rest = {name: own for name, own in rest.items() if own != kind}
        for name, kind in rest.items():
            column, own = plain(rows[name]), channels.of[name]
            flat = (
                column.value_lengths() if name in channels.ragged else column.flatten() if kind.num_fields else column
            )
            flat = flat.to_numpy().view(np.int32) if kind == pa.int64() else flat.to_numpy()
            target[own.start : own.stop] = flat.reshape(len(rows), -1).T
        offsets = np.r_[0, np.cumsum(target[channels.first_length :].sum(0, np.int64))]
        items, starts = torch.zeros(2, offsets[-1], dtype=torch.int32, pin_memory=pinned), offsets[:-1].copy()
        for name, lengths in zip(channels.ragged, target[channels.first_length :], strict=True):
            flat = plain(rows[name]).flatten()
            places = np.arange(len(flat)) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
            for half, part in zip(items.numpy(), flat.flatten() if flat.type.num_fields else [flat], strict=False):
                half[places] = part.to_numpy().view(np.int32)
            starts += lengths
        numbers = torch.empty(len(rows), dtype=torch.int64, pin_memory=pinned)
        numbers.numpy()[:] = np.arange(number, number + len(rows))
        return cls(values, numbers, items, offsets)

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        values, numbers, items = (
            torch.cat([getattr(b, name) for b in blocks], -1) for name in ("values", "numbers", "items")
        )
        sizes = (
            np.concatenate([np.diff(block.offsets) for block in blocks])
            if items.numel()
            else np.zeros(len(numbers), int)
        )
        return cls(values, numbers, items, np.r_[0, np.cumsum(sizes)])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device) -> "Block":
        values, numbers, items = (
            each.to(device, non_blocking=True) for each in (self.values, self.numbers, self.items)
        )
        return Block(values, numbers, items, self.offsets)

    def part(self, start: int, stop: int) -> "Block":
        offsets = self.offsets[start : stop + 1]
        items = self.items[:, offsets[0] : offsets[-1]]
        return Block(self.values[:, start:stop], self.numbers[start:stop], items, offsets - offsets[0])

    def shuffled(self, order: torch.Tensor) -> "Block":
        """The rows in another `order`, which is on the host."""
        index, items, offsets = order.to(self.values.device, non_blocking=True), self.items, self.offsets
        if items.numel():
            starts, sizes = offsets[:-1][order.numpy()], np.diff(offsets)[order.numpy()]
            items, offsets = columns(items, runs(starts, sizes, items.device)), np.r_[0, np.cumsum(sizes)]
        return Block(columns(self.values, index), self.numbers[index], items, offsets)


def columns(matrix: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """matrix[:, index] of int32. A CPU has a quick way only for floats, and moving them changes no bit."""
    return matrix.view(torch.float32).index_select(1, index).view(torch.int32)


def runs(starts: Array, sizes: Array, device: torch.device) -> torch.Tensor:
    """The numbers from each start on, as many as its size, end to end."""
    total = int(sizes.sum())
    shifts, repeats = torch.from_numpy(np.stack([starts - (np.cumsum(sizes) - sizes), sizes])).to(device)
    return torch.arange(total, device=device) + shifts.repeat_interleave(repeats, output_size=total)
