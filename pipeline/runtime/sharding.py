"""Place embedding tables on the ranks with TorchRec, each with a fused optimiser."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut import FieldcutError
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.sizes import padded_width
from fieldcut.selection.tables import embedding_bytes

# The averaged weights double the tables. On a CPU the best weights live in the same memory too.
_RESERVED_SHARE = {"cuda": 0.55, "cpu": 0.7}


@dataclass(frozen=True)
class Shard:
    table: str
    first_row: int
    weights: torch.Tensor


class ShardedTables:
    """Rows are updated inside `backward`, by row-wise Adagrad. `configs` are the tables as they were built."""

    def __init__(
        self, configs: Sequence[EmbeddingBagConfig], weighted: bool, world: World, learning_rate: float, eps: float
    ) -> None:
        # Mean pooling arrives as per-id weights, which lets fields that share a table pool differently.
        self.configs = [
            dataclasses.replace(
                config,
                embedding_dim=padded_width(config.embedding_dim),
                pooling=PoolingType.SUM,
                data_type=DataType.FP32,
            )
            for config in configs
        ]
        names = get_embedding_names_by_table(self.configs)
        self._keys = [key for keys in names for key in keys]
        self._widths = [config.embedding_dim for config in self.configs for _ in config.feature_names]
        collection = EmbeddingBagCollection(self.configs, is_weighted=weighted, device=torch.device("meta"))
        fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": learning_rate, "eps": eps}
        sharders = [EmbeddingBagCollectionSharder(fused_params=fused)]
        try:
            plan = _planner(self.configs, world).plan(collection, sharders)
        except PlannerError:
            largest = max(self.configs, key=lambda config: embedding_bytes([config]))
            raise FieldcutError(
                f"{embedding_bytes(self.configs) / 2**30:.1f} GiB of tables do not fit on {world.describe()}. The "
                f"largest is that of '{largest.feature_names[0]}'. Shrink it, or use more memory."
            ) from None
        plan = world.from_leader(lambda: plan)
        self.module = DistributedModelParallel(
            collection, device=world.device, plan=plan, sharders=sharders, init_data_parallel=False
        )
        self.shards = [
            Shard(
                key.removeprefix("embedding_bags.").removesuffix(".weight"),
                shard.metadata.shard_offsets[0],
                shard.tensor.detach(),
            )
            for key, table in self.module.state_dict().items()
            for shard in table.local_shards()
        ]

    def __call__(self, features: KeyedJaggedTensor, rows: int) -> KeyedTensor:
        """The first `rows` rows, pooled, in the order of the configs whatever order sharding gives them."""
        pooled = self.module(features).wait()
        values = pooled.values()
        if pooled.keys() != self._keys:
            by_key = dict(zip(pooled.keys(), values.split(pooled.length_per_key(), dim=1), strict=True))
            values = torch.cat([by_key[key] for key in self._keys], dim=1)
        return KeyedTensor(self._keys, self._widths, values if rows == len(values) else values[:rows])

    def optimiser_state(self) -> list[torch.Tensor]:
        """This rank's part of it."""
        states = self.module.fused_optimizer.state_dict()["state"].values()
        return [shard.tensor for state in states for part in state.values() for shard in part.local_shards()]


def _planner(configs: Sequence[EmbeddingBagConfig], world: World) -> EmbeddingShardingPlanner:
    kind = world.device.type
    # A data-parallel table gets no fused optimiser, and column-wise shards would each keep their own Adagrad state.
    sharding_types = ["table_wise", "row_wise"] if kind == "cuda" and world.size > 1 else ["table_wise"]
    topology = Topology(
        world_size=world.size,
        local_world_size=world.size,
        compute_device=kind,
        hbm_cap=torch.cuda.get_device_properties(world.device).total_memory if kind == "cuda" else None,
        ddr_cap=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // world.size,
    )
    return EmbeddingShardingPlanner(
        topology,
        storage_reservation=FixedPercentageStorageReservation(_RESERVED_SHARE[kind]),
        constraints={config.name: ParameterConstraints(sharding_types, ["fused"]) for config in configs},
        debug=False,
    )
