"""What each rank holds: its tables, the state and the copies that go with them, and all that the job needs beside."""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torchrec.modules.embedding_configs import EmbeddingBagConfig

from fieldcut.pipeline.runtime.limits import usable_memory
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.sizes import row_size
from fieldcut.selection.tables import embedding_bytes

MIB, GIB = 2**20, 2**30
# Tables are copied, stored and loaded in pieces of this size.
PIECE_BYTES = 16 * MIB
# Up to this many bytes of tables, whole copies of them cost less than the program itself.
_SMALL_TABLES = 128 * MIB
_FEW_ROWS, _FREQUENT_SHARE = 4096, 0.02
# FBGEMM's cache holds this share of an offloaded table's rows, with 16 bytes of state each, and maps every row in 4.
_CACHED_SHARE = 0.2
# Python and the libraries: a worker's own part, and what a machine's workers share with their agent.
_CPU_PROGRAM, _SHARED_PROGRAM = 230 * MIB, 290 * MIB
# These are allowances, and have not been measured.
_GPU_PROGRAM_ON_HOST, _GPU_CONTEXT, _NCCL_BUFFERS = 4 * GIB, GIB, GIB
# On a CPU the system's file cache holds more rows at little cost.
_CPU_RESIDENT_ROOM = 64 * MIB
TABLES = "Tables"


