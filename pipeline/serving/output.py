"""Parquet output that many ranks write in parts, and that appears only when all the parts are there."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base import ownership
from fieldcut.pipeline.base.locks import LOCK, locked
from fieldcut.pipeline.base.ownership import Seal
from fieldcut.pipeline.base.storage import PARTIAL, Location, digest
from fieldcut.pipeline.data.sources.files import PARQUET_SUFFIXES, InputFile
from fieldcut.pipeline.runtime.world import World

MODEL_KEY = b"fieldcut.model"
_NOTES = b"fieldcut.notes"
_STAGED_FILES = rf"parts/(.*/)?(part-\d+-[0-9a-f]{{12}}\.parquet|{PARTIAL}|{ownership.SUCCESS})"


@dataclass(frozen=True)
class OutputPart:
    """One file of the output.

    `folder` is such as `day=3/`. `sources` hold its rows, and `key` is all else that decides its content.
    """

    folder: str
    sources: Sequence[InputFile]
    key: Any


class Output:
    """One file if `output` has a Parquet suffix and no part lies in a partition folder; otherwise a folder.

    Finished parts wait in a hidden folder beside the output, and are not written again while nothing changes.
    """

    def __init__(
        self, command: str, given: str, output: str, parts: Sequence[OutputPart], schema: pa.Schema, world: World
    ) -> None:
        self.location, self._command, self._schema, self._world = (
            Location.of(output).through_links(),
            command,
            schema,
            world,
        )
        is_folder = any(part.folder for part in parts) or self.location.is_folder()
        self._is_file = self.location.name.lower().endswith(PARQUET_SUFFIXES) and not is_folder
        self._hidden = self.location.parent / f".{self.location.name}.unfinished"
        self._staged = self._hidden / "parts"

        def seal(number: int, part: OutputPart) -> Seal:
            content = digest(part.key, [file.identity for file in part.sources])
            sources = [digest(file.location.resolved()) for file in part.sources]
            return Seal(
                command,
                ownership.place_of(self.location),
                f"{part.folder}part-{number:06}-{content[:12]}.parquet",
                digest(Location.of(given).resolved()),
                sources,
            )

        self._seals = world.from_leader(lambda: [seal(number, part) for number, part in enumerate(parts)])

    @contextmanager
    def claimed(self) -> Iterator[list[int]]:
        """Yields the numbers of the parts that are still to be written."""
        with locked(self._hidden, self._world, f"Another job is writing to {self.location}. Choose another output=."):
            try:
                yield self._world.from_leader(self._missing)
            except FieldcutError:
                if self._world.size == 1 and not self._staged.files():
                    self._clear()
                raise
        self._world.from_leader(self._clear)

    @contextmanager
    def part(self, number: int, notes: Mapping[str, Any]) -> Iterator[pq.ParquetWriter]:
        """A writer for one part. `notes` are stored with the part as they stand when it ends."""
        seal = self._seals[number]
        with ownership.sealed_parquet(self._staged / seal.name, self._schema, seal) as writer:
            yield writer
            writer.add_key_value_metadata({_NOTES: json.dumps(notes)})

    def notes(self) -> list[dict[str, Any]]:
        """The notes of every part. All ranks must have finished theirs."""

        def of_part(seal: Seal) -> dict[str, Any]:
            with (self._staged / seal.name).open() as file:
                return json.loads(pq.read_metadata(file).metadata[_NOTES])

        self._world.gather(None)
        return self._world.map(of_part, self._seals)

    def publish(self, summary: dict[str, Any]) -> None:
        """Put the finished output in place. A folder's `_SUCCESS` holds the summary."""
        if self._world.leads and self._is_file:
            self._join()
        elif self._world.leads:
            ownership.publish_parts(self._staged, self.location, self._seals, summary)

    def _missing(self) -> list[int]:
        if self._is_file:
            ownership.check_file(self.location, self._command)
        else:
            ownership.replaced_parts(self.location, self._seals)
        ownership.discard(self._hidden, _STAGED_FILES, keep={f"parts/{seal.name}" for seal in self._seals})
        staged = set(map(self._staged.name_of, self._staged.files()))
        return [number for number, seal in enumerate(self._seals) if seal.name not in staged]

    def _join(self) -> None:
        # Someone may have put a file there while the job ran.
        ownership.check_file(self.location, self._command)
        with ownership.sealed_parquet(
            self.location, self._schema, Seal(self._command, ownership.place_of(self.location), self.location.name)
        ) as writer:
            for seal in self._seals:
                with (self._staged / seal.name).open() as file:
                    for batch in pq.ParquetFile(file).iter_batches(2**18):
                        writer.write_table(pa.table(batch).cast(self._schema))

    def _clear(self) -> None:
        ownership.discard(self._hidden, f"{_STAGED_FILES}|{re.escape(LOCK)}")
        self._hidden.delete_if_empty()


def beside(files: Sequence[InputFile], output: str) -> list[InputFile]:
    """The input without any earlier output that lies within it."""
    place = Location.of(output).resolved()
    if not (others := [file for file in files if not f"{file.location.resolved()}/".startswith(f"{place}/")]):
        raise FieldcutError(f"{place} is both the input and the output. Choose another output=.")
    return others
