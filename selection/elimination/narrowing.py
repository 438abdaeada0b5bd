"""A correction: what a table loses by being trained narrow, which cutting a trained one does not show."""

from fieldcut.selection.costs import Move

# A table trained narrow loses only this share of what cutting a trained one does.
SHARE_OF_CUT = 0.05
_LOSS_AT_WIDTH_4 = 0.04


def least_loss(move: Move, effect: float) -> float:
    """A share of its fields' whole `effect`, so that tables with much effect for their bytes stay wide."""
    return effect * _LOSS_AT_WIDTH_4 * (4 / move.size) ** 2
