"""The shuffled order of an epoch, which is the same for any number of ranks.

The stored rows are cut into 64 equal lanes, and position p of an epoch comes from lane p % 64. So every batch draws
evenly on the whole input, however it was sorted. A rank owns neighbouring lanes and reads only those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.pieces import EncodedSplit

_LANES = 64
FIXED_ORDER = (0,)


@dataclass(frozen=True)
class Visit:
    """A lane's part of one row group: `rows` rows from `first` on. `number` is the first one's place in storage."""

    file: int
    group: int
    first: int
    rows: int
    number: int


class Order:
    def __init__(self, split: EncodedSplit, ranks: int) -> None:
        self.lanes = self.lanes_for(ranks)
        self.first_lanes = np.arange(ranks) * len(self.lanes) // ranks
        self._lane_edges = np.r_[0, np.cumsum(self.taken(split.rows))]
        file_rows = np.array([rows for _, rows in split.files])
        file_blocks = -(-file_rows // split.block_rows)
        self._file = np.repeat(np.arange(len(file_rows)), file_blocks)
        self._group = np.arange(file_blocks.sum()) - (np.cumsum(file_blocks) - file_blocks)[self._file]
        file_starts = np.cumsum(file_rows) - file_rows
        self._block_edges = np.r_[file_starts[self._file] + self._group * split.block_rows, split.rows]

    @staticmethod
    def lanes_for(ranks: int) -> Array:
        return np.arange(max(_LANES, ranks))

    def lanes_of(self, rank: int) -> Array:
        return np.split(self.lanes, self.first_lanes[1:])[rank]

    def taken(self, positions: Array | int) -> Array:
        """How many rows each lane has given once an epoch has reached a position."""
        return -((self.lanes - positions) // len(self.lanes))

    def leading(self, stop: int) -> Array:
        """The places in storage of the first `stop` rows of the fixed order, in rising order."""
        counts = self.taken(min(stop, self._lane_edges[-1]))
        return np.concatenate([np.arange(first, first + n) for first, n in zip(self._lane_edges, counts, strict=False)])

    def route(self, lane: int, seed: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, Visit]]:
        """The visits that hold a lane's rows `start` to `stop`, each with the number of the lane's rows before it."""
        first, end = self._lane_edges[lane : lane + 2]
        blocks = np.arange(
            np.searchsorted(self._block_edges, first, "right") - 1, np.searchsorted(self._block_edges, end)
        )
        if seed != FIXED_ORDER and len(blocks) > 1:
            # A file's blocks stay together, which lets the system read ahead.
            random, files = np.random.default_rng([*seed, lane]), self._file[blocks] - self._file[blocks[0]]
            blocks = blocks[np.argsort(random.permutation(files[-1] + 1)[files] + random.random(len(blocks)))]
        before = 0
        for block in blocks.tolist():
            number = int(max(self._block_edges[block], first))
            rows = int(min(self._block_edges[block + 1], end)) - number
            if max(before, start) < min(before + rows, stop):
                yield (
                    before,
                    Visit(
                        int(self._file[block]),
                        int(self._group[block]),
                        number - int(self._block_edges[block]),
                        rows,
                        number,
                    ),
                )
            before += rows
