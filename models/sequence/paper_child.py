"""The child network of the MANAS paper, which scores a candidate v by how true (not premise) or v is."""

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut.models.sequence.architecture import OR
from fieldcut.models.sequence.child import Child, TwoLayers
from fieldcut.models.sequence.sequence_model import History

DEVIATION = 0.01
_SCALE = 10
# Clause vectors that are held at once, few enough to stay in the CPU's cache.
_CLAUSES = {"cpu": 2**13, "cuda": 2**20}


class PaperChild(Child):
    def __init__(self, width: int, history: int, hidden: int, dropout: float) -> None:
        super().__init__(width)
        self.unary = TwoLayers(width, hidden, width, dropout, count=1)
        self.binary = TwoLayers(2 * width, hidden, width, dropout, count=2)
        self._or_units, self._width = slice(OR * hidden, (OR + 1) * hidden), width
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=DEVIATION)

    def events(self, history: History) -> tuple[torch.Tensor, torch.Tensor]:
        return history.slots, history.items.flatten(0, 1).index_select(0, history.slots)

    def negate(self, x: torch.Tensor) -> torch.Tensor:
        return self.unary(x)

    def combine(self, op: torch.Tensor, operands: torch.Tensor) -> torch.Tensor:
        return self.binary(operands.flatten(1), op)

    def query(self, negated_premise: torch.Tensor) -> torch.Tensor:
        """OR's first layer is a sum of a premise's half, which this is, and a candidate's."""
        first = self.binary.first
        return F.linear(negated_premise, first.weight[self._or_units, : self._width], first.bias[self._or_units])

    def keys(self, items: torch.Tensor) -> torch.Tensor:
        return F.linear(items, self.binary.first.weight[self._or_units, self._width :])

    def clauses(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The vector of (not premise) or candidate: [rows, candidates, width]."""
        hidden = self.binary.dropout(F.leaky_relu_(queries[:, None] + keys))
        return F.linear(hidden, self.binary.second.weight[:, self._or_units], self.binary.biases[OR])

    def scoring_vectors(self, queries: torch.Tensor, candidates: torch.Tensor) -> list[torch.Tensor]:
        return [self.clauses(queries, self.keys(candidates)).flatten(0, 1)]

    def scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        if len(queries) > (size := max(1, _CLAUSES[keys.device.type] // keys.shape[-2])):
            shared = keys.dim() == 2
            parts = [slice(start, start + size) for start in range(0, len(queries), size)]
            return torch.cat([self.scores(queries[part], keys if shared else keys[part]) for part in parts])
        clauses = self.clauses(queries, keys)
        return _SCALE * (clauses @ self.truth) / torch.linalg.vector_norm(clauses, dim=2).clamp(min=1e-8)