@dataclass(frozen=True)
class Cluster:
    """The machines that a job is planned for.

    `workers` and `host_bytes` are per machine, and `gpu_bytes` per GPU. Without GPUs that is None.
    """

    nodes: int
    workers: int
    host_bytes: int
    gpu_bytes: int | None

    @classmethod
    def of(cls, world: World) -> "Cluster":
        """The smallest of the ranks' machines, so that all ranks come to the same plan, or the same refusal."""
        gpu = torch.cuda.get_device_properties(world.device).total_memory if world.device.type == "cuda" else 0
        hosts, gpus = zip(*world.gather((usable_memory(), gpu)), strict=True)
        return cls(world.nodes, world.size // world.nodes, min(hosts), min(gpus) or None)

    @property
    def size(self) -> int:
        return self.nodes * self.workers

    @property
    def one_rank(self) -> "Cluster":
        """What a rank has to itself, when each works alone."""
        return Cluster(1, 1, self.host_bytes // self.workers, self.gpu_bytes)

    @property
    def device_type(self) -> str:
        return "cuda" if self.gpu_bytes else "cpu"

    def __str__(self) -> str:
        devices = f"GPU(s) of {self.gpu_bytes / GIB:.0f} GiB" if self.gpu_bytes else "CPU worker(s)"
        return f"{self.nodes} machine(s) with {self.host_bytes / GIB:.1f} GiB and {self.workers} {devices}"


@dataclass(frozen=True)
class Placement:
    """One table's place. `bytes_by_rank` counts its weights, which lie in host memory if it is `offloaded`.

    The GPU then keeps the rows that it used last, if the table is `cached`.
    """

    table: str
    fields: list[str]
    sharding: str
    offloaded: bool
    bytes_by_rank: dict[int, int]
    cached: bool = False


class Best(enum.Enum):
    """Where a training keeps its best weights so far."""

    IN_MEMORY = enum.auto()
    ON_DISK = enum.auto()
    NOT_KEPT = enum.auto()


@dataclass(frozen=True)
class Needs:
    """What a job asks of each rank beside the tables and the program. `device` and `host` give bytes by their use.

    `epochs` is 0 if it only scores. With `averages_frequent_rows`, it averages only those rows of large tables.
    Encoded rows stay on the device if they take no more than `resident_room`.
    """

    device: Mapping[str, int] = field(default_factory=dict)
    host: Mapping[str, int] = field(default_factory=dict)
    epochs: int = 0
    averages: bool = False
    averages_frequent_rows: bool = False
    resident_room: int = 0

    def averaged_rows(self, configs: Sequence[EmbeddingBagConfig]) -> dict[str, int]:
        """The most for each table."""
        rows = {config.name: config.num_embeddings * self.averages for config in configs}
        if not self.averages_frequent_rows or are_small(configs):
            return rows
        return {name: min(count, max(_FEW_ROWS, int(_FREQUENT_SHARE * count))) for name, count in rows.items()}


@dataclass(frozen=True)
class Memory:
    """One rank's bytes by their use. On a CPU, `gpu` is empty."""

    gpu: Counter[str]
    host: Counter[str]
    disk: int


@dataclass(frozen=True)
class Plan:
    """Where the tables go, and what each rank then holds. `memory` has an entry for each rank."""

    cluster: Cluster
    placements: list[Placement]
    memory: list[Memory]
    best: Best

    @classmethod
    def of(
        cls, configs: Sequence[EmbeddingBagConfig], placements: list[Placement], cluster: Cluster, needs: Needs
    ) -> "Plan":
        """The plan for these placements.

        Large tables' best weights go to disk, unless the tables are on GPUs and the host has room for them.
        """

        def with_best(best: Best) -> "Plan":
            return cls(cluster, placements, _memory_by_rank(configs, placements, cluster, needs, best), best)

        if not needs.epochs or (needs.epochs == 1 and not are_small(configs)):
            return with_best(Best.NOT_KEPT)
        in_memory = with_best(Best.IN_MEMORY)
        stays = are_small(configs) or (cluster.gpu_bytes and in_memory.host_bytes <= cluster.host_bytes // 2)
        return in_memory if stays else with_best(Best.ON_DISK)

    @property
    def gpu_bytes(self) -> int:
        """The bytes on the fullest GPU."""
        return max(memory.gpu.total() for memory in self.memory)

    @property
    def host_bytes(self) -> int:
        """The bytes on the fullest machine."""
        return self.per_machine([memory.host.total() for memory in self.memory])

    def per_machine(self, of_ranks: Sequence[int]) -> int:
        """The largest sum over one machine's ranks."""
        workers = self.cluster.workers
        return max(sum(of_ranks[first : first + workers]) for first in range(0, len(of_ranks), workers))

    @property
    def fits(self) -> bool:
        return self.gpu_bytes <= (self.cluster.gpu_bytes or 0) and self.host_bytes <= self.cluster.host_bytes


def are_small(configs: Sequence[EmbeddingBagConfig]) -> bool:
    return embedding_bytes(configs) <= _SMALL_TABLES


def resident_room(cluster: Cluster, taken: int) -> int:
    """The bytes of encoded rows that a rank may keep, when the rest of the job has `taken` that much of its GPU."""
    return max(cluster.gpu_bytes - taken, 0) // 3 if cluster.gpu_bytes else _CPU_RESIDENT_ROOM


def beside_tables(cluster: Cluster, needs: Needs) -> Memory:
    """What a rank holds that has no table."""
    if not cluster.gpu_bytes:
        program = {"Program": _CPU_PROGRAM + _SHARED_PROGRAM // cluster.workers}
        return Memory(Counter(), Counter(program) + Counter(needs.device) + Counter(needs.host), 0)
    gpu = Counter({"Program": _GPU_CONTEXT + _NCCL_BUFFERS * (cluster.size > 1)}) + Counter(needs.device)
    return Memory(gpu, Counter({"Program": _GPU_PROGRAM_ON_HOST}) + Counter(needs.host), 0)


def _memory_by_rank(
    configs: Sequence[EmbeddingBagConfig], placements: Sequence[Placement], cluster: Cluster, needs: Needs, best: Best
) -> list[Memory]:
    ranks, averaged = [beside_tables(cluster, needs) for _ in range(cluster.size)], needs.averaged_rows(configs)
    for config, place in zip(configs, placements, strict=True):
        whole, row_bytes = embedding_bytes([config]), row_size(config.embedding_dim, config.data_type.name)
        for rank, size in place.bytes_by_rank.items():
            host, rows = ranks[rank].host, size // row_bytes
            device = ranks[rank].gpu if cluster.gpu_bytes else host
            (host if place.offloaded else device)[TABLES] += size
            device["Cached rows"] += place.cached * int(_CACHED_SHARE * (size + 16 * rows) + 4 * rows)
            # FBGEMM allocates Adagrad's state even to score. A replica has a dense gradient, and its update's.
            halves, replicated = place.sharding == "column_wise", place.sharding == "data_parallel"
            device["Optimiser state"] += 4 * rows * (1 + halves) + 3 * size * replicated * bool(needs.epochs)
            # Frequent rows are also read into a tensor of their own.
            average = averaged[config.name] * row_bytes * size // whole
            device["Averaged weights"] += average * (1 if average == size else 2)
            host["Best weights"] += size * (best is Best.IN_MEMORY)
            ranks[rank] = replace(ranks[rank], disk=ranks[rank].disk + size * (best is Best.ON_DISK))
    return ranks
