"""`model/`: a network and its encoders as safetensors and plain data."""

from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from fieldcut import FieldcutError
from fieldcut.models.registry import MODELS
from fieldcut.pipeline.data.schema import Schema
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.storage import Location, load_document, save_document
from fieldcut.pipeline.training.network import ClickNetwork

MANIFEST = "model.json"


def save_model(network: ClickNetwork, reading: dict[str, Any], folder: Location) -> None:
    """Each rank writes its own shards. The manifest comes last, so a folder that has one is whole."""
    shards = []
    for shard in network.tables.shards:
        file = f"tables/{shard.table}@{shard.first_row}.safetensors"
        (folder / file).write_bytes(safetensors.torch.save({"weight": shard.weights.cpu().clone()}))
        shards.append({"table": shard.table, "first_row": shard.first_row, "rows": len(shard.weights), "file": file})
    shards = [shard for of_rank in network.world.gather(shards) for shard in of_rank]

    def finish() -> None:
        network.schema.save(folder / "schema.yaml")
        (folder / "dense.safetensors").write_bytes(safetensors.torch.save(network.model.state_dict()))
        manifest = {"model": network.settings, "base_logit": network.base_logit, "reading": reading, "shards": shards}
        save_document(folder / MANIFEST, manifest)

    network.world.from_leader(finish)


def load_model(folder: Location, world: World) -> tuple[ClickNetwork, dict[str, Any]]:
    """The network, sharded for this world, and the settings that its raw rows are read with."""
    if not (folder / MANIFEST).exists():
        raise FieldcutError(f"{folder} holds no model. Give the model/ folder of a finished run.")
    manifest = load_document(folder / MANIFEST)
    if manifest["model"]["name"] not in MODELS:
        raise FieldcutError(f"{folder} holds a '{manifest['model']['name']}' model, unknown here. Upgrade fieldcut.")
    network = ClickNetwork(Schema.load(folder / "schema.yaml"), manifest["model"], manifest["base_logit"], world)
    network.model.load_state_dict(_read_tensors(folder / "dense.safetensors"))
    stored: dict[str, list[dict[str, Any]]] = {}
    for entry in manifest["shards"]:
        stored.setdefault(entry["table"], []).append(entry)
    for shard in network.tables.shards:
        for entry in stored[shard.table]:
            start = max(shard.first_row, entry["first_row"])
            rows = min(shard.first_row + len(shard.weights), entry["first_row"] + entry["rows"]) - start
            if rows > 0:
                saved = _read_tensors(folder / entry["file"])["weight"].narrow(0, start - entry["first_row"], rows)
                shard.weights.narrow(0, start - shard.first_row, rows).copy_(saved)
    return network, manifest["reading"]


def _read_tensors(location: Location) -> dict[str, Any]:
    try:
        return safetensors.torch.load(location.read_bytes())
    except (SafetensorError, FileNotFoundError) as error:
        raise FieldcutError(f"Cannot read {location}: {error}. Copy the model folder again, whole.") from None
