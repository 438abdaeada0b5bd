"""The folder that holds converted and encoded data. Entries are built aside and renamed into place."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fieldcut.pipeline.base.storage import Location, digest

# Raise this when the same input and settings would be encoded differently.
_ENCODING_VERSION = 4
_SHELVES = ("demo", "frames", "text", "pieces", "datasets", "verdicts", "scratch")
SHELF_NAMES = tuple(f"fieldcut-{shelf}" for shelf in _SHELVES)


class Cache:
    def __init__(self, root: str | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fieldcut"
        self.root = Path(root or os.environ.get("FIELDCUT_CACHE") or default).expanduser().absolute()

    def entry(self, shelf: str, *key: object) -> Path:
        """Where the entry with this key is, or will be."""
        return self._shelf(shelf) / digest(_ENCODING_VERSION, key)

    @property
    def scratch_folder(self) -> Path:
        return self._shelf("scratch")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = self.scratch_folder / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def building(self, entry: Path) -> Iterator[Path]:
        """A folder that becomes `entry` when it is complete."""
        with self.scratch() as folder:
            yield folder
            entry.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.rename(entry)
            except OSError:
                # Another job finished the same entry first, and its content is the same.
                if not entry.is_dir():
                    raise

    def size(self) -> int:
        return sum(info.size for shelf in _SHELVES for info in Location.of(self._shelf(shelf)).files())

    def clear(self) -> None:
        for shelf in reversed(_SHELVES):
            if self._shelf(shelf).exists():
                shutil.rmtree(self._shelf(shelf))

    def _shelf(self, name: str) -> Path:
        # The prefix keeps `clear` away from a user's own folders, if the root is shared with them.
        return self.root / f"fieldcut-{name}"
