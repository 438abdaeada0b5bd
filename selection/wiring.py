"""What `FieldSearch` needs of a model: a way for the gates to get in, and its batches in a known form."""

from abc import ABC, abstractmethod
from typing import Any

from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe, Selector


class Wiring(ABC):
    @abstractmethod
    def probe(self, batch: Any) -> Probe:
        """A validation batch as a `Probe`."""

    @abstractmethod
    def rows(self, batch: Any) -> Rows:
        """A batch of training rows as `Rows`."""

    @abstractmethod
    def connect(self, selector: Selector | None) -> None:
        """From now on, training steps pass through this selector's gates, or through none."""

    def trained(self, batch: Any, wanted: bool) -> Rows | None:
        """Called after each training step. Gives that step's rows, if they are `wanted`."""
        return self.rows(batch) if wanted else None

    def hand_back(self) -> None:  # noqa: B027
        """Called whenever the model's owner is about to use it again."""
