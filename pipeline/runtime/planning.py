"""Decide where each table goes, with TorchRec's planner. Nothing here allocates a table."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from fieldcut import FieldcutError
from fieldcut.configs.checks import suggest
from fieldcut.configs.cluster_settings import SHARDING_TYPES, ShardingSettings
from fieldcut.pipeline.base.storage import file_name
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.sizes import padded_width
from fieldcut.selection.tables import embedding_bytes, field_names

# The averaged weights double the tables. On a CPU the best weights live in the same memory too.
_RESERVED_SHARE = {"cuda": 0.55, "cpu": 0.7}
_SURELY_FITS = 0.1
_HOST_COPIES, _TABLE_COPIES, _CPU_RESIDENT_BYTES = 3, 3, 2**26


@dataclass(frozen=True)
class Cluster:
    """`workers` and `host_bytes` are per machine, and `gpu_bytes` per GPU. Without GPUs that is None."""

    nodes: int
    workers: int
    host_bytes: int
    gpu_bytes: int | None

    @classmethod
    def of(cls, world: World) -> "Cluster":
        """The smallest of the ranks' machines, so that all ranks come to the same plan, or the same refusal."""
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        gpu = torch.cuda.get_device_properties(world.device).total_memory if world.device.type == "cuda" else 0
        hosts, gpus = zip(*world.gather((host, gpu)), strict=True)
        return cls(world.nodes, world.size // world.nodes, min(hosts), min(gpus) or None)

    @property
    def size(self) -> int:
        return self.nodes * self.workers

    def __str__(self) -> str:
        devices = f"GPU(s) of {self.gpu_bytes / 2**30:.0f} GiB" if self.gpu_bytes else "CPU worker(s)"
        return f"{self.nodes} machine(s) with {self.host_bytes / 2**30:.0f} GiB and {self.workers} {devices}"


@dataclass(frozen=True)
class Placement:
    """One table's place. `bytes_by_rank` counts its weights, which lie in host memory if it is `offloaded`."""

    table: str
    fields: list[str]
    sharding: str
    offloaded: bool
    bytes_by_rank: dict[int, int]


@dataclass(frozen=True)
class Memory:
    """One rank's bytes: of its tables alone, and with their copies."""

    tables: int
    gpu: int
    host: int


def buildable(configs: Sequence[EmbeddingBagConfig]) -> list[EmbeddingBagConfig]:
    """Mean pooling arrives as per-id weights, which lets fields that share a table pool differently."""
    return [
        dataclasses.replace(
            config, embedding_dim=padded_width(config.embedding_dim), pooling=PoolingType.SUM, data_type=DataType.FP32
        )
        for config in configs
    ]


def module_name(table: str) -> str:
    """TorchRec keeps tables in a ModuleDict, where a name must hold no dot and hide no method, as `items` would."""
    return f"{file_name(table)}%" if hasattr(torch.nn.ModuleDict(), table) else file_name(table)


def collection(configs: Sequence[EmbeddingBagConfig], weighted: bool, device: torch.device) -> EmbeddingBagCollection:
    return EmbeddingBagCollection(renamed(configs), weighted, device)


def renamed(configs: Sequence[EmbeddingBagConfig]) -> list[EmbeddingBagConfig]:
    return [dataclasses.replace(config, name=module_name(config.name)) for config in configs]


def check_names(settings: ShardingSettings, configs: Sequence[EmbeddingBagConfig]) -> None:
    """Against the full model, since a cut may lack a named table."""
    known = [*field_names(configs), *(config.name for config in configs), "*"]
    for key, names in vars(settings).items():
        for name in set(names).difference(known):
            raise FieldcutError(f"sharding.{key} names '{name}', which is no field or table. {suggest(name, known)}")


def plan_tables(
    configs: Sequence[EmbeddingBagConfig], weighted: bool, cluster: Cluster, settings: ShardingSettings
) -> Any:
    """TorchRec's `ShardingPlan`. Raises FieldcutError if the tables do not fit."""
    kind = "cuda" if cluster.gpu_bytes else "cpu"
    topology = Topology(
        world_size=cluster.size,
        local_world_size=cluster.workers,
        compute_device=kind,
        hbm_cap=cluster.gpu_bytes,
        ddr_cap=cluster.host_bytes // cluster.workers // (_HOST_COPIES if cluster.gpu_bytes else 1),
    )
    planner = EmbeddingShardingPlanner(
        topology,
        storage_reservation=FixedPercentageStorageReservation(_RESERVED_SHARE[kind]),
        constraints={module_name(config.name): _constraints(config, cluster, settings) for config in configs},
        debug=False,
    )
    try:
        plan = planner.plan(collection(configs, weighted, torch.device("meta")), [EmbeddingBagCollectionSharder()])
    except PlannerError:
        largest = max(configs, key=lambda config: embedding_bytes([config]))
        offload = f", set sharding.offload=[{largest.feature_names[0]}]" * bool(cluster.gpu_bytes)
        raise FieldcutError(
            f"{embedding_bytes(configs) / 2**30:.1f} GiB of tables do not fit on {cluster}, beside their averaged "
            f"copy. The largest is that of '{largest.feature_names[0]}'. Shrink it{offload}, or use more memory."
        ) from None
    hosts = [memory.host for memory in memory_by_rank(placements(plan, configs), cluster)]
    needed = max(sum(hosts[first : first + cluster.workers]) for first in range(0, cluster.size, cluster.workers))
    if needed > cluster.host_bytes:
        raise FieldcutError(
            f"The tables do not fit on {cluster}: the best weights so far take {needed / 2**30:.1f} GiB of one "
            "machine's own memory. Use more of it, or more machines; for a dry run, set resources.memory."
        )
    return plan


def place_whole(configs: Sequence[EmbeddingBagConfig], cluster: Cluster) -> list[Placement]:
    """For a lone rank. The planner is asked only if the tables come near its limit."""
    if embedding_bytes(configs) > _SURELY_FITS * min(cluster.gpu_bytes or cluster.host_bytes, cluster.host_bytes):
        plan_tables(configs, True, cluster, ShardingSettings())
    return [Placement(c.name, c.feature_names, "table_wise", False, {0: embedding_bytes([c])}) for c in configs]


def resident_room(world: World, table_bytes: int) -> int:
    """The bytes of encoded rows that a rank may keep. On a CPU the system's file cache holds more at little cost."""
    if world.device.type != "cuda":
        return _CPU_RESIDENT_BYTES
    free = torch.cuda.get_device_properties(world.device).total_memory - _TABLE_COPIES * table_bytes
    return max(free, 0) // 3


def memory_by_rank(placed: Sequence[Placement], cluster: Cluster) -> list[Memory]:
    """Beside the weights lies their average, and in host memory the best so far."""
    held = {offloaded: Counter[int]() for offloaded in (False, True)}
    for place in placed:
        held[place.offloaded or not cluster.gpu_bytes].update(place.bytes_by_rank)
    pairs = [(held[False][rank], held[True][rank]) for rank in range(cluster.size)]
    return [Memory(on_gpu + on_host, 2 * on_gpu, on_gpu + _HOST_COPIES * on_host) for on_gpu, on_host in pairs]


def placements(plan: Any, configs: Sequence[EmbeddingBagConfig]) -> list[Placement]:
    found = []
    for config in configs:
        place = plan.plan[""][module_name(config.name)]
        by_rank = dict.fromkeys(place.ranks, 0 if place.sharding_spec else embedding_bytes([config]))
        for shard in place.sharding_spec.shards if place.sharding_spec else ():
            by_rank[shard.placement.rank()] += 4 * shard.shard_sizes[0] * shard.shard_sizes[1]
        offloaded = "uvm" in place.compute_kernel
        found.append(Placement(config.name, config.feature_names, place.sharding_type, offloaded, by_rank))
    return found


def _constraints(config: EmbeddingBagConfig, cluster: Cluster, settings: ShardingSettings) -> ParameterConstraints:
    names = {config.name, *config.feature_names}
    named = [kind for kind in SHARDING_TYPES if names.intersection(getattr(settings, kind))]
    asked = named or [kind for kind in SHARDING_TYPES if "*" in getattr(settings, kind)]
    subject = f"The table of '{config.feature_names[0]}'"
    if len(asked) > 1:
        raise FieldcutError(f"{subject} is in both sharding.{asked[0]} and sharding.{asked[1]}. Remove it from one.")
    if asked == ["row_wise"] and not cluster.gpu_bytes:
        raise FieldcutError(f"{subject} cannot be row_wise on CPUs. Use table_wise, column_wise or data_parallel.")
    offloaded = bool(cluster.gpu_bytes and names.union("*").intersection(settings.offload))
    if asked == ["data_parallel"]:
        if offloaded:
            raise FieldcutError(f"{subject} cannot be both data_parallel and offloaded. Remove it from one.")
        return ParameterConstraints(asked, ["dense"])
    # Each column-wise shard keeps its own Adagrad state, so the split must not depend on the number of ranks.
    halves = config.embedding_dim // 2 if config.embedding_dim % 8 == 0 else config.embedding_dim
    free = ["table_wise", "row_wise"] if cluster.gpu_bytes and cluster.size > 1 else ["table_wise"]
    return ParameterConstraints(asked or free, ["fused_uvm" if offloaded else "fused"], min_partition=halves)
