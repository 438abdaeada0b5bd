"""Share work on columns or files among this rank's cores. Arrow and NumPy let other threads run meanwhile."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")


def threaded(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. `function` must not call this itself."""
    return list((_pool().map if pa.cpu_count() > 1 else map)(function, items))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # Arrow's count follows OMP_NUM_THREADS, which is set to each rank's share.
    return ThreadPoolExecutor(pa.cpu_count())
