"""What a job may replace or remove: only files that the same job wrote, and that nobody has changed since.

A Parquet output proves that by a seal in its footer, an export by the checksums in its summary, and a run folder by
its config. Nothing else in the pipeline deletes a file that a user can see.
"""

import dataclasses
import hashlib
import io
import json
import posixpath
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base.cache import SHELF_NAMES
from fieldcut.pipeline.base.locks import LOCK
from fieldcut.pipeline.base.storage import PARTIAL, Location, digest, load_document, save_document

CONFIG, EXPORT_SUMMARY, SUCCESS = "config.yaml", "export.json", "_SUCCESS"
SEAL, _EXPORTING = b"fieldcut.seal", ".unfinished-export.json"
_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class Seal:
    """The proof of origin that an output file carries.

    `place` stands for the output, and `name` is a file's path within it.

    `input` stands for the job's `input=`, and `sources` for the files whose rows these are.
    """

    command: str
    place: str
    name: str
    input: str = ""
    sources: Sequence[str] = ()


@contextmanager
def sealed_parquet(location: Location, schema: pa.Schema, seal: Seal) -> Iterator[pq.ParquetWriter]:
    with (
        location.writing() as stream,
        pq.ParquetWriter(pa.PythonFile(summing := _Summing(stream), "w"), schema) as writer,
    ):
        yield writer
        # A table that is read and saved again keeps its metadata, so only a checksum tells it from the original.
        content = {"bytes": summing.length, "crc": summing.crc, "columns": schema.names}
        writer.add_key_value_metadata({SEAL: json.dumps(dataclasses.asdict(seal) | content)})


def place_of(output: Location) -> str:
    """What identifies an output by where it lies. A copy of an output lies in another place, and is the user's."""
    return digest(output.resolved())


def check_file(output: Location, command: str) -> None:
    """Raises FieldcutError unless a job may write this one Parquet file."""
    if output.exists() and not _seal_of(output, Seal(command, place_of(output), output.name), whole=True):
        raise _in_the_way(output, command)


def replaced_parts(output: Location, parts: Collection[Seal]) -> list[str]:
    """The earlier parts of a folder that these replace. Other partitions stay. Raises FieldcutError for all else."""
    job, folders = next(iter(parts)), {posixpath.dirname(part.name) for part in parts}
    sources, layouts, replaced = {source for part in parts for source in part.sources}, set(map(_layout, folders)), []
    if output.info().is_file:
        raise _in_the_way(output, job.command)
    for name in map(output.name_of, output.files()):
        folder = posixpath.dirname(name)
        if name == SUCCESS and not _is_document(output / name):
            raise _in_the_way(output / name, job.command)
        if re.search(r"(^|/)(\.|_[^/=]*(/|$))", name):
            continue  # Readers pass over hidden files, and so do we.
        seal = _seal_of(output / name, Seal(job.command, job.place, name), whole=folder in folders)
        if seal is None:
            raise _in_the_way(output / name, job.command)
        if folder in folders and (seal.input == job.input or sources.issuperset(seal.sources)):
            replaced.append(name)
        elif folder in folders or _layout(folder) not in layouts:
            raise FieldcutError(f"{output / name} holds the results for another input. Choose another output=.")
    return replaced


def publish_parts(staged: Location, output: Location, parts: Collection[Seal], summary: dict[str, Any]) -> None:
    """Move finished parts into the output folder.

    The folder has no `_SUCCESS` while it changes. A new one on a disk appears whole.
    """
    names, replaced = [part.name for part in parts], replaced_parts(output, parts)
    if not output.scheme and not output.exists():
        save_document(staged / SUCCESS, summary | {"parts": names})
        return output.filesystem.move(staged.path, output.path)
    (output / SUCCESS).delete()
    for name in names:
        (staged / name).move_to(output / name)
    for name in set(replaced).difference(names):
        (output / name).delete()
    earlier = {name for name in map(output.name_of, output.files()) if re.search(r"(^|/)part-[^/]*$", name)}
    save_document(output / SUCCESS, summary | {"parts": [*sorted(earlier.difference(names)), *names]})


def exported_files(output: Location) -> dict[str, list[str]]:
    """The checksums that each file of earlier exports here may have. Raises FieldcutError for anyone else's folder."""
    known: dict[str, list[str]] = {}
    ledgers = [output / name for name in (EXPORT_SUMMARY, _EXPORTING) if (output / name).exists()]
    for ledger in ledgers:
        if not _is_document(ledger) or (content := load_document(ledger)).get("place") != place_of(output):
            raise _in_the_way(ledger, "export")
        known |= content["files"]
    if not ledgers:
        require_empty(output, "output")
    return known


