"""The child network: NOT, AND and OR modules, which an architecture assembles."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut.models.layers import Dropout, Linear
from fieldcut.models.sequence.architecture import Architecture
from fieldcut.models.sequence.node_store import NodeStore
from fieldcut.models.sequence.sequence_model import History, inner_products

# A CPU compiles a bf16 kernel for each new number of rows, so that is rounded up to a multiple of this.
_SHAPE_STEP = 64


class TwoLayers(nn.Module):
    """`count` separate two-layer networks side by side. Each row goes through the one that `which` names."""

    def __init__(self, inputs: int, hidden: int, outputs: int, dropout: float, count: int) -> None:
        super().__init__()
        self.first, self.dropout = Linear(inputs, count * hidden), Dropout(dropout)
        self.second, self.biases = (
            Linear(count * hidden, outputs, bias=False),
            nn.Parameter(torch.zeros(count, outputs)),
        )
        self.masks: torch.Tensor
        self.register_buffer("masks", torch.eye(count).repeat_interleave(hidden, 1), persistent=False)

    def forward(self, x: torch.Tensor, which: torch.Tensor | None = None) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu") and (spare := -len(x) % _SHAPE_STEP):
            return self(F.pad(x.bfloat16(), (0, 0, 0, spare)), None if which is None else F.pad(which, (0, spare)))[
                :-spare
            ]
        hidden = self.dropout(F.leaky_relu(self.first(x)))
        if which is None:
            return self.second(hidden) + self.biases
        return self.second(hidden * self.masks[which].to(hidden.dtype)) + F.embedding(which, self.biases)


class Child(nn.Module, ABC):
    """The logic modules that evaluate a tree. `truth` is the frozen anchor for TRUE."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.truth: torch.Tensor
        self.register_buffer("truth", F.normalize(torch.rand(width), dim=0))

    @abstractmethod
    def events(self, history: History) -> tuple[torch.Tensor, torch.Tensor]:
        """The places, among rows x n, of the items that are there, and their vectors."""

    @abstractmethod
    def negate(self, x: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def combine(self, op: torch.Tensor, operands: torch.Tensor) -> torch.Tensor:
        """AND or OR, as each row's `op` says, of `operands`, [rows, 2, width]."""

    @abstractmethod
    def query(self, negated_premise: torch.Tensor) -> torch.Tensor: ...

    def keys(self, items: torch.Tensor) -> torch.Tensor:
        return items

    def scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return inner_products(queries, keys)

    def scoring_vectors(self, queries: torch.Tensor, candidates: torch.Tensor) -> list[torch.Tensor]:
        """The vectors that the modules make in scoring, which the laws of logic apply to as well."""
        return []

    def evaluate(
        self,
        slots: torch.Tensor,
        events: torch.Tensor,
        lengths: torch.Tensor,
        architecture: Architecture,
        visited: list[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Each row's premise. The operands and outputs of every step are added to `visited`."""
        n = architecture.op.shape[1] + 1
        firsts = torch.arange(len(lengths), device=lengths.device) * (2 * n - 1)
        nodes = NodeStore(len(lengths) * (2 * n - 1), events)
        nodes.write(slots + slots // n * (n - 1), events)
        sources = architecture.operands + firsts[:, None, None]
        for step in range(n - 1):
            rows = (lengths > step + 1).nonzero()[:, 0]
            if not len(rows):
                break
            operands = nodes.read(sources[rows, step].flatten())
            if len(flagged := architecture.negate[rows, step].flatten().nonzero()[:, 0]):
                operands = operands.index_copy(0, flagged, self.negate(operands.index_select(0, flagged)))
            joined = self.combine(architecture.op[rows, step], operands.view(len(rows), 2, -1))
            nodes.write(firsts[rows] + (n + step), joined)
            if visited is not None:
                visited += [operands, joined]
        return nodes.read(firsts + architecture.roots(lengths))
