"""Neural collaborative reasoning (Chen, Shi, Li and Zhang, WWW 2021), without its user embedding."""

import torch

from fieldcut.models.sequence.architecture import AND, OR, Architecture
from fieldcut.models.sequence.expression_model import ExpressionModel
from fieldcut.models.sequence.sequence_model import History


class NCR(ExpressionModel):
    """The premise is the conjunction of the history. Its negation is folded as (not e1) or (not e2) or ..."""

    def architecture(self, history: History, sample: bool) -> Architecture:
        return Architecture.chain(history.lengths, history.items.shape[1], AND)

    def negated_premise(
        self, history: History, architecture: Architecture, visited: list[torch.Tensor] | None = None
    ) -> torch.Tensor:
        slots, events = self.child.events(history)
        if self.training:
            # The order of a disjunction should not matter, so each row's events are shuffled.
            rows = slots // history.items.shape[1]
            events = events.index_select(
                0, (rows + torch.rand(len(rows), dtype=torch.float64).to(rows.device)).argsort()
            )
        disjunction = Architecture(torch.full_like(architecture.op, OR), architecture.operands, architecture.negate)
        return self.child.evaluate(slots, self.child.negate(events), history.lengths, disjunction, visited)
