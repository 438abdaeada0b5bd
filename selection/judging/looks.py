"""The looks that a verdict may take, each with more trainings than the last, and the error that each may make.

They are fixed before any training, and their tails add up to one. So it may stop at any of them, for any reason.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

TAIL = 0.025
FIRST_SEEDS, MOST_FOLDS = 3, 10
# Each look's share of the tail, and about how many trainings of each model the later ones have.
_SHARES, _SECOND, _THIRD = (0.35, 0.25, 0.4), 5, 10


@dataclass(frozen=True)
class Level:
    """The chance that the rows, and that the seeds, may have to put one end of an interval on the wrong side."""

    rows: float = TAIL
    seeds: float = TAIL


ONE_LOOK = Level()


@dataclass(frozen=True)
class Look:
    """One point at which a verdict may stop.

    It has this many `seeds` in each of the first `folds` folds. The first fold is the data's own split.
    """

    folds: int
    seeds: int
    level: Level = ONE_LOOK

    def __str__(self) -> str:
        seeds = f"{self.seeds} seed{'s' * (self.seeds > 1)}"
        return seeds if self.folds == 1 else f"{self.folds} folds of {seeds} each"


def plan_looks(seeds: int | None, folds: int) -> list[Look]:
    """A number of `seeds` gives a single look."""
    if seeds is not None:
        return [Look(1, seeds)]
    second = min(folds, _SECOND)
    sizes = [(1, FIRST_SEEDS), (second, math.ceil(_SECOND / second)), (folds, (_THIRD + folds // 2) // folds)]

    def rows_share(count: int) -> float:
        """Each look's share of the chance that the rows mislead.

        Looks at the same rows take the same chance with them, once.
        """
        return sum(share for (own, _), share in zip(sizes, _SHARES, strict=True) if own == count)

    return [
        Look(count, per_fold, Level(TAIL * rows_share(count), TAIL * share))
        for (count, per_fold), share in zip(sizes, _SHARES, strict=True)
    ]


def most_trainings(looks: Sequence[Look]) -> int:
    """The most trainings of each model that these looks take."""
    return len({(fold, seed) for look in looks for fold in range(look.folds) for seed in range(look.seeds)})
