"""`torch.distributed.checkpoint` on any `Location`."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.runtime.world import World


def save_state(state: dict[str, Any], folder: Location, world: World) -> None:
    writer = _on(folder, dcp.FileSystemWriter(folder.path, sync_files=not folder.scheme))
    with _first_cause(folder):
        dcp.save(state, storage_writer=writer, process_group=world.objects, no_dist=not world.has_group)


def load_state(state: dict[str, Any], folder: Location, world: World) -> None:
    """Tensors are filled in place, whatever ranks they were saved from."""
    with _first_cause(folder):
        dcp.load(
            state,
            storage_reader=_on(folder, dcp.FileSystemReader(folder.path)),
            process_group=world.objects,
            no_dist=not world.has_group,
        )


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
        """An object store has no folders."""

    def exists(self, path: Any) -> bool:
        return self._root.at(str(path)).exists()

    def rm_file(self, path: Any) -> None:
        self._root.filesystem.delete_file(str(path))
