"""The sharding plan and the memory that it takes."""

from collections.abc import Sequence

from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.report import words
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.memory import TABLES, Plan
from fieldcut.pipeline.studies.findings import Table

_MAX_TABLES = 30


def show_plan(plan: Plan, exchanged: int, batch_size: int) -> None:
    """Print the plan. `exchanged` is what the ranks send each other in a step."""
    placements, cluster = plan.placements, plan.cluster
    largest = sorted(placements, key=lambda placement: -sum(placement.bytes_by_rank.values()))[:_MAX_TABLES]
    rows = [
        (
            place.table,
            place.sharding + ", in host memory" * place.offloaded + ", cached" * place.cached,
            _ranges(sorted(place.bytes_by_rank)),
            words.size(max(place.bytes_by_rank.values())),
        )
        for place in largest
    ]
    note = f"The largest {len(rows)} of {len(placements):,} tables." * (len(rows) < len(placements))
    tables = Table(f"The plan for {cluster}", {"Table": "", "Sharding": "", "Ranks": "", "Per rank": "s"}, rows, note)
    show_tables([vars(tables), vars(_memory_table(plan))])
    on_gpu = (
        f"{words.size(plan.gpu_bytes)} of a GPU's {words.size(cluster.gpu_bytes)}, and " if cluster.gpu_bytes else ""
    )
    say(f"At most {on_gpu}{words.size(plan.host_bytes)} of a machine's {words.size(cluster.host_bytes)}.")
    if disk := plan.per_machine([memory.disk for memory in plan.memory]):
        say(f"The best weights so far take {words.size(disk)} of the disk that holds a machine's cache.")
    if exchanged:
        say(f"In a step of {batch_size:,} rows, the ranks send each other {words.size(exchanged)}.")


def _memory_table(plan: Plan) -> Table:
    rank = max(
        range(plan.cluster.size), key=lambda rank: (plan.memory[rank].gpu.total(), plan.memory[rank].host.total())
    )
    fullest = plan.memory[rank]
    places = {"GPU": fullest.gpu, "Host": fullest.host} if plan.cluster.gpu_bytes else {"Memory": fullest.host}
    uses = sorted(fullest.gpu + fullest.host, key=lambda use: (use != TABLES, -fullest.gpu[use], -fullest.host[use]))
    rows = [(use, *(words.size(held[use]) if held[use] else "" for held in places.values())) for use in uses]
    rows.append(("Total", *(words.size(held.total()) for held in places.values())))
    title = f"What the fullest rank, {rank}, holds" if plan.cluster.size > 1 else "What the job holds"
    return Table(title, {"": ""} | dict.fromkeys(places, "s"), rows, "")


def _ranges(ranks: Sequence[int]) -> str:
    starts = [rank for rank in ranks if rank - 1 not in ranks]
    ends = [rank for rank in ranks if rank + 1 not in ranks]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
