"""Sort any number of rows into buckets that each fit in memory, and share the buckets among the ranks."""

import itertools
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.runtime.world import World

# The rows of a bucket, and the bytes that a rank keeps in memory before it turns to the disk.
BUCKET_ROWS, _HELD_BYTES = 2**19, 2**25


def bucket_count(rows: int) -> int:
    """How many buckets that many rows need. It does not depend on the ranks, so neither does what a bucket holds."""
    return -(-rows // BUCKET_ROWS)


class Spool:
    """A store by key for what may not fit in memory.

    This rank's values, any number under each key. If they are many, they lie in a nameless file in `scratch`.
    """

    def __init__(self, scratch: Path) -> None:
        scratch.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=str(scratch))  # noqa: SIM115
        self._starts: dict[int, list[int]] = defaultdict(list)

    def put(self, key: int, value: Any) -> None:
        self._starts[key].append(self._file.seek(0, 2))
        pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)

    def get(self, key: int) -> Iterator[Any]:
        for start in self._starts.get(key, ()):
            self._file.seek(start)
            yield pickle.load(self._file)

    def keys(self) -> list[int]:
        return sorted(self._starts)


class Buckets:
    """Rows sorted into buckets.

    `chunks` are this rank's tables, each with a bucket for every row. Bucket b goes to rank b % the ranks.
    """

    def __init__(self, chunks: Iterable[tuple[pa.Table, np.ndarray]], scratch: Path, world: World) -> None:
        self._spool = Spool(scratch)
        for arrived in world.deliver(_by_rank(rows, buckets, world.size) for rows, buckets in chunks):
            for bucket, data in arrived:
                self._spool.put(bucket, data)

    def keys(self) -> list[int]:
        """The numbers of this rank's buckets that hold any row."""
        return self._spool.keys()

    def read(self, bucket: int) -> list[pa.Table]:
        """A bucket's rows, as a table for each chunk that had rows for it."""
        return [pa.ipc.open_stream(data).read_all() for data in self._spool.get(bucket)]


def _by_rank(rows: pa.Table, buckets: np.ndarray, ranks: int) -> dict[int, list[tuple[int, bytes]]]:
    order, found = np.argsort(buckets, kind="stable"), defaultdict(list)
    present, starts = np.unique(buckets[order], return_index=True)
    rows = rows.take(order)
    for bucket, (start, stop) in zip(present.tolist(), itertools.pairwise([*starts, len(rows)]), strict=True):
        # A pickled slice would hold all of its parent's rows.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows[start:stop])
        found[bucket % ranks].append((bucket, sink.getvalue().to_pybytes()))
    return found
