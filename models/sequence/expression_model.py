"""A child network that evaluates one logical expression per row. Subclasses say where the expression comes from."""

from collections.abc import Mapping
from typing import Any

import torch

from fieldcut.models.sequence import paper_child
from fieldcut.models.sequence.architecture import Architecture
from fieldcut.models.sequence.laws import violations
from fieldcut.models.sequence.paper_child import PaperChild
from fieldcut.models.sequence.residual_child import ResidualChild
from fieldcut.models.sequence.sequence_model import History, SequenceModel

_CHILDREN = {"residual": ResidualChild, "paper": PaperChild}
# The laws are averaged over a fresh sample of each batch's vectors, which has the same expected gradient.
_LAW_SAMPLE = 128


class ExpressionModel(SequenceModel):
    writes_expressions = True

    def __init__(self, width: int, history: int, child: str, hidden: int, dropout: float, logic_weight: float) -> None:
        super().__init__()
        self.child = _CHILDREN[child](width, history, hidden, dropout)
        self._logic_weight = logic_weight

    @staticmethod
    def item_deviation(options: Mapping[str, Any]) -> float:
        return paper_child.DEVIATION if options["child"] == "paper" else SequenceModel.item_deviation(options)

    def architecture(self, history: History, sample: bool) -> Architecture:
        raise NotImplementedError

    def negated_premise(
        self, history: History, architecture: Architecture, visited: list[torch.Tensor] | None = None
    ) -> torch.Tensor:
        premise = self.child.evaluate(*self.child.events(history), history.lengths, architecture, visited)
        return self.child.negate(premise)

    def forward(self, history: History, architecture: Architecture | None = None) -> torch.Tensor:
        return self.child.query(self.negated_premise(history, architecture or self.architecture(history, False)))

    def keys(self, items: torch.Tensor) -> torch.Tensor:
        return self.child.keys(items)

    def scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return self.child.scores(queries, keys)

    def queries_and_penalty(self, history: History, candidates: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.no_grad():
            architecture = self.architecture(history, True)
        visited = [candidates.flatten(0, 1)]
        queries = self.child.query(self.negated_premise(history, architecture, visited))
        if not self._logic_weight or not len(queries):
            return queries, queries.new_zeros(())
        vectors = torch.cat([*visited, *self.child.scoring_vectors(queries, candidates)])
        sample = vectors.index_select(0, torch.randint(len(vectors), (_LAW_SAMPLE,), device=vectors.device))
        return queries, self._logic_weight * torch.stack(list(violations(self.child, sample).values())).sum()
