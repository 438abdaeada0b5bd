"""Encoded windows to batches of item ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from fieldcut.pipeline.data.fields.lists import as_lists
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.blocks import columns, runs
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.data.stream.order import FIXED_ORDER


@dataclass(frozen=True)
class Pairs:
    """Pairs of a row and an item."""

    rows: torch.Tensor
    items: torch.Tensor

    @classmethod
    def of(cls, lists: pa.Array, device: torch.device) -> "Pairs":
        lengths, items = as_lists(lists)
        return cls(ids_on(np.repeat(np.arange(len(lengths)), lengths), device), ids_on(items.to_numpy(), device))

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs(torch.cat([self.rows, other.rows]), torch.cat([self.items, other.items]))


@dataclass(frozen=True)
class WindowBatch:
    """One step's histories and targets. `history` is [rows, n], with a disliked item's id negative.

    `capacity` is the most rows that any rank has. `numbers` are the rows' own.
    """

    history: torch.Tensor
    targets: torch.Tensor
    negatives: torch.Tensor
    seen: Pairs
    capacity: int
    numbers: Array


def ids_on(ids: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.int64)).to(device, non_blocking=True)


def window_batches(
    lanes: Lanes,
    extras: Sequence[str],
    batch_size: int,
    seed: tuple[int, ...] = FIXED_ORDER,
    stop: int | None = None,
    skipped: int = 0,
) -> Iterator[WindowBatch]:
    """An epoch's batches.

    `extras` are `seen` and `negatives`, which are empty unless asked for. `batch_size` is global.
    """
    for window in lanes.windows(["history", "target", *extras], batch_size, seed, stop, skipped):
        block, (steps, capacity) = window.block, window.index.shape
        values = columns(block.values, window.index.flatten()).T.long().unflatten(0, (steps, capacity))
        of = {name: values[..., own.start : own.stop].contiguous() for name, own in window.channels.of.items()}
        index = window.index.cpu().numpy()
        numbers, sizes = block.numbers[window.index].cpu().numpy(), np.diff(block.offsets)[index] * ("seen" in extras)
        sizes[np.arange(capacity) >= np.array(window.rows)[:, None]] = 0
        ends, device = np.cumsum(sizes.sum(1)).tolist(), values.device
        owners = ids_on(np.repeat(np.tile(np.arange(capacity), steps), sizes.ravel()), device)
        items = block.items[0][runs(block.offsets[index].ravel(), sizes.ravel(), device)].long()
        negatives = of["negatives"] if "negatives" in extras else values[..., :0]
        for step, (rows, first, end) in enumerate(zip(window.rows, [0, *ends], ends, strict=False)):
            seen = Pairs(owners[first:end], items[first:end])
            yield WindowBatch(
                of["history"][step, :rows],
                of["target"][step, :rows, 0],
                negatives[step, :rows],
                seen,
                capacity,
                numbers[step, :rows],
            )
