"""What the lowest floor needs to know of the processes that share a job. `World` provides it."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    @property
    def leads(self) -> bool: ...

    def describe(self) -> str: ...

    def gather(self, value: T) -> list[T]: ...

    def from_leader(self, compute: Callable[[], T]) -> T: ...
