"""What the pipeline expects of a next-item model, and the first layer that most of them share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn

from fieldcut.models.layers import Dropout, linear
from fieldcut.models.sequence.losses import Softmax


@dataclass(frozen=True)
class History:
    """A batch of embedded histories.

    `items` is [rows, n, width], oldest first. A row of fewer than n items starts with zeros.

    `disliked`, [rows, n], marks the items that the user rated low, if the log has ratings.
    """

    items: torch.Tensor
    lengths: torch.Tensor
    disliked: torch.Tensor | None = None

    def repeated(self, times: int) -> "History":
        disliked = None if self.disliked is None else self.disliked.repeat(times, 1)
        return History(self.items.repeat(times, 1, 1), self.lengths.repeat(times), disliked)

    @cached_property
    def present(self) -> torch.Tensor:
        """Marks the places that hold an item, [rows, n]."""
        return torch.arange(self.items.shape[1], 0, -1, device=self.lengths.device) <= self.lengths[:, None]

    @cached_property
    def slots(self) -> torch.Tensor:
        """The places, among rows x n, of the items that are there."""
        return self.present.flatten().nonzero()[:, 0]


def inner_products(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return linear(queries, keys) if keys.dim() == 2 else (keys @ queries[:, :, None])[:, :, 0]


class SequenceModel(nn.Module):
    """Built as `Model(width, history, **options)`. `forward` maps a `History` to queries, [rows, any width].

    One that `is_steady` has no shape that depends on the rows, so a GPU can record its training step.
    One that `writes_expressions` has an `architecture` for each history, which `forward` may be given.
    """

    is_steady: ClassVar[bool] = False
    writes_expressions: ClassVar[bool] = False

    @staticmethod
    def item_deviation(options: Mapping[str, Any]) -> float:
        """The standard deviation that item embeddings start with."""
        return 0.05

    def keys(self, items: torch.Tensor) -> torch.Tensor:
        """The part of scoring that depends on the candidates alone."""
        return items

    def scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The scores, [rows, candidates], of keys that all rows share, [candidates, width], or of each row's own."""
        return inner_products(queries, keys)

    def queries_and_penalty(self, history: History, candidates: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries for training, and a penalty to add to the batch's summed loss."""
        return self(history), history.items.new_zeros(())

    def softmax_losses(self, history: History, softmax: Softmax) -> tuple[torch.Tensor, torch.Tensor]:
        """The softmax loss of each row, and the penalty."""
        queries, penalty = self.queries_and_penalty(history, softmax.targets[:, None])
        return -softmax(queries)[0].mean(1), penalty


class Events(nn.Module):
    """Items with their positions, counted back from the newest: [rows, n, width], with zeros for padding."""

    def __init__(self, width: int, history: int, dropout: float) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(history, width))
        self.norm, self.dropout = nn.LayerNorm(width), Dropout(dropout)

    def forward(self, history: History) -> torch.Tensor:
        return self.dropout(self.norm(history.items + self.positions)) * history.present[:, :, None]

    def at(self, history: History, slots: torch.Tensor) -> torch.Tensor:
        """The encodings at these places among rows x n."""
        items = history.items.flatten(0, 1).index_select(0, slots)
        return self.dropout(self.norm(items + self.positions.index_select(0, slots % len(self.positions))))
