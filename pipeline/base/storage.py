"""Paths and URLs behind one interface, and the versioned documents stored at them."""

import hashlib
import json
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml
from pyarrow import fs

from fieldcut import FieldcutError, redact

FORMAT_VERSION = 1
_YAML_STYLE: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None, "width": 120}
# The name of a file that a killed `writing` left.
PARTIAL = r"\.[^/]*\.[0-9a-f]{32}\.partial"
# An object store moves a file by one copy request, and S3 refuses those above 5 GiB. Larger files are sent in parts.
_MAX_COPY_BYTES = 5 * 2**30


class UnknownFormat(FieldcutError):
    """A document of a later release."""


@dataclass(frozen=True)
class Location:
    """A file or folder on disk or in an object store. It prints without credentials."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def of(cls, text: str | Path) -> "Location":
        scheme, separator, _ = str(text).partition("://")
        if not separator:
            return cls(fs.LocalFileSystem(), str(Path(text).expanduser().absolute()))
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise FieldcutError(redact(f"Cannot open {text}: {error}")) from None
        return cls(filesystem, path.rstrip("/"), "" if scheme == "file" else f"{scheme}://")

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self.at(posixpath.normpath(posixpath.join(self.path, name)))

    def at(self, path: str) -> "Location":
        return Location(self.filesystem, path, self.scheme)

    @property
    def parent(self) -> "Location":
        return self.at(posixpath.dirname(self.path))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def files(self) -> list[fs.FileInfo]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=True, allow_not_found=True))
        return [info for info in found if info.is_file]

    def resolved(self) -> str:
        """The same for every path to one file."""
        return str(self.through_links())

    def through_links(self) -> "Location":
        return self if self.scheme else self.at(str(Path(self.path).resolve()))

    def name_of(self, info: fs.FileInfo) -> str:
        """The path from this folder to a file below it."""
        return info.path.removeprefix(self.path).lstrip("/")

    def broken_links(self) -> list[str]:
        """The names of the links below this folder that lead nowhere. `files` leaves them out."""
        paths = () if self.scheme else Path(self.path).rglob("*")
        return [str(path.relative_to(self.path)) for path in paths if not path.exists()]

    def delete(self) -> None:
        """Delete a file, or a folder with all that it holds. It need not exist."""
        if self.is_folder():
            self.filesystem.delete_dir(self.path)
        elif self.exists():
            self.filesystem.delete_file(self.path)

    def delete_if_empty(self) -> None:
        """A folder with no file at any depth."""
        if self.is_folder() and not self.files():
            self.filesystem.delete_dir(self.path)

    def create(self) -> None:
        """Create it as a folder. An object store needs none."""
        if not self.scheme:
            self.filesystem.create_dir(self.path)

    def move_to(self, target: "Location") -> None:
        """Move a file, within one disk or store."""
        target.parent.create()
        if not self.scheme or self.info().size <= _MAX_COPY_BYTES:
            return self.filesystem.move(self.path, target.path)
        with self.open() as source, self.filesystem.open_output_stream(target.path, compression=None) as stream:
            try:
                shutil.copyfileobj(source, stream, 2**24)
            except BaseException:
                stream.close()  # Arrow cannot abort an upload, so this publishes the part that was sent.
                target.delete()
                raise
        self.delete()

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """A stream whose file appears whole or not at all."""
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex}.partial"
        self.parent.create()
        try:
            with self.filesystem.open_output_stream(partial.path, compression=None) as stream:
                yield stream
            partial.move_to(self)
        finally:
            partial.delete()

    def write_bytes(self, data: bytes) -> None:
        with self.writing() as stream:
            stream.write(data)

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.writing() as stream:
            shutil.copyfileobj(source, stream, 2**22)


def file_name(name: str) -> str:
    """Any name of a user's as the name of one file."""
    return re.sub(r"[^\w-]", lambda found: f"%{ord(found[0]):02X}", name)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:24]


def save_document(location: Location, content: dict[str, Any]) -> None:
    """Write JSON, or YAML if the file's name says so, stamped with the format version."""
    content = {"format_version": FORMAT_VERSION} | content
    if not location.name.endswith(".yaml"):
        text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
    else:
        text = yaml.dump(content, Dumper=yaml.CSafeDumper, **_YAML_STYLE)
    location.write_bytes(text.encode())


def load_document(location: Location) -> dict[str, Any]:
    try:
        data = location.read_bytes()
        content = json.loads(data) if location.name.endswith(".json") else yaml.load(data, yaml.CSafeLoader)
    except FileNotFoundError:
        raise FieldcutError(f"{location} does not exist. Check the path.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise FieldcutError(f"{location} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise FieldcutError(f"{location} must hold keys and values at its top level.")
    if content.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UnknownFormat(f"{location} has a format that this release does not know. Upgrade fieldcut.")
    return content
