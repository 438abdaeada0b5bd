"""A click model whose tables are int8, through TorchRec's quantisation: one byte a value, and four more a row."""

import dataclasses
import logging
from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import DataType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.pipeline.base.storage import Location, digest, file_name, save_document
from fieldcut.pipeline.clicks.network import ClickNetwork, base_logits, click_settings
from fieldcut.pipeline.runtime.planning import buildable, module_name, renamed
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.model_store import MANIFEST, StoredModel, write_tensors
from fieldcut.pipeline.training.tiles import Tile

_DENSE, _PARTS = "dense.safetensors", ("weight", "scale_and_bias")
# An unsharded collection calls a function of torch's that logs a warning about its own name.
logging.getLogger("torch.fx._symbolic_trace").addFilter(lambda record: "is_fx_tracing" not in record.getMessage())


class QuantisedTables:
    """Int8 tables, whole on every rank. The pooled output stays in float."""

    shards = ()

    def __init__(self, stored: StoredModel, configs: list[Any], device: torch.device) -> None:
        from torchrec.quant.embedding_modules import EmbeddingBagCollection

        self.configs = buildable(configs)
        self._keys = [key for keys in get_embedding_names_by_table(self.configs) for key in keys]
        self._module = EmbeddingBagCollection(
            [dataclasses.replace(config, data_type=DataType.INT8) for config in renamed(self.configs)],
            stored.schema.weighted,
            device,
            table_name_to_quantized_weights={module_name(c.name): _load(stored, c) for c in self.configs},
            # By default rows are padded to 16 bytes, which a GPU's kernel needs.
            row_alignment=1 if device.type == "cpu" else 16,
        )

    def __call__(self, features: KeyedJaggedTensor, rows: int) -> KeyedTensor:
        pooled = self._module(features)
        return KeyedTensor(self._keys, pooled.length_per_key(), pooled.values()[:rows])


def _load(stored: StoredModel, config: Any) -> tuple[torch.Tensor, ...]:
    """One table's quantised rows. A table's files hold its rows in order."""
    wholes, done = (
        [torch.empty(config.num_embeddings, size, dtype=torch.uint8) for size in (config.embedding_dim, 4)],
        0,
    )
    for entry in (entry for entry in stored.manifest["shards"] if entry["table"] == config.name):
        file = stored.read(entry["file"], entry["sha256"])
        rows = slice(done, done := done + len(file["weight"]))
        for whole, part in zip(wholes, _PARTS, strict=True):
            whole[rows] = file[part]
    return tuple(wholes)


def load_quantised(stored: StoredModel, world: World, allow: str | None) -> ClickNetwork:
    network = ClickNetwork(
        stored.schema,
        click_settings(stored, allow),
        base_logits(stored),
        World.alone(world.device),
        tables=lambda configs: QuantisedTables(stored, configs, world.device),
    )
    stored.fill(network)
    return network


def save_quantised(network: ClickNetwork, stored: StoredModel, folder: Location) -> None:
    """Write a model folder like the original's. The network's tables must be whole."""
    from torchrec.quant.embedding_modules import quantize_state_dict

    shards = []
    for shard in network.tables.shards:
        for piece in Tile.of(shard.table, shard.weights).pieces():
            holder, quantised = nn.ModuleDict({"table": nn.Embedding.from_pretrained(piece.open())}), dict[str, Any]()
            quantize_state_dict(holder, quantised, {"table": DataType.INT8})
            first = piece.corner[0]
            file = f"tables/{file_name(shard.table)}{f'@{first}' if first else ''}.safetensors"
            sha256 = write_tensors(dict(zip(_PARTS, quantised["table"], strict=True)), folder / file)
            shards.append({"table": shard.table, "file": file, "sha256": sha256})
    network.schema.save(folder / "schema.yaml")
    (stored.folder / _DENSE).copy_to(folder / _DENSE)
    changed = {"id": digest(stored.manifest["id"], "int8"), "quantised": "int8", "shards": shards}
    save_document(folder / MANIFEST, stored.manifest | changed)
