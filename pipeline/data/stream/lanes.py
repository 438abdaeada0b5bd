"""Stream a split's encoded rows to the device, in windows of many steps.

Threads decode whole row groups into pinned memory. The device shuffles them, and keeps them if they all fit.
"""

import functools
import heapq
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
import torch

from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.blocks import Block, Channels, runs
from fieldcut.pipeline.data.stream.order import FIXED_ORDER, Order, Visit
from fieldcut.pipeline.data.stream.pieces import EncodedSplit, reading_encoded
from fieldcut.pipeline.runtime.world import World

# The numbers in a window, and the row groups that are read ahead for each thread. A CPU's should stay in its cache.
_WINDOW_CELLS, _AHEAD = {"cpu": 2**20, "cuda": 2**25}, {"cpu": 2, "cuda": 8}
# Joining and picking rows, ids as int64 with their weights and lengths, and the window before.
_WINDOW_COPIES = 12


@dataclass(frozen=True)
class Window:
    """This rank's rows for a run of steps. Step i has rows[i] of them, whose places in `block` begin index[i].

    `index` is [steps, capacity], where the capacity is the most rows that any rank has. The rest are fillers.
    """

    block: Block
    channels: Channels
    index: torch.Tensor
    rows: list[int]


class Lanes:
    """Reads one split in a shuffled order.

    If this rank's share of the `columns` takes no more than `room` bytes, it stays on the device once it is read.
    """

    def __init__(self, folder: Location, split: EncodedSplit, columns: Sequence[str], world: World, room: int) -> None:
        self._folder, self._split, self._world, self.device = folder, split, world, world.device
        self.order = Order(split, world.size)
        self._own = self.order.lanes_of(world.rank)
        # A lane stays within a file for several row groups, and parsing its footer takes as long as reading one.
        self._open = functools.lru_cache(2 * len(self._own))(self._open_file)
        reader, _ = self._open(next((visit.file for _, visit in self.order.route(self._own[0], FIXED_ORDER, 0, 1)), 0))
        self.channels = Channels({name: reader.schema_arrow.field(name).type for name in columns})
        group = reader.metadata.row_group(0)
        self._cells = max(group.total_byte_size // (4 * group.num_rows), self.channels.count) + 2
        fits = 4 * self._cells * split.rows // world.size <= room
        self._resident: dict[tuple[int, int], Block] | None = {} if fits else None

    @staticmethod
    def held_bytes(
        splits: Sequence[EncodedSplit], row_bytes: int, ranks: int, device_type: str, threads: int
    ) -> tuple[int, int]:
        """The most that a rank holds while it reads these splits in turns: on its device, and on the way there."""
        lanes, blocks, on_the_way = len(Order.lanes_for(ranks)), 0, 0
        for split in splits:
            blocks += -(-lanes // ranks) * min(split.block_rows, -(-split.rows // lanes)) * row_bytes
            on_the_way += (_AHEAD[device_type] + 2) * threads * min(split.block_rows, split.rows) * row_bytes
        window = min(4 * _WINDOW_CELLS[device_type], max(split.rows for split in splits) * row_bytes // ranks)
        return blocks + _WINDOW_COPIES * window, on_the_way

    def windows(
        self,
        columns: Sequence[str],
        batch_size: int,
        seed: Sequence[int] = FIXED_ORDER,
        stop: int | None = None,
        skipped: int = 0,
    ) -> Iterator[Window]:
        """The first `stop` positions of the order that `seed` gives, without the first `skipped` steps."""
        channels = (
            self.channels if self._resident is not None else Channels({n: self.channels.types[n] for n in columns})
        )
        start, stop = skipped * batch_size, min(stop or self._split.rows, self._split.rows)
        cells = self._cells - self.channels.count + channels.count
        size = max(1, _WINDOW_CELLS[self.device.type] * self._world.size // cells // batch_size) * batch_size
        # A short last step has a window of its own, since it has another capacity.
        edges = np.unique([*range(start, stop, size), max(start, stop - stop % batch_size), stop])
        reached = self.order.taken(edges[:, None])
        visits = heapq.merge(*(self._timed_route(lane, seed, reached[:, lane]) for lane in self._own.tolist()))
        held: dict[int, tuple[int, Block]] = {}
        # A new thread starts on the first GPU, and pinning memory there would give every rank a context on it.
        on_device = (
            functools.partial(torch.cuda.set_device, self.device.index or 0) if self.device.type == "cuda" else None
        )
        with ThreadPoolExecutor(torch.get_num_threads(), initializer=on_device) as pool:
            blocks = self._blocks((visit for *_, visit in visits), channels, seed, pool)
            passed = {
                lane: next(self.order.route(lane, seed, *reached[[0, -1], lane]), (0, None))[0]
                for lane in self._own.tolist()
            }
            for (first, last), (before, after) in zip(
                itertools.pairwise(edges), itertools.pairwise(reached.tolist()), strict=True
            ):
                parts = []
                for lane in self._own.tolist():
                    place = before[lane]
                    while place < after[lane]:
                        if place >= passed[lane]:
                            held[lane] = passed[lane], (block := next(blocks))
                            passed[lane] += len(block)
                        begins, block = held[lane]
                        parts.append(block.part(place - begins, min(after[lane], passed[lane]) - begins))
                        place += len(parts[-1])
                yield self._window(parts, channels, np.r_[first:last:batch_size, last])

    def _timed_route(self, lane: int, seed: Sequence[int], reached: Array) -> Iterator[tuple[int, int, int, Visit]]:
        """A lane's visits, each after the window that first needs it and the lane, so that lanes merge by need."""
        for before, visit in self.order.route(lane, seed, reached[0], reached[-1]):
            yield int(np.searchsorted(reached, max(before, reached[0]), "right")), lane, before, visit

    def _blocks(
        self, visits: Iterable[Visit], channels: Channels, seed: Sequence[int], pool: ThreadPoolExecutor
    ) -> Iterator[Block]:
        """Each visit's rows, shuffled, on the device."""
        pinned, resident = self.device.type == "cuda", {} if self._resident is None else self._resident
        coming: deque[tuple[Visit, Future[Block] | None, Future[torch.Tensor] | None]] = deque()
        reading: dict[tuple[int, int], Future[Block]] = {}

        def shuffle(visit: Visit) -> torch.Tensor:
            order = torch.from_numpy(np.random.default_rng([*seed, visit.number]).permutation(visit.rows))
            return order.pin_memory() if pinned else order

        visits, ahead = iter(visits), _AHEAD[self.device.type] * torch.get_num_threads()
        while True:
            for visit in itertools.islice(visits, ahead - len(coming)):
                key = visit.file, visit.group
                if key not in resident and key not in reading:
                    reading[key] = pool.submit(self._decode, visit, channels, pinned)
                coming.append((visit, reading.get(key), None if seed == FIXED_ORDER else pool.submit(shuffle, visit)))
            if not coming:
                return
            visit, read, order = coming.popleft()
            key = visit.file, visit.group
            block = resident[key] if read is None or key in resident else read.result().to(self.device)
            reading.pop(key, None)
            if self._resident is not None:
                resident[key] = block
            block = block.part(visit.first, visit.first + visit.rows)
            yield block.shuffled(order.result()) if order else block

    def _window(self, parts: list[Block], channels: Channels, edges: Array) -> Window:
        taken = self.order.taken(edges[:, None])
        sizes, own = np.diff(taken, axis=0), taken[:, self._own] - taken[0, self._own]
        of_ranks = np.add.reduceat(sizes, self.order.first_lanes, axis=1)
        rows, capacity = of_ranks[:, self._world.rank], int(of_ranks.max())
        if not parts:
            nothing = torch.zeros(channels.count, 1, dtype=torch.int32)
            block = Block(nothing, nothing[0].long(), torch.zeros(2, 0, dtype=torch.int32), np.zeros(2, int)).to(
                self.device
            )
            return Window(block, channels, block.numbers.expand(len(rows), capacity), rows.tolist())
        places = runs((np.cumsum(own[-1]) - own[-1] + own[:-1]).ravel(), sizes[:, self._own].ravel(), self.device)
        if rows.min() < capacity:
            places = places[
                runs(np.cumsum(rows) - rows, np.full(len(rows), capacity), self.device).clamp(max=len(places) - 1)
            ]
        return Window(Block.joined(parts), channels, places.view(len(rows), capacity), rows.tolist())

    def _open_file(self, file: int) -> tuple[pq.ParquetFile, threading.Lock]:
        with self._reading(file) as location:
            return pq.ParquetFile(location.open(), pre_buffer=False, page_checksum_verification=True), threading.Lock()

    def _decode(self, visit: Visit, channels: Channels, pinned: bool) -> Block:
        reader, lock = self._open(visit.file)
        with self._reading(visit.file), lock:
            rows = reader.read_row_group(visit.group, list(channels.types), use_threads=False)
        return Block.decode(rows, channels, visit.number - visit.first, pinned)

    def _reading(self, file: int) -> AbstractContextManager[Location]:
        return reading_encoded(self._folder / self._split.files[file][0])
