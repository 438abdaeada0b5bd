"""Encoded windows to batches of item ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from fieldcut.pipeline.data.fields.lists import as_lists
from fieldcut.pipeline.data.sources.values import Array, plain
from fieldcut.pipeline.data.stream.lanes import FIXED_ORDER, Lanes


@dataclass(frozen=True)
class Seen:
    """Pairs of a row and an item."""

    rows: torch.Tensor
    items: torch.Tensor

    @classmethod
    def of(cls, lists: pa.Array, device: torch.device) -> "Seen":
        lengths, items = as_lists(lists)
        return cls(ids_on(np.repeat(np.arange(len(lengths)), lengths), device), ids_on(items.to_numpy(), device))


@dataclass(frozen=True)
class WindowBatch:
    """`history` is [rows, n]. `capacity` is the most rows that any rank has. `numbers` are the rows' own."""

    history: torch.Tensor
    targets: torch.Tensor
    negatives: torch.Tensor
    seen: Seen
    capacity: int
    numbers: Array


def ids_on(ids: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.int64)).to(device, non_blocking=True)


def window_batches(
    lanes: Lanes,
    extras: Sequence[str],
    batch_size: int,
    device: torch.device,
    seed: tuple[int, ...] = FIXED_ORDER,
    stop: int | None = None,
    skipped: int = 0,
) -> Iterator[WindowBatch]:
    """`extras` are `seen` and `negatives`, which are empty unless asked for. `batch_size` is global."""
    for window in lanes.windows(["history", "target", *extras], batch_size, seed, stop, skipped):
        rows = window.rows
        history, targets = ids_on(_matrix(rows["history"]), device), ids_on(rows["target"].to_numpy(), device)
        negatives = ids_on(_matrix(rows["negatives"]), device) if "negatives" in extras else history[:, :0]
        seen = plain(rows["seen"]) if "seen" in extras else pa.nulls(len(rows), pa.list_(pa.int32()))
        for start, end, capacity in zip(window.bounds[:-1], window.bounds[1:], window.capacities, strict=True):
            part = slice(start, end)
            seen_part = Seen.of(seen[part], device)
            yield WindowBatch(
                history[part], targets[part], negatives[part], seen_part, int(capacity), window.numbers[part]
            )


def _matrix(lists: pa.ChunkedArray) -> Array:
    return plain(lists).flatten().to_numpy().reshape(-1, lists.type.list_size)
