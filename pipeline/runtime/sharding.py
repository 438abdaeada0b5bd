"""Embedding tables behind one interface: sharded over the ranks by TorchRec, or whole on a lone one."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.configs.cluster_settings import ShardingSettings
from fieldcut.models.click_model import key_widths
from fieldcut.pipeline.runtime.memory import Cluster, Needs, are_small
from fieldcut.pipeline.runtime.planning import Sharder, buildable, collection, module_name, plan_tables, renamed
from fieldcut.pipeline.runtime.whole_tables import WholeTables
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.shards import Shard, local_shards, table_name, tables_of


@dataclass(frozen=True)
class TableTraining:
    """The tables' row-wise Adagrad, and what decides their places. By default, `cluster` is that of the world."""

    learning_rate: float = 0.0
    eps: float = 1.0
    sharding: ShardingSettings = field(default_factory=ShardingSettings)
    needs: Needs = field(default_factory=Needs)
    cluster: Cluster | None = None


class Tables:
    """A network's embedding tables.

    Rows are updated inside `backward`, except those of `replicas`, which need an optimiser of their own.

    `configs` are the tables as they were built. `sharded` is TorchRec's module; a lone rank has none, unless the user
    placed a table. Without `training` they only score, and those named in `half` may be held in FP16.
    """

    def __init__(
        self,
        configs: Sequence[EmbeddingBagConfig],
        weighted: bool,
        world: World,
        training: TableTraining | None,
        half: Collection[str] = (),
    ) -> None:
        self.configs, self.weighted, settings = buildable(configs, half), weighted, training or TableTraining()
        self._keys = [key for keys in get_embedding_names_by_table(self.configs) for key in keys]
        self._module_keys = [key for keys in get_embedding_names_by_table(renamed(self.configs)) for key in keys]
        self._widths, self._names = (
            key_widths(self.configs),
            {module_name(config.name): config.name for config in configs},
        )
        self.sharded: Any = None
        self.replicas: list[torch.nn.Parameter] = []
        self._caches_rows = False
        if not are_small(self.configs):
            gc.collect()  # An earlier network lies in reference cycles, so its tables would still be there.
        sharding = settings.sharding if world.has_group else ShardingSettings()
        cluster = settings.cluster or Cluster.of(world)
        self.plan, places = world.from_leader(
            lambda: plan_tables(self.configs, weighted, cluster, sharding, settings.needs)
        )
        if places:
            self._shard(places, world, settings)
        else:
            self._whole = WholeTables(self.configs, world.device, settings.learning_rate, settings.eps)
        self._shards = [
            shard
            for name, table in self.state().items()
            for shard in (local_shards(name, table) if self.sharded else [Shard(name, 0, 0, table)])
        ]
        if self.sharded:
            replicated = {
                f"embedding_bags.{module_name(shard.table)}.weight" for shard in self.shards if shard.replicated
            }
            self.replicas = [parameter for name, parameter in self.sharded.named_parameters() if name in replicated]

    @property
    def shards(self) -> list[Shard]:
        """The shards that this rank holds."""
        self.settle()
        return self._shards

    def settle(self) -> None:
        """Write back and forget the rows that a GPU has cached, so that the shards can be read or changed."""
        if self._caches_rows:
            self._caches_rows = False
            for lookup in self.sharded.module._lookups:
                lookup = getattr(lookup, "module", lookup)  # That of replicated tables is wrapped in DDP.
                lookup.flush()
                lookup.purge()

    def __call__(self, features: KeyedJaggedTensor, rows: int) -> KeyedTensor:
        """The first `rows` rows, pooled, in the order of the configs."""
        if self.sharded:
            return self.in_order(self.sharded(features).wait(), rows)
        values = self._whole(features)
        return KeyedTensor(self._keys, self._widths, values if rows == len(values) else values[:rows])

    def in_order(self, pooled: KeyedTensor, rows: int) -> KeyedTensor:
        """What the sharded module gave, whatever order sharding left it in."""
        values = pooled.values()
        if pooled.keys() != self._module_keys:
            by_key = dict(zip(pooled.keys(), values.split(pooled.length_per_key(), dim=1), strict=True))
            values = torch.cat([by_key[key] for key in self._module_keys], dim=1)
        return KeyedTensor(self._keys, self._widths, values if rows == len(values) else values[:rows])

    def state(self) -> dict[str, Any]:
        """Each table as a `ShardedTensor`, or as a tensor if it is whole."""
        if not self.sharded:
            return self._whole.weights()
        return {self._names[name]: table for name, table in tables_of(self.sharded).items()}

    def optimiser_state(self) -> dict[str, Any]:
        """The Adagrad state of the fused tables that this rank holds a shard of, in the form that `state` gives."""
        if not self.sharded:
            return self._whole.summed_squares()
        states = self.sharded.fused_optimizer.state_dict()["state"]
        return {self._names[table_name(key)]: part for key, state in states.items() for part in state.values()}

    def summed_squares(self) -> dict[str, list[torch.Tensor]]:
        """The same, as a tensor for each of this rank's shards."""
        states = self.optimiser_state().items()
        return {
            name: [shard.tensor for shard in state.local_shards()] if self.sharded else [state]
            for name, state in states
        }

    def _shard(self, plan: Any, world: World, training: TableTraining) -> None:
        fused = {"learning_rate": training.learning_rate, "eps": training.eps}
        sharder = Sharder(fused_params=fused | {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD})
        module = collection(self.configs, self.weighted, torch.device("meta"))
        self.sharded = DistributedModelParallel(
            module, device=world.device, plan=plan, sharders=[sharder], init_data_parallel=False
        )
        if any(place.cached for place in self.plan.placements):
            self.sharded.module.register_forward_hook(lambda *_: setattr(self, "_caches_rows", True))
