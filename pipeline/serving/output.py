"""Parquet output that many ranks write in parts, and that appears only when all the parts are there."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base.locks import locked
from fieldcut.pipeline.base.storage import Location, digest, save_document
from fieldcut.pipeline.data.sources.files import PARQUET_SUFFIXES, InputFile
from fieldcut.pipeline.runtime.world import World

MODEL_KEY = b"fieldcut.model"
_NOTES, _DONE = b"fieldcut.notes", "_SUCCESS"


class Output:
    """One file if `text` has a Parquet suffix and no part lies in a partition folder; otherwise a folder.

    `parts` holds each part's folder, such as `day=3/`, and a key for all that decides its content. Finished parts
    wait in a hidden folder beside the output, and are not written again while their key stays the same.
    """

    def __init__(self, text: str, parts: Sequence[tuple[str, Any]], schema: pa.Schema, world: World) -> None:
        self.location, self._schema, self._world = Location.of(text), schema, world
        is_folder = any(folder for folder, _ in parts) or self.location.is_folder()
        self._is_file = text.lower().endswith(PARQUET_SUFFIXES) and not is_folder
        self._hidden = self.location.parent / f".{self.location.name}.unfinished"
        self._staged = self._hidden / "parts"
        self._names = world.from_leader(
            lambda: [
                f"{folder}part-{number:06}-{digest(key)[:12]}.parquet" for number, (folder, key) in enumerate(parts)
            ]
        )

    @contextmanager
    def claimed(self) -> Iterator[list[int]]:
        """Yields the numbers of the parts that are still to be written."""
        with locked(self._hidden, self._world, f"Another job is writing to {self.location}. Choose another output=."):
            try:
                yield self._world.from_leader(self._missing)
            except FieldcutError:
                if self._world.size == 1 and not self._staged.files():
                    self._hidden.delete()
                raise
        self._world.from_leader(self._hidden.delete)

    @contextmanager
    def part(self, number: int, notes: Mapping[str, Any]) -> Iterator[pq.ParquetWriter]:
        """`notes` are stored with the part as they stand when it ends."""
        with (self._staged / self._names[number]).writing() as stream, pq.ParquetWriter(stream, self._schema) as writer:
            yield writer
            writer.add_key_value_metadata({_NOTES: json.dumps(notes)})

    def notes(self) -> list[dict[str, Any]]:
        """Of every part. All ranks must have finished theirs."""
        self._world.gather(None)
        return self._world.map(lambda name: json.loads(_metadata(self._staged / name)[_NOTES]), self._names)

    def publish(self, summary: dict[str, Any]) -> None:
        """A folder's `_SUCCESS` holds the summary."""
        self._world.from_leader(self._join if self._is_file else lambda: self._move(summary))

    def _missing(self) -> list[int]:
        self._refuse_to_overwrite()
        staged = {info.path.removeprefix(f"{self._staged.path}/") for info in self._staged.files()}
        for name in staged.difference(self._names):
            (self._staged / name).delete()
        return [number for number, name in enumerate(self._names) if name not in staged]

    def _refuse_to_overwrite(self) -> None:
        """Only what fieldcut wrote may be replaced."""
        files = [self.location.info()] if self.location.info().is_file else self.location.files()
        for info in files:
            if info.base_name != _DONE and MODEL_KEY not in _metadata(self.location.at(info.path)):
                raise FieldcutError(
                    f"{self.location} exists and does not hold fieldcut scores. Choose another output=."
                )

    def _join(self) -> None:
        with self.location.writing() as stream, pq.ParquetWriter(stream, self._schema) as writer:
            for name in self._names:
                with (self._staged / name).open() as file:
                    for batch in pq.ParquetFile(file).iter_batches(2**18):
                        writer.write_table(pa.table(batch).cast(self._schema))

    def _move(self, summary: dict[str, Any]) -> None:
        target, summary = self.location, summary | {"parts": self._names}
        if not target.scheme:
            save_document(self._staged / _DONE, summary)
            if target.exists():
                target.filesystem.move(target.path, (self._hidden / uuid.uuid4().hex).path)
            target.filesystem.move(self._staged.path, target.path)
            return
        # An object store cannot rename a folder, so there the marker is what says that it is whole.
        (target / _DONE).delete()
        target.delete()
        for name in self._names:
            target.filesystem.copy_file((self._staged / name).path, (target / name).path)
        save_document(target / _DONE, summary)


def beside(files: Sequence[InputFile], output: str) -> list[InputFile]:
    """The input without any earlier output that lies within it."""
    place = str(Location.of(output))
    if not (others := [file for file in files if not f"{file.location}/".startswith(f"{place}/")]):
        raise FieldcutError(f"{place} is both the input and the output. Choose another output=.")
    return others


def _metadata(location: Location) -> Mapping[bytes, bytes]:
    try:
        with location.open() as file:
            return pq.read_metadata(file).metadata or {}
    except pa.ArrowInvalid:
        return {}
