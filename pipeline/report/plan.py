"""The sharding plan and the memory that it takes."""

from collections.abc import Sequence

from fieldcut.pipeline.report import words
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.planning import Cluster, Placement, memory_by_rank
from fieldcut.pipeline.studies.findings import Table

_MAX_TABLES = 30


def show_plan(placements: Sequence[Placement], cluster: Cluster) -> None:
    largest = sorted(placements, key=lambda placement: -sum(placement.bytes_by_rank.values()))[:_MAX_TABLES]
    rows = [
        (
            place.table,
            place.sharding + ", in host memory" * place.offloaded,
            _ranges(sorted(place.bytes_by_rank)),
            words.size(max(place.bytes_by_rank.values())),
        )
        for place in largest
    ]
    note = f"The largest {len(rows)} of {len(placements):,} tables." * (len(rows) < len(placements))
    tables = Table(f"The plan for {cluster}", {"Table": "", "Sharding": "", "Ranks": "", "Per rank": "s"}, rows, note)

    alike: dict[tuple[str, ...], list[int]] = {}
    memories = memory_by_rank(placements, cluster)
    # In one unit, so that ranks which hold next to nothing share a line.
    unit, name = (2**30, "GiB") if max(memory.tables for memory in memories) > 2**30 else (2**20, "MiB")
    for rank, memory in enumerate(memories):
        alike.setdefault(tuple(f"{size / unit:.1f} {name}" for size in vars(memory).values()), []).append(rank)
    columns = {"Ranks": "", "Tables": "s", "GPU memory": "s", "Host memory": "s"}
    note = "With the averaged and the best weights. Adagrad adds 4 bytes a row, and activations come on top."
    per_rank = Table("Memory per rank", columns, [(_ranges(ranks), *sizes) for sizes, ranks in alike.items()], note)
    show_tables([vars(tables), vars(per_rank)])


def _ranges(ranks: Sequence[int]) -> str:
    starts = [rank for rank in ranks if rank - 1 not in ranks]
    ends = [rank for rank in ranks if rank + 1 not in ranks]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
