"""Stream encoded rows in a shuffled order that is the same for any number of ranks.

The stored rows are cut into 64 equal lanes, and position p of an epoch comes from lane p % 64. So every batch draws
evenly on the whole input, however it was sorted. A rank owns neighbouring lanes and reads only those.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.pieces import EncodedSplit

_LANES, _SCORED_WINDOW = 64, 2**15
FIXED_ORDER = (0,)


@dataclass(frozen=True)
class Window:
    """This rank's rows for a run of steps, in step order. `numbers` are the rows' places in storage.

    Step i has the rows from bounds[i] to bounds[i + 1]. The rank with the most rows has capacities[i].
    """

    rows: pa.Table
    numbers: Array
    bounds: Array
    capacities: Array


class Lanes:
    def __init__(self, folder: Location, split: EncodedSplit, rank: int, ranks: int) -> None:
        self._folder, self._split = folder, split
        self._lanes = np.arange(max(_LANES, ranks))
        self._first_lanes = np.arange(ranks) * len(self._lanes) // ranks
        self._rank, self._own = rank, np.split(self._lanes, self._first_lanes[1:])[rank].tolist()
        self._lane_edges = np.r_[0, np.cumsum(self._taken(split.rows))]
        file_rows = np.array([rows for _, rows in split.files])
        file_blocks = -(-file_rows // split.block_rows)
        self._block_file = np.repeat(np.arange(len(file_rows)), file_blocks)
        self._block_group = np.arange(file_blocks.sum()) - (np.cumsum(file_blocks) - file_blocks)[self._block_file]
        file_starts = np.cumsum(file_rows) - file_rows
        self._block_edges = np.r_[file_starts[self._block_file] + self._block_group * split.block_rows, split.rows]

    def windows(
        self,
        columns: Sequence[str],
        batch_size: int,
        seed: Sequence[int] = FIXED_ORDER,
        stop: int | None = None,
        skipped: int = 0,
    ) -> Iterator[Window]:
        """The first `stop` positions of the order that `seed` gives, without the first `skipped` steps.

        The next window is read in the background.
        """
        stop = min(stop or self._split.rows, self._split.rows)
        # An order that is only scored needs no wide shuffle, so it is read in smaller windows.
        rows = len(self._lanes) * self._split.block_rows if seed != FIXED_ORDER else _SCORED_WINDOW
        size = max(1, rows // batch_size) * batch_size
        routes = {lane: self._route(lane, seed) for lane in self._own}
        # A parsed footer takes megabytes, so few stay open.
        open_file = functools.lru_cache(2)(self._open)

        # A block that one window ends in is the one that the next begins with.
        @functools.lru_cache(2 * len(self._own) + 2)
        def read(block: int) -> pa.Table:
            file, group = int(self._block_file[block]), int(self._block_group[block])
            with self._reading(file):
                return open_file(file).read_row_group(group, columns, use_threads=False)

        def window(start: int) -> Window:
            edges = np.r_[np.arange(start, min(start + size, stop), batch_size), min(start + size, stop)]
            taken = self._taken(edges[:, None])
            tables, numbers, steps = [], [], []
            for lane, route in routes.items():
                for block, first, count in self._stretch(route, taken[0, lane], taken[-1, lane]):
                    tables.append(read(block).slice(first - self._block_edges[block], count))
                    numbers.append(np.arange(first, first + count))
                step_of_row = np.repeat(np.arange(len(edges) - 1, dtype=np.int32), np.diff(taken[:, lane]))
                steps.append(np.random.default_rng([*seed, lane, start]).permutation(step_of_row))
            order = np.argsort(np.concatenate(steps), kind="stable")
            per_rank = np.add.reduceat(np.diff(taken, axis=0), self._first_lanes, axis=1)
            passed = max(0, skipped - start // batch_size)
            return Window(
                pa.concat_tables(tables or [read(0)]).take(order),
                np.concatenate(numbers or [order])[order],
                np.r_[0, np.cumsum(per_rank[:, self._rank])][passed:],
                per_rank.max(axis=1)[passed:],
            )

        with ThreadPoolExecutor(1) as reader:
            first = skipped * batch_size // size * size
            coming = reader.submit(window, first)
            for start in range(first + size, stop, size):
                ready, coming = coming.result(), reader.submit(window, start)
                yield ready
            yield coming.result()

    def _taken(self, positions: Array | int) -> Array:
        """How many rows each lane has given once an epoch has reached a position."""
        return -((self._lanes - positions) // len(self._lanes))

    def _route(self, lane: int, seed: Sequence[int]) -> tuple[Array, Array, Array]:
        """The lane's blocks in the order that it visits them, each with its first row and its rows in the lane."""
        start, stop = self._lane_edges[lane : lane + 2]
        blocks = np.arange(
            np.searchsorted(self._block_edges, start, "right") - 1, np.searchsorted(self._block_edges, stop)
        )
        random = np.random.default_rng([*seed, lane])
        # A file's blocks stay together, which lets the system read ahead.
        files, file_of_block = np.unique(self._block_file[blocks], return_inverse=True)
        blocks = blocks[np.argsort(random.permutation(len(files))[file_of_block] + random.random(len(blocks)))]
        firsts = np.maximum(self._block_edges[blocks], start)
        return blocks, firsts, np.minimum(self._block_edges[blocks + 1], stop) - firsts

    @staticmethod
    def _stretch(route: tuple[Array, Array, Array], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The part of a route from its row `start` to its row `stop`."""
        blocks, firsts, counts = route
        ends = np.cumsum(counts)
        skipped = (start - (ends - counts)).clip(0)
        used = counts - skipped - (ends - stop).clip(0)
        return zip(*(column[used > 0].tolist() for column in (blocks, firsts + skipped, used)), strict=True)

    def _open(self, file: int) -> pq.ParquetFile:
        stream = (self._folder / self._split.files[file][0]).open()
        return pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)

    @contextmanager
    def _reading(self, file: int) -> Iterator[None]:
        location = self._folder / self._split.files[file][0]
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise FieldcutError(
                f"Cannot read the encoded file {location}: {error} Run `fieldcut cache clear`, or prepare it again."
            ) from None
