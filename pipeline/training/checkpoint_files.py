"""`torch.distributed.checkpoint` on any `Location`, a bounded piece at a time."""

import dataclasses
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.runtime.memory import PIECE_BYTES
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.tiles import Tile


def save_state(tiles: Sequence[Tile], others: dict[str, bytes], folder: Location, world: World) -> None:
    # The writer holds on to a piece of each tensor until its file is done.
    one_file = sum(tile.bytes for tile in tiles) <= 2 * PIECE_BYTES
    writer = _on(folder, dcp.FileSystemWriter(folder.path, one_file, sync_files=not folder.scheme))
    planner = _Saving([piece for tile in tiles for piece in tile.pieces()])
    with _first_cause(folder):
        dcp.save(
            others, storage_writer=writer, planner=planner, process_group=world.objects, no_dist=not world.has_group
        )


def load_state(tiles: Sequence[Tile], others: dict[str, bytes], folder: Location, world: World) -> None:
    """Fills both, whatever ranks they were saved from."""
    reader, planner = _on(folder, dcp.FileSystemReader(folder.path)), _Loading(tiles)
    with _first_cause(folder):
        dcp.load(
            others, storage_reader=reader, planner=planner, process_group=world.objects, no_dist=not world.has_group
        )


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, tiles: Sequence[Tile]) -> None:
        super().__init__()
        self._tiles = _by_index(tiles)

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        items = [
            dcp.WriteItem(
                index,
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(tile), TensorProperties(tile.dtype), torch.Size(tile.whole)),
            )
            for index, tile in self._tiles.items()
        ]
        return dataclasses.replace(plan, items=[*plan.items, *items])

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        tile = self._tiles.get(write_item.index)
        return tile.open() if tile else super().resolve_data(write_item)


class _Loading(dcp.DefaultLoadPlanner):
    metadata: Any

    def __init__(self, tiles: Sequence[Tile]) -> None:
        super().__init__()
        self._tiles = _by_index(tiles)

    def create_local_plan(self) -> dcp.LoadPlan:
        plan, stored = super().create_local_plan(), self.metadata.state_dict_metadata
        for tile in self._tiles.values():
            if tuple(stored[tile.name].size) != tile.whole:
                raise ValueError(f"{tile.name} has another shape there")
            plan.items += create_read_items_for_chunk_list(tile.name, stored[tile.name], [_chunk(tile)])
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._tiles[index].open()


def _by_index(tiles: Sequence[Tile]) -> dict[MetadataIndex, Tile]:
    return {MetadataIndex(tile.name, tile.corner): tile for tile in tiles if tile.bytes}


def _chunk(tile: Tile) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(tile.corner), torch.Size(tile.shape))


def _on(folder: Location, storage: Any) -> Any:
    if folder.scheme:
        storage.fs = _ObjectStore(folder)
    return storage


@contextmanager
def _first_cause(folder: Location) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except dcp.CheckpointException as failures:
        error = next(iter(failures.failures.values()))[0]
        raise (
            error
            if isinstance(error, OSError)
            else OSError(f"A checkpoint failed: {error}. Remove {folder.parent} to start that stage again.")
        ) from None


class _ObjectStore(FileSystem):
    def __init__(self, root: Location) -> None:
        self._root = root

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        store = self._root.filesystem
        with store.open_input_file(str(path)) if "r" in mode else store.open_output_stream(str(path)) as stream:
            yield stream

    def rename(self, path: Any, new_path: Any) -> None:
        self._root.filesystem.move(str(path), str(new_path))

    def mkdir(self, path: Any) -> None:
        """Does nothing, since an object store has no folders."""

    def exists(self, path: Any) -> bool:
        return self._root.at(str(path)).exists()

    def rm_file(self, path: Any) -> None:
        self._root.filesystem.delete_file(str(path))
