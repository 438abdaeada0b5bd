"""How many more rows or seeds would settle a verdict that is still open."""

import itertools
import math

from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.looks import FIRST_SEEDS
from fieldcut.selection.judging.tolerance import Tolerance

# The numbers of seeds, and the multiples of the test rows, that an open verdict may ask for.
_SEEDS, _GROWTHS = (1, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100, 300, 1000), [1.25**power for power in range(56)]


def needs(difference: Difference, tolerance: Tolerance, rows: int, folds: int) -> dict[str, int]:
    """Test rows and seeds that together would move the interval off the boundary, if the delta stays as it is."""
    found = {"seeds": FIRST_SEEDS} if difference.seeds < 2 else {}
    if not tolerance.lies_within(difference.interval()):
        return found
    if folds > 1:
        choices = [(growth, round(growth * difference.seeds)) for growth in _GROWTHS]
    else:
        # The cheapest first: work grows with the seeds, and more slowly with the test rows.
        pairs = itertools.product(_GROWTHS, {max(count, difference.seeds) for count in _SEEDS})
        choices = sorted(pairs, key=lambda pair: math.sqrt(pair[0]) * pair[1])
    settling = (pair for pair in choices if not tolerance.lies_within(difference.with_more(*pair).interval()))
    growth, seeds = next(settling, (1, difference.seeds))
    if seeds > difference.seeds and folds == 1:
        found["seeds"] = seeds
    if growth > 1:
        found["test_rows"] = int(float(f"{rows * growth * 1.05:.2g}"))
    return found
