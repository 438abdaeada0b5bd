"""How a worker answers SIGTERM: at once, or after a checkpoint if it is training."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOPPED = 128 + signal.SIGTERM
_deferring = _requested = False


class Stopped(Exception):
    """The job was asked to stop, and has saved its work."""


def listen() -> None:
    signal.signal(signal.SIGTERM, _on_signal)


def requested() -> bool:
    return _requested


@contextmanager
def deferred() -> Iterator[None]:
    """Within the block a stop is only noted. The block must look at `requested` often."""
    global _deferring
    outer, _deferring = _deferring, True
    try:
        yield
    finally:
        _deferring = outer
    if _requested:
        raise Stopped


def _on_signal(*_: object) -> None:
    global _requested
    if not _deferring:
        os._exit(STOPPED)
    _requested = True
