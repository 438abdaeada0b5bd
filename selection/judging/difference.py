"""The difference between two models in one metric, with an interval that holds however few the clicks are."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammainccinv, stdtrit

from fieldcut.selection.judging.metrics import Array

TAIL = 0.025
# Influences are first-order terms. With skewed weights, the full tail let through 3.2% in simulation.
_TAIL_USED = 0.75


@dataclass(frozen=True)
class Difference:
    """Pruned minus full, as the mean over seeds, with its sources of noise.

    `cubes` add up the third powers of the draws' influences that pull it down, and of those that pull it up.
    `unseen` is how far one more draw of the worst kind would move it. Where that is not known, it is 0.
    """

    delta: float
    sample_error: float
    independent_rows: int
    seed_deviation: float
    seeds: int
    cubes: tuple[float, float] = (0.0, 0.0)
    unseen: float = 0.0

    @classmethod
    def of(cls, deltas: list[float], moments: Array) -> "Difference":
        """`deltas` has one entry per seed, and `moments` are those of all the independent draws."""
        draws, squares, down, up = moments.tolist()
        error = math.sqrt(squares * draws / max(draws - 1, 1))
        deviation = float(np.std(deltas, ddof=1)) if len(deltas) > 1 else 0.0
        return cls(float(np.mean(deltas)), error, int(draws), deviation, len(deltas), (down, up))

    def sample_margin(self, tail: float = TAIL) -> float:
        """By Student's t, which holds only if the sample has every kind of row that matters."""
        return float(stdtrit(max(self.independent_rows - 1, 1), 1 - tail)) * self.sample_error

    def seed_margin(self) -> float:
        seeds = self.seeds
        return float(stdtrit(seeds - 1, 1 - TAIL)) * self.seed_deviation / math.sqrt(seeds) if seeds > 1 else 0.0

    def interval(self, tail: float = TAIL) -> tuple[float, float]:
        # Each source keeps its own quantile (Banerjee), which holds its level even with two or three seeds.
        down, up = (self.unseen + math.hypot(self._spread(cube, tail), self.seed_margin()) for cube in self.cubes)
        return self.delta - down, self.delta + up

    def with_more(self, growth: float, seeds: int) -> "Difference":
        """What it would be with `growth` times the test rows, and this many seeds."""
        return dataclasses.replace(
            self,
            sample_error=self.sample_error / math.sqrt(growth),
            independent_rows=round(self.independent_rows * growth),
            seeds=seeds,
            cubes=(self.cubes[0] / growth**2, self.cubes[1] / growth**2),
            unseen=self.unseen / growth,
        )

    @property
    def least_margin(self) -> float:
        """What the unseen draws alone add to either end."""
        return -math.log(_TAIL_USED * TAIL) * self.unseen

    def plain(self, tail: float = TAIL) -> dict[str, Any]:
        return {"delta": self.delta, "interval": list(self.interval(tail))}

    def _spread(self, cube: float, tail: float) -> float:
        """Gaffke's bound: the draws, and one more of the worst kind, each get an exponential weight.

        This is how far the sum's quantile lies past its mean, by the gamma distribution that has its moments.
        With no spread in the sample, it is Clopper and Pearson's bound on a share of draws that was never seen.
        """
        if not self.unseen:
            return self.sample_margin(tail)
        variance = self.sample_error**2 + self.unseen**2
        scale = (cube + self.unseen**3) / variance
        shape = variance / scale**2
        return scale * (float(gammainccinv(shape, _TAIL_USED * tail)) - shape)


def moments_of(influence: Array) -> Array:
    """The sums that a `Difference` needs of some draws' influences. Those of other draws can be added."""
    squares = influence**2
    return np.array(
        [len(influence), squares.sum(), squares @ np.maximum(-influence, 0), squares @ np.maximum(influence, 0)]
    )
