"""Find the files that a path, folder, glob or URL names."""

import fnmatch
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyarrow import fs

from fieldcut import FieldcutError, redact
from fieldcut.pipeline.base.storage import Location

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_DATA_SUFFIXES = (*PARQUET_SUFFIXES, *JSON_SUFFIXES, *COMPRESSED_SUFFIXES, ".csv", ".tsv", ".txt", ".dat", "")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class InputFile:
    """`stamp` changes whenever the content may have. `partitions` come from the `folders` below the given
    path, and `outer_partitions` from the given path itself."""

    location: Location
    stamp: tuple[int | None, ...]
    partitions: dict[str, str | None]
    outer_partitions: dict[str, str | None]
    folders: tuple[str, ...]

    @property
    def identity(self) -> tuple[object, ...]:
        return str(self.location), self.stamp


def find_files(text: str, pattern: str | None = None) -> list[InputFile]:
    """In natural order, so that day_2 comes before day_10. `pattern` picks files from a folder, if any match."""
    root = Location.of(text)
    if root.info().is_file:
        return [input_file(root, root.parent)]
    if root.is_folder():
        found = [info for info in _visible_files(root) if _looks_like_data(info.base_name)]
        found = [info for info in found if fnmatch.fnmatch(info.base_name, pattern or "*")] or found
    elif wildcard := re.search(r"[*?\[]", root.path):
        matcher = re.compile(glob_translate(root.path) + "|" + glob_translate(f"{root.path}/**"))
        root = root.at(root.path[: wildcard.start()]).parent
        found = [info for info in _visible_files(root) if matcher.match(info.path)]
    else:
        raise FieldcutError(f"{redact(text)} does not exist. Check the path.")
    if not found:
        raise FieldcutError(f"{redact(text)} holds no Parquet, CSV, TSV or JSON Lines files. Check the path.")
    found.sort(key=lambda info: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), info.path), info.path))
    return [input_file(root.at(info.path), root, info) for info in found]


def input_file(location: Location, root: Location, info: fs.FileInfo | None = None) -> InputFile:
    info = info or location.info()
    # Tools that rewrite a file can keep its size and modification time, but not this.
    changed = None if location.scheme else Path(location.path).stat().st_ctime_ns
    below = location.parent.path.removeprefix(root.path)
    stamp = (info.size, info.mtime_ns, changed)
    return InputFile(location, stamp, _partitions(below), _partitions(root.path), tuple(below.split("/")))


def _visible_files(root: Location) -> list[fs.FileInfo]:
    files = {PurePosixPath(info.path).relative_to(root.path).parts: info for info in root.files()}
    if any("_delta_log" in parts or ".hoodie" in parts or parts[-1].endswith(".metadata.json") for parts in files):
        raise FieldcutError(
            f"{root} is a Delta, Hudi or Iceberg table, whose folder also holds deleted rows. "
            "Export a snapshot as plain Parquet."
        )
    return [
        info
        for parts, info in files.items()
        if info.size and not any(part.startswith((".", "_")) and "=" not in part for part in parts)
    ]


def _looks_like_data(name: str) -> bool:
    name = name.lower()
    return PurePosixPath(name).suffix in _DATA_SUFFIXES and not name.startswith(("readme", "license", "licence"))


def _partitions(folders: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders.split("/") if "=" in folder)
    values = {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}
    if all(values.get(key) for key in ("year", "month", "day")):
        values.setdefault("date", "{:0>4}-{:0>2}-{:0>2}".format(*map(values.pop, ("year", "month", "day"))))
    return values
