"""Sharded tables and a click model, joined."""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.models.registry import MODELS
from fieldcut.pipeline.data.schema import Schema
from fieldcut.pipeline.data.vocabulary import FIRST_ID
from fieldcut.pipeline.runtime.sharding import Shard, ShardedTables
from fieldcut.pipeline.runtime.world import World

_INITIAL_DEVIATION = 0.12
_SEEDED_ROWS = 2**16


class ClickNetwork:
    """`base_logit` is added to the model's output, so that an untrained model predicts the click rate."""

    def __init__(
        self,
        schema: Schema,
        model: Mapping[str, Any],
        base_logit: float,
        world: World,
        seed: int = 0,
        table_learning_rate: float = 0.0,
        table_eps: float = 1.0,
    ) -> None:
        schema = schema_for(schema, model["name"])
        self.schema, self.settings, self.base_logit, self.world = schema, dict(model), base_logit, world
        self.tables = ShardedTables(schema.configs(), schema.weighted, world, table_learning_rate, table_eps)
        for shard in self.tables.shards:
            _initialise(shard, schema, seed)
        torch.manual_seed(seed)
        options = {key: value for key, value in model.items() if key != "name"}
        self.model = MODELS[model["name"]](self.tables.configs, **options).to(world.device)
        # Ranks start from the same dense weights, but must not draw the same dropout masks.
        torch.manual_seed(seed * 4099 + world.rank)

    def head(self, pooled: KeyedTensor, training: bool = False, bf16: bool = False) -> torch.Tensor:
        if self.model.training != training:
            self.model.train(training)
        if bf16:
            pooled = KeyedTensor(pooled.keys(), pooled.length_per_key(), pooled.values().bfloat16())
        with torch.autocast(self.world.device.type, torch.bfloat16, enabled=bf16):
            return self.model(pooled) + self.base_logit

    @torch.no_grad()
    def predict(self, features: Any, rows: int) -> torch.Tensor:
        """Click probabilities, always in full precision so that every machine gives the same."""
        return self.head(self.tables(features, rows)).double().sigmoid()

    def weights(self) -> list[torch.Tensor]:
        """Every float tensor that this rank holds of the network."""
        dense = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
        return [*(shard.weights for shard in self.tables.shards), *dense]


def schema_for(schema: Schema, model: str) -> Schema:
    """The schema with wide tables if the model has them."""
    return dataclasses.replace(schema, wide=MODELS[model].wide)


def _initialise(shard: Shard, schema: Schema, seed: int) -> None:
    """Values depend on the seed, the table's name and the row, and not on how the table is sharded."""
    table = next((table for table in schema.tables if table.name == shard.table), None)
    if table is None:
        shard.weights.zero_()  # A wide table.
        return
    kind, (rows, width) = schema.fields[table.feature_names[0]].kind, shard.weights.shape
    first, stop = shard.first_row, shard.first_row + rows
    for start in range(first - first % _SEEDED_ROWS, stop, _SEEDED_ROWS):
        random = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{table.name}/{start}".encode()))
        size = min(_SEEDED_ROWS, table.num_embeddings - start)
        block = torch.randn(size, width, generator=random) * (1.0 if kind == "vector" else _INITIAL_DEVIATION)
        if kind == "numeric":
            block[1:] = _smooth_curve(size - 1, width, random)
        elif table.ids in ("vocabulary", "hash") and start == 0:
            block[:FIRST_ID] = 0  # Training may never see a null or an unseen value.
        shard.weights[max(start - first, 0) : start + size - first] = block[max(first - start, 0) : stop - start]


def _smooth_curve(knots: int, width: int, random: torch.Generator) -> torch.Tensor:
    """Waves along the knots, so that close numbers start with close embeddings."""
    frequencies = torch.randn(width, generator=random) * 2 * math.pi
    phases = torch.rand(width, generator=random) * 2 * math.pi
    return torch.cos(torch.linspace(0, 1, knots).unsqueeze(1) * frequencies + phases)
