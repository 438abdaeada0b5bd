"""Find the files that a path, folder, glob or URL names."""

import fnmatch
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyarrow import fs

from fieldcut import FieldcutError, redact
from fieldcut.configs.checks import listed
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.ownership import job_folders
from fieldcut.pipeline.base.storage import Location

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN, _PROSE = re.compile(r"(^|/)(\.|_[^/=]*(/|$))"), re.compile(r"(?i)(^|/)(readme|licen[cs]e)(\.md|\.rst|\.txt)?$")


@dataclass(frozen=True)
class InputFile:
    """A file at or below the given path, `root`. `stamp` changes whenever the content may have."""

    location: Location
    root: Location
    stamp: tuple[int | None, ...]

    @classmethod
    def of(cls, location: Location, root: Location, info: fs.FileInfo | None = None) -> "InputFile":
        info = info or location.info()
        # Tools that rewrite a file can keep its size and modification time, but not this.
        changed = None if location.scheme else Path(location.path).stat().st_ctime_ns
        return cls(location, root, (info.size, info.mtime_ns, changed))

    @property
    def identity(self) -> tuple[object, ...]:
        return str(self.location), self.stamp

    @property
    def folder(self) -> str:
        return self.location.parent.path.removeprefix(self.root.path)

    def require_unchanged(self) -> None:
        info = self.location.info()
        if (info.size, info.mtime_ns) != self.stamp[:2]:
            raise FieldcutError(f"{self.location} changed while the job read it. Run again once it is complete.")


def find_files(text: str, pattern: str | None = None) -> list[InputFile]:
    """The named files in natural order, so that day_2 comes before day_10.

    Of patterns written a|b, the first that matches picks.
    """
    root = Location.of(text)
    if root.info().is_file:
        return [InputFile.of(root, root.parent)]
    matcher = re.compile("")
    if not root.is_folder():
        if not (wildcard := re.search(r"[*?\[]", root.path)):
            raise FieldcutError(f"{redact(text)} does not exist. Check the path.")
        matcher = re.compile(glob_translate(root.path) + "|" + glob_translate(f"{root.path}/**"))
        root = root.at(root.path[: wildcard.start()]).parent
    below = {root.name_of(info): info for info in root.files()}
    if any(re.search(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$", name) for name in below):
        raise FieldcutError(
            f"{root} is a Delta, Hudi or Iceberg table, whose folder also holds deleted rows. "
            "Export a snapshot as plain Parquet."
        )
    matched = [name for name, info in below.items() if matcher.match(info.path)]
    own = tuple(folder for folder in job_folders(root, below) if any(name.startswith(folder) for name in matched))
    # A glob may be aimed at files that the user put into run folders.
    if not (names := [name for name in matched if not name.startswith(own)]) and matcher.pattern:
        names, own = matched, ()
    for link in root.broken_links():
        if matcher.match(f"{root.path}/{link}") and _picked([link], pattern or "*"):
            raise FieldcutError(f"{root / link} is a link to nothing. Mend it, or remove it.")
    if not (picked := _picked(names, pattern or "*")):
        wanted = f"file that data.pattern={pattern} matches" if pattern and names else "data files"
        raise FieldcutError(f"{redact(text)} holds no {wanted}. Check the path and the names.")
    if others := [*own, *sorted(name for name in set(names) - set(picked) if not _HIDDEN.search(name))]:
        say(f"Not read, in {root}: {listed(others, 8)}")
    picked.sort(key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
    return [InputFile.of(root.at(below[name].path), root, below[name]) for name in picked]


def _picked(names: list[str], patterns: str) -> list[str]:
    """The names that a pattern matches. A hidden file is picked only by a pattern that begins as it does."""
    for pattern in patterns.split("|"):
        found = [name for name in names if pattern.startswith((".", "_")) or not _HIDDEN.search(name)]
        found = [name for name in found if any(fnmatch.fnmatch(end, pattern) for end in (name, Path(name).name))]
        if found := [name for name in found if pattern != "*" or not _PROSE.search(name)]:
            break
    return found


def partitions_of(folders: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders.split("/") if "=" in folder)
    values = {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}
    if all(values.get(key) for key in ("year", "month", "day")):
        values.setdefault("date", "{:0>4}-{:0>2}-{:0>2}".format(*map(values.pop, ("year", "month", "day"))))
    return values
