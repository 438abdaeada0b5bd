"""How often each item was followed by each other one. What a history's items lead to is added to their scores."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from fieldcut.pipeline.data.fields.vocabulary import NULL_ID
from fieldcut.pipeline.data.sources.values import Array, plain
from fieldcut.pipeline.sequences.batches import Pairs

# The followers that an item keeps: in the end, and while rows are still being counted.
MOST_FOLLOWERS, _CANDIDATES = 256, 1024
# A follower counts by a power of its distance, and each older item of a history counts for a share of the next.
_REACH, _POWER, _DECAY = 10, -0.5, 0.6
_PENDING_PAIRS = 2**23


@dataclass(frozen=True)
class PairCounts:
    """How often each item followed each other one.

    `pairs` are in rising order, each an item's id times 2^32 plus its follower's. `strengths` are log(1 + count).
    """

    pairs: torch.Tensor
    strengths: torch.Tensor

    @classmethod
    def of(cls, windows: Iterable[pa.Table], device: torch.device) -> "PairCounts":
        """Count the pairs from training rows, each a `history` and its `target`."""
        parts = [(np.zeros(1, np.int64), np.zeros(1))]
        for rows in windows:
            history = np.abs(plain(rows["history"]).flatten().to_numpy().reshape(len(rows), -1)[:, -_REACH:])
            owners, places = np.nonzero(history != NULL_ID)
            pairs = history[owners, places].astype(np.int64) << 32 | rows["target"].to_numpy()[owners]
            parts.append((pairs, (history.shape[1] - places) ** _POWER))
            if sum(len(each) for each, _ in parts[1:]) > max(_PENDING_PAIRS, len(parts[0][0])):
                parts = [_commonest(parts, _CANDIDATES)]
        pairs, counts = _commonest(parts, MOST_FOLLOWERS)
        return cls(torch.from_numpy(pairs).to(device), torch.from_numpy(np.log1p(counts)).to(device, torch.float32))

    def toward(self, history: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        """[rows, n, candidates]: what each item of a history adds to each of the row's own `items`."""
        wanted = history.abs()[:, :, None] << 32 | items[:, None]
        nearest = torch.searchsorted(self.pairs, wanted).clamp_(max=len(self.pairs) - 1)
        return self.strengths[nearest] * (self.pairs[nearest] == wanted) * _recency(history)[:, None]

    def followers(self, history: torch.Tensor) -> tuple[Pairs, torch.Tensor]:
        """The same for the whole catalogue: the rows and items that gain, and how much. A pair may come again."""
        ids, n = history.abs().flatten(), history.shape[1]
        firsts, stops = (torch.searchsorted(self.pairs, (ids + more) << 32) for more in (0, 1))
        slots = torch.repeat_interleave(sizes := stops - firsts)
        places = torch.arange(len(slots), device=ids.device) + (firsts - sizes.cumsum(0) + sizes)[slots]
        return Pairs(slots // n, self.pairs[places] & 0xFFFFFFFF), self.strengths[places] * _recency(history)[slots % n]


def _recency(history: torch.Tensor) -> torch.Tensor:
    return (1 - _DECAY) * _DECAY ** torch.arange(history.shape[1] - 1, -1, -1, device=history.device)


def _commonest(parts: list[tuple[Array, Array]], most: int) -> tuple[Array, Array]:
    """Each distinct pair with its summed count, for no more than `most` followers of any item."""
    pairs, places = np.unique(np.concatenate([each for each, _ in parts]), return_inverse=True)
    counts, items = np.bincount(places, np.concatenate([each for _, each in parts])), pairs >> 32
    order = np.lexsort((-counts, items))
    kept = np.sort(order[np.arange(len(order)) - np.searchsorted(items, items) < most])
    return pairs[kept], counts[kept]
