"""Embedding tables behind one interface: sharded over the ranks by TorchRec, or whole in a lone process."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.configs.cluster_settings import ShardingSettings
from fieldcut.models.click_model import key_widths
from fieldcut.pipeline.runtime.planning import (
    Cluster,
    Placement,
    buildable,
    collection,
    module_name,
    placements,
    plan_tables,
    renamed,
)
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.shards import local_shards, table_name, tables_of

# An unsharded collection calls a function of torch's that logs a warning about its own name.
logging.getLogger("torch.fx._symbolic_trace").addFilter(lambda record: "is_fx_tracing" not in record.getMessage())


@dataclass(frozen=True)
class TableTraining:
    """The tables' row-wise Adagrad, and their places."""

    learning_rate: float = 0.0
    eps: float = 1.0
    sharding: ShardingSettings = field(default_factory=ShardingSettings)


class Tables:
    """Rows are updated inside `backward`, except those of `replicas`, which need an optimiser of their own.

    `configs` are the tables as they were built. With no process group they are not sharded, and only score.
    """

    def __init__(
        self, configs: Sequence[EmbeddingBagConfig], weighted: bool, world: World, training: TableTraining
    ) -> None:
        self.configs = buildable(configs)
        self._keys = [key for keys in get_embedding_names_by_table(self.configs) for key in keys]
        self._module_keys = [key for keys in get_embedding_names_by_table(renamed(self.configs)) for key in keys]
        self._widths, self._names = (
            key_widths(self.configs),
            {module_name(config.name): config.name for config in configs},
        )
        device = torch.device("meta") if world.has_group else world.device
        self.module = collection(self.configs, weighted, device)
        self.placements: list[Placement] = []
        if world.has_group:
            self._shard(weighted, world, training)
        self.shards = [shard for name, table in self.state().items() for shard in local_shards(name, table)]
        replicated = {f"embedding_bags.{module_name(shard.table)}.weight" for shard in self.shards if shard.replicated}
        self.replicas = [parameter for name, parameter in self.module.named_parameters() if name in replicated]

    def __call__(self, features: KeyedJaggedTensor, rows: int) -> KeyedTensor:
        """The first `rows` rows, pooled, in the order of the configs whatever order sharding gives them."""
        pooled = self.module(features)
        pooled = pooled.wait() if self.placements else pooled
        values = pooled.values()
        if pooled.keys() != self._module_keys:
            by_key = dict(zip(pooled.keys(), values.split(pooled.length_per_key(), dim=1), strict=True))
            values = torch.cat([by_key[key] for key in self._module_keys], dim=1)
        return KeyedTensor(self._keys, self._widths, values if rows == len(values) else values[:rows])

    def state(self) -> dict[str, Any]:
        """Each table as a `ShardedTensor`, or as a tensor if it is whole."""
        return {self._names[name]: table for name, table in tables_of(self.module).items()}

    def optimiser_state(self) -> dict[str, Any]:
        """Of the tables that this rank holds a shard of, as `ShardedTensor`s."""
        states = self.module.fused_optimizer.state_dict()["state"]
        return {self._names[table_name(key)]: part for key, state in states.items() for part in state.values()}

    def _shard(self, weighted: bool, world: World, training: TableTraining) -> None:
        plan = plan_tables(self.configs, weighted, Cluster.of(world), training.sharding)
        plan = world.from_leader(lambda: plan)
        fused = {"learning_rate": training.learning_rate, "eps": training.eps}
        sharder = EmbeddingBagCollectionSharder(fused_params=fused | {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD})
        self.placements = placements(plan, self.configs)
        self.module = DistributedModelParallel(
            self.module, device=world.device, plan=plan, sharders=[sharder], init_data_parallel=False
        )
