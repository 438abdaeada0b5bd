"""Keep a second job out of a folder. A lock ends with its holder, however that dies."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from fieldcut import FieldcutError
from fieldcut.pipeline.base.ranks import Ranks
from fieldcut.pipeline.base.storage import Location

LOCK = ".lock"
# An object store has no locks. The holder rewrites a lease, and one that stands still for several beats is dead.
BEAT_SECONDS, _SILENT_BEATS = 3.0, 6


@contextmanager
def locked(folder: Location, world: Ranks, refusal: str) -> Iterator[None]:
    hold = _lease if folder.scheme else _file_lock
    with hold(folder / LOCK, refusal) if world.leads else nullcontext():
        yield


@contextmanager
def _file_lock(lock: Location, refusal: str) -> Iterator[None]:
    lock.filesystem.create_dir(lock.parent.path)
    descriptor = os.open(lock.path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FieldcutError(refusal) from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _lease(lock: Location, refusal: str) -> Iterator[None]:
    if found := _read(lock):
        for _ in range(_SILENT_BEATS):
            time.sleep(BEAT_SECONDS)
            if _read(lock) not in (found, b""):
                raise FieldcutError(refusal)
    owner, released = uuid.uuid4().hex.encode(), threading.Event()

    def beat() -> None:
        with lock.filesystem.open_output_stream(lock.path) as stream:
            stream.write(owner + b" %d" % time.time_ns())

    def keep_beating() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError):
                beat()

    # Of two jobs that start together, the one that wrote last stays.
    beat()
    time.sleep(BEAT_SECONDS / 3)
    if not _read(lock).startswith(owner):
        raise FieldcutError(refusal)
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        lock.delete()


def _read(lock: Location) -> bytes:
    try:
        return lock.read_bytes()
    except FileNotFoundError:
        return b""