def publish_export(staged: Location, output: Location, summary: dict[str, Any]) -> None:
    """Replaces the formats that are written again. The summary comes last."""
    new = {name: [_sha256(staged / name)] for name in map(staged.name_of, staged.files())}
    known = {name: sums for name, sums in exported_files(output).items() if (output / name).exists()}
    formats = {name.partition("/")[0] for name in new}
    kept = {name: sums for name, sums in known.items() if name.partition("/")[0] not in formats}
    earlier = next((load_document(output / n) for n in (EXPORT_SUMMARY, _EXPORTING) if (output / n).exists()), summary)
    if kept and earlier["model"] != summary["model"]:
        raise FieldcutError(
            f"{output / min(kept)} is of another model. Export that format too, or choose another output=."
        )
    for name in {*new, *known} - kept.keys():
        if (output / name).exists() and (
            (output / name).is_folder() or _sha256(output / name) not in known.get(name, ())
        ):
            raise _in_the_way(output / name, "export")
    # A killed export leaves either version of a file, and can be run again.
    either = {name: [*known.get(name, ()), *new.get(name, ())] for name in {*known, *new}}
    save_document(output / _EXPORTING, {"model": summary["model"], "place": place_of(output), "files": either})
    for name in [EXPORT_SUMMARY, *(known.keys() - kept.keys())]:
        (output / name).delete()
    for name in new:
        (staged / name).copy_to(output / name)
    save_document(output / EXPORT_SUMMARY, summary | {"place": place_of(output), "files": kept | new})
    (output / _EXPORTING).delete()


def require_empty(folder: Location, key: str) -> None:
    if folder.info().is_file or any(
        not re.fullmatch(f"{re.escape(LOCK)}|{PARTIAL}", info.base_name) for info in folder.files()
    ):
        raise FieldcutError(f"{key}={folder} holds other files. Choose a new or empty folder.")


def discard(folder: Location, pattern: str, keep: Collection[str] = ()) -> None:
    """Remove a job's working files, whose paths below the folder match, and the folders that this leaves empty."""
    names = [name for name in map(folder.name_of, folder.files()) if re.fullmatch(pattern, name) and name not in keep]
    for name in names:
        (folder / name).delete()
    for inner in sorted({str(parent) for name in names for parent in PurePosixPath(name).parents}, reverse=True):
        (folder / inner).delete_if_empty()


def job_folders(root: Location, names: Collection[str]) -> tuple[str, ...]:
    """Of the files below an input folder, the starts of the paths of those in run folders, exports and caches."""
    marks = [name for name in names if posixpath.basename(name) in (CONFIG, EXPORT_SUMMARY) and "/" in name]
    shelves = (re.match(rf"(.*/)?({'|'.join(SHELF_NAMES)})/", name) for name in names)
    own = {f"{posixpath.dirname(name)}/" for name in marks if _is_document(root / name)}
    return tuple(sorted(own | {found[0] for found in shelves if found}))


class _Summing(io.RawIOBase):
    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream, self.length, self.crc = stream, 0, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.length, self.crc = self.length + len(data), zlib.crc32(data, self.crc)
        return self._stream.write(data)


def _seal_of(location: Location, wanted: Seal, whole: bool) -> Seal | None:
    """A file's seal.

    None unless the wanted command wrote the file to this place and name; and if `whole`, just as it is.
    """
    try:
        with location.open() as file:
            reader = pq.ParquetFile(file)
            found: Mapping[str, Any] = json.loads((reader.metadata.metadata or {})[SEAL])
            crc = 0
            for start in range(0, found["bytes"] * whole, _BLOCK_BYTES):
                crc = zlib.crc32(file.read_at(min(_BLOCK_BYTES, found["bytes"] - start), start), crc)
            # Rows that were added later would lie between the summed bytes and the footer.
            is_intact = found["bytes"] + reader.metadata.serialized_size + 8 == file.size() and (
                not whole or crc == found["crc"]
            )
    except (KeyError, OSError, pa.ArrowInvalid):
        return None
    seal = Seal(**{key: found[key] for key in vars(wanted)})
    is_own = is_intact and found["columns"] == reader.schema_arrow.names
    return seal if is_own and dataclasses.replace(seal, input="", sources=()) == wanted else None


def _is_document(location: Location) -> bool:
    with location.open() as file:
        return re.match(rb'[{\s"]*format_version', file.read(32)) is not None


def _sha256(location: Location) -> str:
    checksum = hashlib.sha256()
    with location.open() as file:
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()


def _layout(folder: str) -> str:
    return re.sub("=[^/]*", "", folder)


def _in_the_way(location: Location, command: str) -> FieldcutError:
    return FieldcutError(
        f"{location} is in the way: fieldcut {command} did not write it there, or it has changed since. "
        "Choose another output=, or remove it."
    )
