"""The difference between two models in one metric, with an interval that holds however few the clicks are."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammainccinv, ndtri, stdtrit

from fieldcut.selection.judging.looks import ONE_LOOK, TAIL, Level
from fieldcut.selection.judging.metrics import Array

# Influences are first-order terms. With skewed weights, the full tail let through 3.2% in simulation.
_TAIL_USED = 0.75


@dataclass(frozen=True)
class Difference:
    """Pruned minus full, as the mean over seeds, with its sources of noise.

    `seed_deviation` has `freedom` degrees of freedom. `counted_twice` is the part of the sample's error that it holds.
    `cubes` add up the third powers of the draws' influences that pull it down, and of those that pull it up.
    `unseen` is how far one more draw of the worst kind would move it. Where that is not known, it is 0.
    """

    delta: float
    sample_error: float
    independent_rows: int
    seed_deviation: float
    seeds: int
    freedom: int
    cubes: tuple[float, float] = (0.0, 0.0)
    counted_twice: float = 0.0
    unseen: float = 0.0
    level: Level = ONE_LOOK

    @classmethod
    def of(cls, deltas: Sequence[float], moments: Array) -> "Difference":
        """The difference on one split.

        `deltas` has one entry per seed, and `moments` are those of all the independent draws.
        """
        draws, squares, down, up = moments.tolist()
        error = math.sqrt(squares * draws / max(draws - 1, 1))
        deviation = float(np.std(deltas, ddof=1)) if len(deltas) > 1 else 0.0
        return cls(float(np.mean(deltas)), error, int(draws), deviation, len(deltas), len(deltas) - 1, (down, up))

    @classmethod
    def over_folds(cls, deltas: Array, shares: Array, moments: Array, within: float, inflation: float) -> "Difference":
        """The difference over several folds.

        `deltas` is [folds, seeds], and `shares` weigh the folds. `within` adds up the folds' sampling variances.

        Folds that train on each other's rows have `inflation` times the sampling variance that their influences show.
        """
        (folds, seeds), means = deltas.shape, deltas.mean(axis=1)
        whole = cls.of([shares @ means], moments * [1, inflation, inflation**1.5, inflation**1.5])
        if seeds > 1:
            variance, freedom, twice = shares**2 @ deltas.var(axis=1, ddof=1) / seeds, folds * (seeds - 1), 0.0
        else:
            # Only the spread between folds shows the seeds' noise. It holds the rows' too, less what the folds share.
            variance, freedom = shares**2 @ (means - whole.delta) ** 2 * folds / (folds - 1), folds - 1
            twice = math.sqrt(within * (1 - (inflation - 1) / (folds - 1)))
        deviation = math.sqrt(variance * deltas.size)
        return dataclasses.replace(
            whole, seed_deviation=deviation, seeds=deltas.size, freedom=freedom, counted_twice=twice
        )

    @property
    def seed_error(self) -> float:
        return self.seed_deviation / math.sqrt(self.seeds)

    def sample_margin(self) -> float:
        """The margin by Student's t, which holds only if the sample has every kind of row that matters."""
        return float(stdtrit(max(self.independent_rows - 1, 1), 1 - self.level.rows)) * self.sample_error

    def seed_margin(self) -> float:
        margin = stdtrit(self.freedom, 1 - self.level.seeds) * self.seed_error if self.freedom else 0.0
        return math.sqrt(max(margin**2 - (ndtri(self.level.rows) * self.counted_twice) ** 2, 0))

    def interval(self) -> tuple[float, float]:
        # Each source keeps its own quantile (Banerjee), which holds its level even with two or three seeds.
        down, up = (self.unseen + math.hypot(self._spread(cube), self.seed_margin()) for cube in self.cubes)
        return self.delta - down, self.delta + up

    def at(self, level: Level) -> "Difference":
        return dataclasses.replace(self, level=level)

    def with_more(self, growth: float, seeds: int) -> "Difference":
        """What it would be with `growth` times the test rows, and this many seeds."""
        return dataclasses.replace(
            self,
            sample_error=self.sample_error / math.sqrt(growth),
            independent_rows=round(self.independent_rows * growth),
            seeds=seeds,
            freedom=self.freedom + seeds - self.seeds,
            counted_twice=self.counted_twice / math.sqrt(growth),
            cubes=(self.cubes[0] / growth**2, self.cubes[1] / growth**2),
            unseen=self.unseen / growth,
        )

    @property
    def least_margin(self) -> float:
        """What the unseen draws alone add to either end."""
        return least_margin(self.unseen, self.level.rows)

    def plain(self) -> dict[str, Any]:
        return {"delta": self.delta, "interval": list(self.interval())}

    def _spread(self, cube: float) -> float:
        """Gaffke's bound: the draws, and one more of the worst kind, each get an exponential weight.

        This is how far the sum's quantile lies past its mean, by the gamma distribution that has its moments.
        With no spread in the sample, it is Clopper and Pearson's bound on a share of draws that was never seen.
        """
        if not self.unseen:
            return self.sample_margin()
        variance = self.sample_error**2 + self.unseen**2
        scale = (cube + self.unseen**3) / variance
        shape = variance / scale**2
        return scale * (float(gammainccinv(shape, _TAIL_USED * self.level.rows)) - shape)


def least_margin(unseen: float, tail: float = TAIL) -> float:
    return -math.log(_TAIL_USED * tail) * unseen


def moments_of(influence: Array) -> Array:
    """The sums that a `Difference` needs of some draws' influences. Those of other draws can be added."""
    squares = influence**2
    return np.array(
        [len(influence), squares.sum(), squares @ np.maximum(-influence, 0), squares @ np.maximum(influence, 0)]
    )
