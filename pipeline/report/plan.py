"""The sharding plan and the memory that it takes."""

from collections import Counter
from collections.abc import Sequence

from fieldcut.pipeline.report import words
from fieldcut.pipeline.report.findings import Table
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.planning import Cluster, Placement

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

    held = {offloaded: Counter[int]() for offloaded in (False, True)}
    for place in placements:
        held[place.offloaded].update(place.bytes_by_rank)
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in range(cluster.size):
        own, offloaded = held[False][rank], held[True][rank]
        # Beside the weights are their average, and in host memory the best so far.
        device, host = (2 * own, own + 3 * offloaded) if cluster.gpu_bytes else (0, 3 * own)
        alike.setdefault((words.size(own + offloaded), words.size(device), words.size(host)), []).append(rank)
    columns = {"Ranks": "", "Tables": "s", "GPU memory": "s", "Host memory": "s"}
    note = "With the averaged and the best weights. Adagrad adds 4 bytes a row, and activations come on top."
    memory = Table("Memory per rank", columns, [(_ranges(ranks), *sizes) for sizes, ranks in alike.items()], note)
    show_tables([vars(tables), vars(memory)])


def _ranges(ranks: Sequence[int]) -> str:
    starts = [rank for rank in ranks if rank - 1 not in ranks]
    ends = [rank for rank in ranks if rank + 1 not in ranks]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
