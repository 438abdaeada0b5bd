"""Tables and a model, joined."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fieldcut.pipeline.data.fields.schema import Schema, Table
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.runtime.sharding import Tables, TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.tiles import Tile
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.shards import Shard
from fieldcut.selection.sizes import padded_width

TABLE = "table/"
_SEEDED_ROWS = 2**16


class Network:
    """Embedding tables and the model that reads them.

    `build` makes the model from the tables. Embeddings start with standard `deviation`.

    `tables` makes another kind of tables from their configs.
    """

    def __init__(
        self,
        schema: Schema,
        settings: Mapping[str, Any],
        build: Callable[[Tables], nn.Module],
        deviation: float,
        world: World,
        seed: int,
        training: TableTraining | None,
        tables: Callable[[list[Any]], Any] | None = None,
        weighted: bool = False,
    ) -> None:
        self.schema, self.settings, self.world = schema, dict(settings), world
        configs = schema.configs()
        self.tables: Tables = (
            tables(configs) if tables else Tables(configs, weighted or schema.weighted, world, training)
        )
        by_name = {table.name: table for table in schema.tables}
        for shard in self.tables.shards if training else ():
            if table := by_name.get(shard.table):
                _initialise(shard, table, schema.fields[table.feature_names[0]].kind, deviation, seed)
            else:
                shard.weights.zero_()  # A wide table.
        with _seeded_by_parameter(seed):
            self.model: Any = build(self.tables).to(world.device)
        self._statistics = [
            statistic
            for layer in self.model.modules()
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
            for statistic in (layer.running_mean, layer.running_var)
            if statistic is not None
        ]

    @property
    def table_bytes(self) -> int:
        """The bytes of the tables that this rank holds."""
        return sum(shard.weights.nbytes for shard in self.tables.shards)

    def extras(self) -> dict[str, torch.Tensor]:
        """Tensors that are stored with it and are no weights."""
        return {}

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def weights(self) -> list[Tile]:
        """All that this rank holds of the network: the tables' shards, and then the model's tensors."""
        shapes = {config.name: (config.num_embeddings, config.embedding_dim) for config in self.tables.configs}
        shards = [
            Tile.of(TABLE + shard.table, shard.weights, shapes[shard.table], (shard.first_row, shard.first_column))
            for shard in self.tables.shards
        ]
        dense = [Tile.of(f"dense/{name}", tensor) for name, tensor in self.model.state_dict().items()]
        return [*(dataclasses.replace(tile, open=partial(self._settled, tile.open())) for tile in shards), *dense]

    def share_statistics(self) -> None:
        """Average batch norm's statistics over the ranks.

        Batch norm measures each rank's own rows. Their mean makes the ranks' models one.
        """
        if self.world.size > 1 and self._statistics:
            sum_over_ranks(self._statistics)
            torch._foreach_div_(self._statistics, self.world.size)

    def _settled(self, weights: torch.Tensor) -> torch.Tensor:
        self.tables.settle()
        return weights


@contextmanager
def _seeded_by_parameter(seed: int) -> Iterator[None]:
    """Within the block, a layer's first weights do not depend on the sizes of the layers that were built before it."""
    numbers = itertools.count()

    def reseed(*_: object) -> None:
        torch.default_generator.manual_seed(zlib.crc32(f"{seed}/{next(numbers)}".encode()))

    with torch.random.fork_rng(devices=[]), nn.modules.module.register_module_parameter_registration_hook(reseed):
        reseed()
        yield


def _initialise(shard: Shard, table: Table, kind: str, deviation: float, seed: int) -> None:
    """Fill a shard with its first values.

    Values depend on the seed, the table's name and the row, and not on how the table is sharded.
    """
    first, stop, width = shard.first_row, shard.first_row + len(shard.weights), padded_width(table.embedding_dim)
    for start in range(first - first % _SEEDED_ROWS, stop, _SEEDED_ROWS):
        random = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{table.name}/{start}".encode()))
        size = min(_SEEDED_ROWS, table.num_embeddings - start)
        block = torch.randn(size, width, generator=random) * (1.0 if kind == "vector" else deviation)
        if kind == "numeric" and not table.knots:
            block[1:] = _smooth_curve(size - 1, width, random)
        elif table.knots:
            block.zero_()  # A value starts as just its number.
            block[1 : table.unseen_id] = _smooth_curve(table.knots, width, random) if start == 0 else 0
        elif table.ids in ("vocabulary", "hash") and start == 0:
            block[:FIRST_ID] = 0  # Training may never see a null or an unseen value.
        block = block.narrow(1, shard.first_column, shard.weights.shape[1])
        shard.weights[max(start - first, 0) : start + size - first] = block[max(first - start, 0) : stop - start]


def _smooth_curve(knots: int, width: int, random: torch.Generator) -> torch.Tensor:
    """Waves along the knots, so that close numbers start with close embeddings."""
    frequencies = torch.randn(width, generator=random) * 2 * math.pi
    phases = torch.rand(width, generator=random) * 2 * math.pi
    return torch.cos(torch.linspace(0, 1, knots).unsqueeze(1) * frequencies + phases)
