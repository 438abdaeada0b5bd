"""A correction: the validation labels say how much of a field's effect holds on new rows."""

from fieldcut.selection.elimination.surgeon import Impact

# How far that share may lie from its prior, as a standard deviation.
_DOUBT = 0.7


def holding_share(impact: Impact, rows: float, divergence: float, prior: float = 1.0) -> float:
    """The rise in log loss per unit of `divergence`: 1 for a calibrated model, and -1 for memorised noise.

    The labels of `rows` rows decide where the divergence is large enough for them to tell, and the prior elsewhere.
    """
    precision = _DOUBT**2 * rows / 2
    aided = (prior + precision * impact.worth) / (1 + precision * impact.divergence)
    unaided = (prior + precision * impact.unaided_worth) / (1 + precision * impact.unaided)
    # What the other fields turned out not to make up for is judged as if they had not tried.
    foreseen = min(1.0, impact.divergence / max(divergence, 1e-12))
    return foreseen * aided + (1 - foreseen) * unaided


def wary_prior(divergence: float, rows: float) -> float:
    """The prior share of a divergence that holds.

    A divergence too small for the labels of that many rows to confirm is as likely noise as signal.
    """
    return rows * divergence / (rows * divergence + 2)
