"""Count every value exactly, in bounded memory, with the work shared among ranks.

Partial counts spill to runs sorted by hash. Each range of hashes then goes to one rank, which adds it up. DuckDB, which
counts out of memory too, cannot share the work among machines.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.pipeline.data.fields.spill import read_range, write_run
from fieldcut.pipeline.data.fields.vocabulary import Vocabulary
from fieldcut.pipeline.runtime.world import World

_RUN_ENTRIES = 2**19
_COUNTS = pa.schema([("table", pa.int32()), ("value", pa.large_string()), ("count", pa.int64())])


@dataclass(frozen=True)
class Counted:
    vocabulary: Vocabulary
    distinct: int


def count_values(
    chunks: Iterable[tuple[int, pa.Array, pa.Array]],
    tables: int,
    min_count: int,
    max_size: int,
    scratch: Path,
    world: World,
) -> list[Counted]:
    """Count the values of every table.

    `chunks` hold a table's number, and some of this rank's values with their counts. All ranks get one result.
    """
    runs = list(_spill(chunks, scratch))
    turns = -(-sum(world.gather(sum(entries for _, entries in runs))) // (_RUN_ENTRIES * world.size))
    distinct, common, trimmed_at = np.zeros(tables, np.int64), _COUNTS.empty_table(), _RUN_ENTRIES
    for turn in range(turns):
        ranges = range(turn * world.size, (turn + 1) * world.size)
        own = [[read_range(path, index, turns * world.size) for path, _ in runs] for index in ranges]
        counts = _summed([run for of_rank in world.exchange(own) for run in of_rank])
        distinct += np.bincount(counts["table"].to_numpy(), minlength=tables)
        common = pa.concat_tables([common, counts.filter(pc.field("count") >= min_count)])
        if len(common) > 2 * trimmed_at:
            common = pa.concat_tables(_commonest(common, tables, max_size))
            common, trimmed_at = common.take(np.arange(len(common))), max(len(common), _RUN_ENTRIES)
    of_ranks = world.gather((common, distinct))
    distinct = np.sum([pair[1] for pair in of_ranks], axis=0)
    commonest = _commonest(pa.concat_tables([pair[0] for pair in of_ranks]), tables, max_size)
    return [
        Counted(Vocabulary(entries.select(["value", "count"])), int(count))
        for entries, count in zip(commonest, distinct, strict=True)
    ]


def _spill(chunks: Iterable[tuple[int, pa.Array, pa.Array]], scratch: Path) -> Iterator[tuple[Path, int]]:
    pending, entries = [], 0
    for table, values, counts in chunks:
        table_numbers = np.full(len(counts), table, np.int32)
        pending.append(pa.table([table_numbers, values, counts], schema=_COUNTS).drop_null())
        entries += len(counts)
        if entries > _RUN_ENTRIES:
            pending = [_summed(pending)]
            entries = len(pending[0])
            if entries > _RUN_ENTRIES // 2:
                yield write_run(pending.pop(), "value", scratch)
                entries = 0
    if entries:
        yield write_run(pa.concat_tables(pending), "value", scratch)


def _summed(partial: Sequence[pa.Table]) -> pa.Table:
    # Arrow's quick grouping does not take large strings.
    counts = pa.concat_tables([_COUNTS.empty_table(), *partial]).cast(_COUNTS.set(1, pa.field("value", pa.string())))
    sums = counts.group_by(["table", "value"], use_threads=False).aggregate([("count", "sum")])
    return sums.rename_columns(_COUNTS.names).cast(_COUNTS)


def _commonest(counts: pa.Table, tables: int, max_size: int) -> list[pa.Table]:
    counts = counts.sort_by([("table", "ascending"), ("count", "descending"), ("value", "ascending")])
    edges = np.searchsorted(counts["table"].to_numpy(), np.arange(tables + 1))
    return [counts.slice(start, min(size, max_size)) for start, size in zip(edges[:-1], np.diff(edges), strict=True)]
