"""What a cut may lose."""

from collections.abc import Iterable
from dataclasses import dataclass

# Each deciding metric's name among the tallied ones, and the sign that makes a positive change good.
_METRICS = {"auc": ("auc", 1), "ne": ("ne", -1), "gauc": ("group_auc", 1)}


@dataclass(frozen=True)
class Tolerance:
    """The loss that a cut may have in `metric`, and the calibration error that it may add."""

    loss: float = 0.001
    metric: str = "auc"
    calibration: float = 0.01

    @property
    def tallied(self) -> str:
        return _METRICS[self.metric][0]

    def gain(self, change: float) -> float:
        return _METRICS[self.metric][1] * change

    def gains(self, interval: Iterable[float]) -> list[float]:
        """The least and the greatest."""
        return sorted(map(self.gain, interval))

    def estimate(self, auc_loss: float, logloss_rise: float, entropy: float) -> float:
        """The change in the metric, from a search's estimates and the entropy of the click rate."""
        return logloss_rise / entropy if self.metric == "ne" else -auc_loss

    def lies_within(self, interval: Iterable[float]) -> bool:
        least, greatest = self.gains(interval)
        return least <= -self.loss <= greatest
