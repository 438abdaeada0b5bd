"""A correction: the validation labels say how much of a field's effect holds on new rows."""

from fieldcut.selection.elimination.surgeon import Price

# How far that share may lie from its prior, as a standard deviation.
_DOUBT = 0.7


def holding_share(price: Price, rows: float, change: float, prior: float = 1.0) -> float:
    """The rise in log loss per unit of `change`: 1 for a calibrated model, and -1 for memorised noise.

    The labels of `rows` rows decide where the change is large enough for them to tell, and the prior elsewhere.
    """
    precision = _DOUBT**2 * rows / 2
    aided = (prior + precision * price.evidence) / (1 + precision * price.change)
    unaided = (prior + precision * price.unaided_evidence) / (1 + precision * price.unaided)
    # What the other fields turned out not to make up for is judged as if they had not tried.
    foreseen = min(1.0, price.change / max(change, 1e-12))
    return foreseen * aided + (1 - foreseen) * unaided


def wary_prior(change: float, rows: float) -> float:
    """A change too small for the labels of that many rows to confirm is as likely noise as signal."""
    return rows * change / (rows * change + 2)
