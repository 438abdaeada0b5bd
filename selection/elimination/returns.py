"""A correction: let a field come back that went because others covered it, once those have gone too.

A few closed fields stay on a bench, and are shown to some training rows so that the model remembers them.
"""

from collections.abc import Collection, Mapping, Sequence

from fieldcut.selection.costs import Move
from fieldcut.selection.curve import Step

# The most of the rows that a field on the bench is shown to.
BENCH_RATE = 0.5
_BENCH, _MAX_RETURNS = 6, 12


def bench_of(values: Mapping[Step, float]) -> list[Step]:
    """`values` says what undoing each step would gain for its cost. The best come first."""
    return [step for step in sorted(values, key=values.__getitem__, reverse=True) if values[step] > 0][:_BENCH]


def may_return(
    step: Step, value: float, coming: Step, taken: Sequence[Step], values: Mapping[Move, float], back: Collection[Move]
) -> bool:
    """`values` are those that the moves had when they were chosen. Those that came `back` once may not again."""
    if step.move in back or len(back) >= _MAX_RETURNS:
        return False
    # A return puts the field into every cut since it left, so it must also be in the class of what went there.
    since = taken[taken.index(step) :]
    return value > values[coming.move] and 2 * value > max(values[later.move] for later in since)
