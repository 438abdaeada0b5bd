"""`model/`: a network and its encoders as safetensors and plain data."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from fieldcut import FieldcutError
from fieldcut.pipeline.base.ownership import discard
from fieldcut.pipeline.base.storage import Location, digest, file_name, load_document, save_document
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.training.network import Network
from fieldcut.pipeline.training.rounding import half_tables
from fieldcut.pipeline.training.tiles import piece_rows
from fieldcut.selection.shards import Shard

MANIFEST = "model.json"
MODEL_FILES = (
    r"(model\.json|schema\.yaml|(dense|extras)\.safetensors|vocabularies/[^/]*\.parquet"
    r"|(tables|adagrad)/[^/]*@\d+-\d+\.safetensors)"
)


def save_model(
    network: Network,
    about: dict[str, Any],
    folder: Location,
    accumulators: Sequence[torch.Tensor] = (),
    batch_size: int = 1,
) -> None:
    """Write a model folder.

    Each rank writes its own shards, and for a warm start their `accumulators` as for a batch of one row.

    The manifest comes last, so a folder that has one is whole.
    """
    world, written, half = network.world, list[dict[str, Any]](), half_tables(network.schema)
    world.from_leader(lambda: discard(folder, MODEL_FILES))
    for shard, accumulator in zip_longest(network.tables.shards, accumulators):
        rows = piece_rows(4 * shard.weights.shape[1])
        for start in range(0, len(shard.weights) * (world.leads or not shard.replicated), rows):
            block, corner = shard.weights[start : start + rows], (shard.first_row + start, shard.first_column)
            block = block.half() if shard.table in half else block
            entry = {"table": shard.table, "first_row": corner[0], "first_column": corner[1], "rows": len(block)}
            file = f"tables/{file_name(shard.table)}@{corner[0]}-{corner[1]}.safetensors"
            written.append(entry | {"file": file, "sha256": write_tensors({"weight": block}, folder / file)})
            if accumulator is not None:
                state = {"summed_squares": accumulator[start : start + rows] * batch_size**2}
                written[-1]["adagrad_sha256"] = write_tensors(state, folder / _adagrad_file(file))
    shards = sorted((entry for of_rank in world.gather(written) for entry in of_rank), key=lambda entry: entry["file"])

    def finish() -> None:
        network.schema.save(folder / "schema.yaml")
        dense = write_tensors(network.model.state_dict(), folder / "dense.safetensors")
        manifest = {"model": network.settings, **about, "dense_sha256": dense, "shards": shards}
        manifest |= {"half": half} if half else {}
        if extras := network.extras():
            manifest["extras_sha256"] = write_tensors(extras, folder / "extras.safetensors")
        save_document(folder / MANIFEST, {"id": digest(manifest, network.schema.fingerprint)} | manifest)

    world.from_leader(finish)


@dataclass(frozen=True)
class StoredModel:
    folder: Location
    manifest: dict[str, Any]
    schema: Schema

    @classmethod
    def open(cls, model: "str | Path | StoredModel", command: str) -> "StoredModel":
        """Open a model folder, unless it is open. `command` is the one that trains the wanted kind of model."""
        if isinstance(model, StoredModel):
            return model
        folder = Location.of(model)
        if not (folder / MANIFEST).exists():
            raise FieldcutError(f"{folder} holds no model. Give the model/ folder of a finished run.")
        manifest = load_document(folder / MANIFEST)
        if manifest.get("command", "train") != command:
            use = "recommend" if command == "train" else "predict"
            raise FieldcutError(f"{folder} holds another kind of model. Use it with `fieldcut {use}`.")
        return cls(folder, manifest, Schema.load(folder / "schema.yaml"))

    def dense(self) -> dict[str, torch.Tensor]:
        return self.read("dense.safetensors", self.manifest["dense_sha256"])

    def extras(self) -> dict[str, torch.Tensor]:
        checksum = self.manifest.get("extras_sha256")
        return self.read("extras.safetensors", checksum) if checksum else {}

    def blocks(self, table: str, first_row: int = 0, stop_row: float = float("inf")) -> Iterator[Shard]:
        """The stored parts of a table that reach into the given rows."""
        for entry in self.manifest["shards"]:
            if entry["table"] == table and first_row - entry["rows"] < entry["first_row"] < stop_row:
                weights = self.read(entry["file"], entry["sha256"])["weight"]
                yield Shard(table, entry["first_row"], entry["first_column"], weights)

    def accumulators(self, table: str) -> Iterator[torch.Tensor]:
        """The Adagrad state of each of the table's `blocks`, as for a batch of one row."""
        for entry in self.manifest["shards"]:
            if entry["table"] == table:
                yield self.read(_adagrad_file(entry["file"]), entry["adagrad_sha256"])["summed_squares"]

    def fill(self, network: Network) -> None:
        network.model.load_state_dict(self.dense())
        for shard in network.tables.shards:
            for block in self.blocks(shard.table, shard.first_row, shard.first_row + len(shard.weights)):
                shard.copy_from(block)

    def read(self, file: str, sha256: str) -> dict[str, torch.Tensor]:
        try:
            data = (self.folder / file).read_bytes()
            if hashlib.sha256(data).hexdigest() != sha256:
                raise SafetensorError("it is not the file that was saved")
            return safetensors.torch.load(data)
        except (SafetensorError, FileNotFoundError) as error:
            raise FieldcutError(
                f"Cannot read {self.folder / file}: {error}. Copy the model folder again, whole."
            ) from None


def _adagrad_file(table_file: str) -> str:
    return f"adagrad/{table_file.removeprefix('tables/')}"


def write_tensors(tensors: dict[str, torch.Tensor], location: Location) -> str:
    data = safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})
    location.write_bytes(data)
    return hashlib.sha256(data).hexdigest()
