"""Judge a cut from the test scores of the full and the pruned model, over several seeds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fieldcut.selection import metrics
from fieldcut.selection.metrics import Array, Estimate

Metric = Callable[[Array, Array, Array], Estimate]
# Each deciding metric, with the sign that makes a positive change good.
METRICS: dict[str, tuple[Metric, int]] = {"auc": (metrics.auc, 1), "ne": (metrics.normalised_entropy, -1)}
_TAIL = 0.025
_MIN_SEGMENT_ROWS = 50
_MAX_SEEDS = 1000


@dataclass(frozen=True)
class Scored:
    """Test rows, and one array of click probabilities per seed for each model, all in the same row order."""

    labels: Array
    weights: Array
    full: Sequence[Array]
    pruned: Sequence[Array]
    groups: Array | None = None

    def take(self, rows: Array) -> "Scored":
        return Scored(
            self.labels[rows],
            self.weights[rows],
            [scores[rows] for scores in self.full],
            [scores[rows] for scores in self.pruned],
            None if self.groups is None else self.groups[rows],
        )


@dataclass(frozen=True)
class Tolerance:
    """The loss that a cut may have in `metric`, and the calibration error that it may add."""

    loss: float = 0.001
    metric: str = "auc"
    calibration: float = 0.01


@dataclass(frozen=True)
class Difference:
    """Pruned minus full, as the mean over seeds, with its two sources of noise."""

    delta: float
    sample_error: float
    independent_rows: int
    seed_deviation: float
    seeds: int

    def sample_margin(self, tail: float = _TAIL) -> float:
        return float(stdtrit(max(self.independent_rows - 1, 1), 1 - tail)) * self.sample_error

    def seed_margin(self, seeds: int) -> float:
        return float(stdtrit(seeds - 1, 1 - _TAIL)) * self.seed_deviation / math.sqrt(seeds) if seeds > 1 else 0.0

    def interval(self, tail: float = _TAIL) -> tuple[float, float]:
        # Each source keeps its own t quantile (Banerjee), which holds its level even with two or three seeds.
        margin = math.hypot(self.sample_margin(tail), self.seed_margin(self.seeds))
        return self.delta - margin, self.delta + margin

    def plain(self, tail: float = _TAIL) -> dict[str, Any]:
        return {"delta": self.delta, "interval": list(self.interval(tail))}


@dataclass(frozen=True)
class Verdict:
    """`interval` and `auc_delta` are always about AUC; `metric` names what decided the outcome.

    `blockers` says what kept a cut from being safe, and `needs` how much data would settle an open question.
    """

    outcome: str
    metric: str
    tolerance: float
    seeds: int
    rows: int
    auc_delta: float | None = None
    interval: list[float] | None = None
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    blockers: list[str] = field(default_factory=list)
    needs: dict[str, int] = field(default_factory=dict)
    segments: list[dict[str, Any]] = field(default_factory=list)
    days: list[dict[str, Any]] = field(default_factory=list)


def compare(scored: Scored, metric: Metric) -> Difference:
    """A paired comparison. Rows of one group count as one draw."""
    deltas = []
    influence: Array = np.zeros(len(scored.labels))
    for full, pruned in zip(scored.full, scored.pruned, strict=True):
        before, after = (metric(scored.labels, scores, scored.weights) for scores in (full, pruned))
        deltas.append(after.value - before.value)
        influence += (after.influence - before.influence) / len(scored.full)
    if scored.groups is not None:
        influence = np.bincount(np.unique(scored.groups, return_inverse=True)[1], influence)
    draws = len(influence)
    error = math.sqrt(influence @ influence * draws / max(draws - 1, 1))
    deviation = float(np.std(deltas, ddof=1)) if len(deltas) > 1 else 0.0
    return Difference(float(np.mean(deltas)), error, draws, deviation, len(deltas))


def judge(
    scored: Scored, tolerance: Tolerance, segments: Mapping[str, Array] | None = None, days: Array | None = None
) -> Verdict:
    """`segments` maps column names to one value per row. `days` holds each row's day."""
    header = (tolerance.metric, tolerance.loss, len(scored.full), len(scored.labels))
    if not metrics.has_both_classes(scored.labels, scored.weights):
        return Verdict("inconclusive", *header, blockers=["the test rows hold one class, so AUC is undefined"])
    measures = {name: metric for name, (metric, _) in METRICS.items()} | {
        "logloss": metrics.logloss,
        "click_ratio_error": metrics.click_ratio_error,
        "calibration_error": metrics.calibration_error,
    }
    changes = {name: compare(scored, metric) for name, metric in measures.items()}
    deciding = changes[tolerance.metric]
    low, high = _as_gain(deciding.interval(), tolerance)
    by_segment = _slices(scored, segments or {}, tolerance)

    blockers = [f"it harms {part['column']}={part['value']}" for part in by_segment if part["harmed"]]
    if any(changes[name].interval()[0] > tolerance.calibration for name in ("click_ratio_error", "calibration_error")):
        blockers.append("it harms calibration")
    if deciding.seeds < 2:
        blockers.append("one seed cannot show how much retraining varies")
    if deciding.independent_rows < 2:
        blockers.append("all test rows belong to one group")
    outcome = "inconclusive"
    if high < -tolerance.loss:
        outcome = "worse"
    elif low > -tolerance.loss and not blockers:
        outcome = "safe"
    return Verdict(
        outcome,
        *header,
        auc_delta=changes["auc"].delta,
        interval=list(changes["auc"].interval()),
        changes={name: change.plain() for name, change in changes.items()},
        blockers=blockers,
        needs=_needs(deciding, tolerance, len(scored.labels), straddles=low <= -tolerance.loss <= high),
        segments=by_segment,
        days=_slices(scored, {} if days is None else {"day": days}, tolerance),
    )


