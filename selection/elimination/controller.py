"""A correction: hide the fields that are worth most from the fewest training rows.

Hiding a strong field would only teach a weaker one to stand in for it.
"""

import math
from collections.abc import Sequence

import numpy as np

from fieldcut.selection.costs import Move

# When, as shares of the warm-up, the controller first looks at validation rows.
_PREVIEWS = (0.2, 0.55)
_MIN_RISK = 0.05


def preview_steps(warm_up_steps: float) -> set[int]:
    return {math.ceil(share * warm_up_steps) for share in _PREVIEWS}


def risks_of(cheapest_first: Sequence[Move]) -> dict[str, float]:
    """For each field, a factor on the share of the rows that it is hidden from."""
    risks = np.linspace(1, _MIN_RISK, len(cheapest_first))
    return {name: risk for move, risk in zip(cheapest_first, risks, strict=True) for name in move.fields}
