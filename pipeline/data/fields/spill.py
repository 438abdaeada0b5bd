"""Group rows by a hash in bounded memory: write runs sorted by it, then read one range of hashes at a time."""

import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.data.sources.hashing import hash_text
from fieldcut.pipeline.data.sources.values import plain


def write_run(rows: pa.Table, key: str, scratch: Path) -> tuple[Path, int]:
    """Write rows to disk in the order of their key's hash.

    `key` is a column of text. Returns the run and its number of rows.
    """
    hashes = (hash_text(plain(rows[key])) >> 32).astype(np.uint32)
    run = rows.append_column("hash", pa.array(hashes)).take(np.argsort(hashes)).combine_chunks()
    path = scratch / uuid.uuid4().hex
    with pa.ipc.new_file(str(path), run.schema) as writer:
        writer.write_table(run)
    return path, len(run)


def read_range(path: Path, index: int, ranges: int) -> pa.Table:
    with pa.memory_map(str(path)) as mapped:
        run = pa.ipc.open_file(mapped).read_all()
        hashes = plain(run["hash"]).to_numpy()
        start, stop = (
            np.searchsorted(hashes, np.uint32(2**32 * edge // ranges)) if edge < ranges else len(run)
            for edge in (index, index + 1)
        )
        # A copy, so that the mapped pages can go.
        return run.drop_columns("hash").take(np.arange(start, stop))
