"""Decide where each table goes, with TorchRec's planner. Nothing here allocates a table."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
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
from fieldcut.pipeline.runtime.memory import GIB, Cluster, Needs, Placement, Plan, beside_tables
from fieldcut.selection.sizes import padded_width, row_size
from fieldcut.selection.tables import embedding_bytes, field_names

# The shares of the free memory that the planner is offered in turn, since it knows nothing of the tables' state.
_OFFERS = (0.7, 0.8, 0.88, 0.94, 1.0)
# The planner takes the second where it expects that to be faster, and the GPU has room for the cache.
_OFFLOADING = ("fused_uvm", "fused_uvm_caching")


class Sharder(EmbeddingBagCollectionSharder):
    """TorchRec's sharder, with row-wise sharding on CPUs too.

    TorchRec offers row-wise sharding only on GPUs, though it works on gloo too.
    """

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(SHARDING_TYPES)


def buildable(configs: Sequence[EmbeddingBagConfig], half: Collection[str] = ()) -> list[EmbeddingBagConfig]:
    """The configs that TorchRec is given. All but the `half` tables are FP32.

    Mean pooling arrives as per-id weights, which lets fields that share a table pool differently.
    """
    return [
        dataclasses.replace(
            config,
            embedding_dim=padded_width(config.embedding_dim),
            pooling=PoolingType.SUM,
            data_type=DataType.FP16 if config.name in half else DataType.FP32,
        )
        for config in configs
    ]


def module_name(table: str) -> str:
    """A table's name within TorchRec.

    TorchRec keeps tables in a ModuleDict, where a name must hold no dot and hide no method, as `items` would.
    """
    return f"{file_name(table)}%" if hasattr(torch.nn.ModuleDict(), table) else file_name(table)


def collection(configs: Sequence[EmbeddingBagConfig], weighted: bool, device: torch.device) -> EmbeddingBagCollection:
    return EmbeddingBagCollection(renamed(configs), weighted, device)


def renamed(configs: Sequence[EmbeddingBagConfig]) -> list[EmbeddingBagConfig]:
    return [dataclasses.replace(config, name=module_name(config.name)) for config in configs]


def check_names(settings: ShardingSettings, configs: Sequence[EmbeddingBagConfig]) -> None:
    """Refuse unknown names in `sharding.*`.

    They are checked against the full model, since a cut may lack a named table.
    """
    known = [*field_names(configs), *(config.name for config in configs), "*"]
    for key, names in vars(settings).items():
        for name in set(names).difference(known):
            raise FieldcutError(f"sharding.{key} names '{name}', which is no field or table. {suggest(name, known)}")


def plan_tables(
    configs: Sequence[EmbeddingBagConfig], weighted: bool, cluster: Cluster, settings: ShardingSettings, needs: Needs
) -> tuple[Plan, Any]:
    """The plan, and TorchRec's `ShardingPlan`, which a lone rank needs only to place a table as the user said.

    Raises FieldcutError if the job does not fit.
    """
    if cluster.size == 1 and settings == ShardingSettings():
        whole = [Placement(c.name, c.feature_names, "table_wise", False, {0: embedding_bytes([c])}) for c in configs]
        candidates: Iterable[tuple[list[Placement], Any]] = [(whole, None)]
    else:
        found = _sharding_plans(configs, weighted, cluster, settings, needs)
        candidates = ((placements(sharding, configs), sharding) for sharding in found)
    plan = None
    for placed, sharding in candidates:
        if (plan := Plan.of(configs, placed, cluster, needs)).fits:
            return plan, sharding
    raise _refusal(configs, cluster, settings, needs, plan)


def _sharding_plans(
    configs: Sequence[EmbeddingBagConfig], weighted: bool, cluster: Cluster, settings: ShardingSettings, needs: Needs
) -> Iterator[Any]:
    """The roomiest first. On CPUs a table is split by rows only if it must be, since that is slower there."""
    beside, tables = beside_tables(cluster, needs), collection(configs, weighted, torch.device("meta"))
    host = max(cluster.host_bytes // cluster.workers - beside.host.total(), 1)
    gpu = max((cluster.gpu_bytes or 0) - beside.gpu.total(), 1)
    for may_split, offer in itertools.product([True] if cluster.gpu_bytes else [False, True], _OFFERS):
        topology = Topology(
            world_size=cluster.size,
            local_world_size=cluster.workers,
            compute_device=cluster.device_type,
            hbm_cap=int(gpu * offer),
            ddr_cap=int(host * offer),
        )
        constraints = {module_name(c.name): _constraints(c, cluster, settings, may_split) for c in configs}
        reservation = FixedPercentageStorageReservation(0)
        planner = EmbeddingShardingPlanner(
            topology, storage_reservation=reservation, constraints=constraints, debug=False
        )
        with suppress(PlannerError):
            yield planner.plan(tables, [Sharder()])


def _refusal(
    configs: Sequence[EmbeddingBagConfig], cluster: Cluster, settings: ShardingSettings, needs: Needs, plan: Plan | None
) -> FieldcutError:
    """The error for tables that do not fit. `plan` is the last that was tried, if the planner found any."""
    beside = beside_tables(cluster, needs)
    offloaded = embedding_bytes([config for config in configs if _is_offloaded(config, cluster, settings)])
    host_bytes = plan.host_bytes if plan else cluster.workers * beside.host.total() + offloaded // cluster.nodes
    on_host = not cluster.gpu_bytes or host_bytes > cluster.host_bytes
    ranks = [memory.host if on_host else memory.gpu for memory in (plan.memory if plan else [beside])]
    parts = ", ".join(
        f"{use.lower()} {size / GIB:.2f}" for use, size in max(ranks, key=Counter.total).most_common(5) if size
    )
    largest = max(configs, key=lambda config: embedding_bytes([config])).feature_names[0]
    offload = "" if on_host else f", set sharding.offload=[{largest}]"
    return FieldcutError(
        f"{embedding_bytes(configs) / GIB:.1f} GiB of tables do not fit on {cluster}. "
        f"A rank would hold, in GiB of {'host' if on_host else 'GPU'} memory{'' if plan else ' beside them'}: {parts}. "
        f"Shrink the largest table, that of '{largest}'{offload}, lower train.batch_size, or use more memory "
        "(resources.memory) or machines."
    )


def placements(plan: Any, configs: Sequence[EmbeddingBagConfig]) -> list[Placement]:
    found = []
    for config in configs:
        place = plan.plan[""][module_name(config.name)]
        by_rank = dict.fromkeys(place.ranks, 0 if place.sharding_spec else embedding_bytes([config]))
        for shard in place.sharding_spec.shards if place.sharding_spec else ():
            by_rank[shard.placement.rank()] += shard.shard_sizes[0] * row_size(
                shard.shard_sizes[1], config.data_type.name
            )
        offloaded, cached = (place.compute_kernel in kernels for kernels in (_OFFLOADING, _OFFLOADING[1:]))
        found.append(Placement(config.name, config.feature_names, place.sharding_type, offloaded, by_rank, cached))
    return found


def _is_offloaded(config: EmbeddingBagConfig, cluster: Cluster, settings: ShardingSettings) -> bool:
    return bool(cluster.gpu_bytes and {"*", config.name, *config.feature_names}.intersection(settings.offload))


def _constraints(
    config: EmbeddingBagConfig, cluster: Cluster, settings: ShardingSettings, may_split: bool
) -> ParameterConstraints:
    names = {config.name, *config.feature_names}
    named = [kind for kind in SHARDING_TYPES if names.intersection(getattr(settings, kind))]
    asked = named or [kind for kind in SHARDING_TYPES if "*" in getattr(settings, kind)]
    subject = f"The table of '{config.feature_names[0]}'"
    if len(asked) > 1:
        raise FieldcutError(f"{subject} is in both sharding.{asked[0]} and sharding.{asked[1]}. Remove it from one.")
    offloaded = _is_offloaded(config, cluster, settings)
    if asked == ["data_parallel"]:
        if offloaded:
            raise FieldcutError(f"{subject} cannot be both data_parallel and offloaded. Remove it from one.")
        return ParameterConstraints(asked, ["dense"])
    # Each column-wise shard keeps its own Adagrad state, so the split must not depend on the number of ranks.
    halves = config.embedding_dim // 2 if config.embedding_dim % 8 == 0 else config.embedding_dim
    free = ["table_wise", "row_wise"] if may_split and cluster.size > 1 else ["table_wise"]
    return ParameterConstraints(asked or free, list(_OFFLOADING) if offloaded else ["fused"], min_partition=halves)