def _as_gain(interval: tuple[float, float], tolerance: Tolerance) -> list[float]:
    return sorted(METRICS[tolerance.metric][1] * end for end in interval)


def _slices(scored: Scored, columns: Mapping[str, Array], tolerance: Tolerance) -> list[dict[str, Any]]:
    """The change within each value of each column that has enough rows to judge."""
    parts = []
    for column, values in columns.items():
        distinct, index, counts = np.unique(
            values.astype(np.dtypes.StringDType()), return_inverse=True, return_counts=True
        )
        for value, rows in zip(distinct, np.split(np.argsort(index), np.cumsum(counts)[:-1]), strict=True):
            if len(rows) >= _MIN_SEGMENT_ROWS and metrics.has_both_classes(scored.labels[rows], scored.weights[rows]):
                parts.append((column, str(value), rows))
    # With many segments, some would look harmed by chance alone.
    tail = _TAIL / max(len(parts), 1)
    results = []
    for column, value, rows in parts:
        part = scored.take(rows)
        quality = compare(part, METRICS[tolerance.metric][0])
        # AUC within a segment cannot see all of its scores shift together.
        ratio = compare(part, metrics.click_ratio_error)
        loses = _as_gain(quality.interval(tail), tolerance)[1] < -tolerance.loss
        harmed = loses or ratio.interval(tail)[0] > tolerance.calibration
        results.append(
            {"column": column, "value": value, "rows": len(rows), **quality.plain(tail)}
            | {"click_ratio_error": ratio.plain(tail), "harmed": harmed}
        )
    return results


def _needs(difference: Difference, tolerance: Tolerance, rows: int, straddles: bool) -> dict[str, int]:
    """Test rows and seeds that together would move the interval off the boundary, if the delta stays as it is."""
    room = abs(METRICS[tolerance.metric][1] * difference.delta + tolerance.loss)
    needs = {"seeds": 3} if difference.seeds < 2 else {}
    if not straddles or room == 0:
        return needs
    sample = difference.sample_margin()
    # Seeds take what the sample leaves of the room, or half of it when both must grow.
    seed_room = math.sqrt(max(room**2 - sample**2, room**2 / 2))
    counts = range(difference.seeds, _MAX_SEEDS)
    seeds = next((count for count in counts if difference.seed_margin(count) < seed_room), None)
    if seeds is None:
        return needs
    if seeds > difference.seeds:
        needs["seeds"] = seeds
    growth = sample**2 / (room**2 - difference.seed_margin(seeds) ** 2)
    if growth > 1:
        needs["test_rows"] = int(float(f"{rows * growth * 1.05:.2g}"))
    return needs
