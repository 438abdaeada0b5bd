"""Tables train in FP32, and are then rounded to their data types, so that what is judged is what is served."""

import torch

from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.training.network import Network
from fieldcut.pipeline.training.tiles import Tile


def half_tables(schema: Schema) -> list[str]:
    """The tables whose rounded values a model stores in FP16."""
    return [table.name for table in schema.all_tables if table.data_type in ("FP16", "INT8")]


@torch.no_grad()
def round_tables(network: Network) -> None:
    half = set(half_tables(network.schema))
    of_integers = {table.name for table in network.schema.all_tables if table.data_type == "INT8"}
    for shard in network.tables.shards:
        for piece in Tile.of(shard.table, shard.weights).pieces() if shard.table in half else ():
            values = piece.open()
            values.copy_((_through_int8(values) if shard.table in of_integers else values).half())


def _through_int8(values: torch.Tensor) -> torch.Tensor:
    """Values rounded as TorchRec quantises rows to int8."""
    packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values.cpu().contiguous(), 8)
    return torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, 8)
