"""How often a cut that truly loses the tolerance gets an interval that allows `safe`, from 1 test click to 10,000.

Usage: python -m benchmarks.false_safe [RUNS]. Blockers can only lower these shares, so they are not counted.
"""

import dataclasses
import sys

import numpy as np
from scipy.special import expit

from fieldcut.selection.judging.metrics import auc
from fieldcut.selection.judging.scored import Scored
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import judge

CLICKS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)
_TRUTH_CLICKS, _CLICK_RATE = 2_000_000, 0.3


@dataclasses.dataclass(frozen=True)
class Cut:
    """The dropped field makes a `share` of the draws near-certain clicks. The pruned model ranks those as it ranks
    any row, or if `worst` last. With no such share it only adds `noise`. A draw is a row or a group."""

    share: float = 0.0
    worst: bool = False
    noise: float = 0.0
    weighted: bool = False
    tied: bool = False
    group_rows: int = 1

    def draw(self, random, clicks, seeds=2):
        """Test rows with about this many clicks, and always both classes."""
        rows = round(clicks / _CLICK_RATE)
        sizes = random.geometric(1 / self.group_rows, -(-rows // self.group_rows))
        groups = np.repeat(np.arange(len(sizes)), sizes)
        special, logit = (random.random(len(sizes)) < self.share)[groups], random.normal(-1.05, 1.1, len(groups))
        full = np.where(special, 6, logit)
        pruned = np.where(special & self.worst, -6, logit) + self.noise * random.normal(size=len(groups))
        labels = (random.random(len(groups)) < expit(full)).astype(np.int8)
        if labels.min() == labels.max():
            return self.draw(random, clicks, seeds)
        weights = random.lognormal(0, 1, len(groups)) if self.weighted else np.ones(len(groups))

        def trained(logits):
            if self.tied:
                return [expit(np.round(logits) + random.normal(0, 1e-3)) for _ in range(seeds)]
            return [expit(logits + random.normal(0, 1e-3, len(logits))) for _ in range(seeds)]

        return Scored(labels, weights, trained(full), trained(pruned), groups if self.group_rows > 1 else None)

    def true_loss(self, clicks=_TRUTH_CLICKS):
        rows = self.draw(np.random.default_rng(0), clicks, seeds=1)
        full, pruned = (auc(rows.labels, scores[0], rows.weights).value for scores in (rows.full, rows.pruned))
        return full - pruned


CUTS = {
    "a little noise on every row": Cut(noise=0.11),
    "a rare strong field": Cut(0.0006),
    "rare clicks fall from first to last": Cut(0.0003, worst=True),
    "the same, thirty times as many": Cut(0.01, worst=True),
    "the same, with row weights": Cut(0.01, worst=True, weighted=True),
    "the same, with tied scores": Cut(0.01, worst=True, tied=True),
    "the same, in whole groups": Cut(0.01, worst=True, group_rows=10),
    "a strong field, with weights, ties and groups": Cut(0.01, weighted=True, tied=True, group_rows=10),
}


def allowed_safe(cut, loss, clicks, runs):
    verdicts = (judge(cut.draw(np.random.default_rng([clicks, run]), clicks), Tolerance(loss)) for run in range(runs))
    return np.mean([verdict.interval[0] > -loss for verdict in verdicts])


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    print("| Cut | True loss |", " | ".join(f"{clicks:,}" for clicks in CLICKS), "|")
    for name, cut in CUTS.items():
        loss = cut.true_loss()
        shares = (f"{allowed_safe(cut, loss, clicks, runs):.1%}" for clicks in CLICKS)
        print(f"| {name} | {loss:.4f} |", " | ".join(shares), "|", flush=True)
