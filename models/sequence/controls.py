"""MANAS's child with no search. They tell what the search earns."""

from fieldcut.models.sequence.architecture import AND, Architecture
from fieldcut.models.sequence.expression_model import ExpressionModel
from fieldcut.models.sequence.sequence_model import History


class AndChain(ExpressionModel):
    def architecture(self, history: History, sample: bool) -> Architecture:
        return Architecture.chain(history.lengths, history.items.shape[1], AND)


class RandomExpression(ExpressionModel):
    def architecture(self, history: History, sample: bool) -> Architecture:
        return Architecture.random(history.present)
