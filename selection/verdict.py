"""Judge a cut from the test scores of the full and the pruned model, over several seeds."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldcut.selection import metrics
from fieldcut.selection.difference import TAIL, Difference
from fieldcut.selection.metrics import Array, Estimate

Metric = Callable[[Array, Array, Array], Estimate]
# Each deciding metric, with the sign that makes a positive change good.
METRICS: dict[str, tuple[Metric, int]] = {"auc": (metrics.auc, 1), "ne": (metrics.normalised_entropy, -1)}
_MIN_SEGMENT_ROWS = 50
_CHANCE_ERRORS = 2.5
# The numbers of seeds, and the multiples of the test rows, that an open verdict may ask for.
_SEEDS, _GROWTHS = (1, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100, 300, 1000), [1.25**power for power in range(56)]


@dataclass(frozen=True)
class Scored:
    """Test rows, and one array of click probabilities per seed for each model, all in the same row order.

    `whole_groups` is false if the rows were drawn one by one, so that a group of any size is sure to be among them.
    """

    labels: Array
    weights: Array
    full: Sequence[Array]
    pruned: Sequence[Array]
    groups: Array | None = None
    whole_groups: bool = True

    def by_draw(self, values: Array) -> Array:
        """One value per row, added up within each group if there are groups."""
        return values if self.groups is None else np.bincount(self._group_numbers, values)

    @functools.cached_property
    def _group_numbers(self) -> Array:
        return np.unique(np.asarray(self.groups), return_inverse=True)[1]

    @property
    def draws_groups(self) -> bool:
        return self.groups is not None and self.whole_groups

    def take(self, rows: Array) -> "Scored":
        return Scored(
            self.labels[rows],
            self.weights[rows],
            [scores[rows] for scores in self.full],
            [scores[rows] for scores in self.pruned],
            None if self.groups is None else self.groups[rows],
            self.whole_groups,
        )


@dataclass(frozen=True)
class Tolerance:
    """The loss that a cut may have in `metric`, and the calibration error that it may add."""

    loss: float = 0.001
    metric: str = "auc"
    calibration: float = 0.01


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


def compare(scored: Scored, metric: Metric, unseen: float = 0.0) -> Difference:
    """A paired comparison. Rows of one group count as one draw. `unseen` is that of the `Difference`."""
    deltas = []
    influence: Array = np.zeros(len(scored.labels))
    for full, pruned in zip(scored.full, scored.pruned, strict=True):
        before, after = (metric(scored.labels, scores, scored.weights) for scores in (full, pruned))
        deltas.append(after.value - before.value)
        influence += (after.influence - before.influence) / len(scored.full)
    return Difference.of(deltas, scored.by_draw(influence), unseen)


def judge(
    scored: Scored, tolerance: Tolerance, segments: Mapping[str, Array] | None = None, days: Array | None = None
) -> Verdict:
    """`segments` maps column names to one value per row. `days` holds each row's day."""
    header = (tolerance.metric, tolerance.loss, len(scored.full), len(scored.labels))
    if not metrics.has_both_classes(scored.labels, scored.weights):
        return Verdict("inconclusive", *header, blockers=["the test rows hold one class, so AUC is undefined"])
    changes = _changes(scored)
    deciding = changes[tolerance.metric]
    low, high = _as_gain(deciding.interval(), tolerance)
    by_segment = _slices(scored, segments or {}, tolerance)
    blockers = [f"it harms {part['column']}={part['value']}" for part in by_segment if part["harmed"]]
    blockers += _blockers(scored, changes, tolerance)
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
        needs=_needs(deciding, tolerance, len(scored.labels)),
        segments=by_segment,
        days=_slices(scored, {} if days is None else {"day": days}, tolerance),
    )


def beats_chance(scored: Scored, scores: Array) -> bool:
    """Whether the AUC lies above one half by more than scores that know nothing of the labels reach."""
    error = math.sqrt(sum(np.sum((each / each.sum()) ** 2) for each in _by_class(scored)) / 12)
    return metrics.auc(scored.labels, scores, scored.weights).value - 0.5 > _CHANCE_ERRORS * error


def _by_class(scored: Scored) -> tuple[Array, Array]:
    return scored.weights * scored.labels, scored.weights * (1 - scored.labels)


def _unseen_shares(scored: Scored) -> list[float]:
    """The share of the clicks' weight, and of the other rows', that one more draw could hold.

    That is the root mean square of the share that each one's own draw holds. A group of the mean size may also click
    on every row.
    """
    by_draw = scored.by_draw if scored.draws_groups else np.asarray
    clicks, others = map(by_draw, _by_class(scored))
    turned = others.mean() / clicks.sum() if scored.draws_groups else 0
    typical = [math.sqrt(np.sum((weights / weights.sum()) ** 3)) for weights in (clicks, others)]
    return [typical[0] + float(turned), typical[1]]


def _changes(scored: Scored) -> dict[str, Difference]:
    """At worst, an unseen draw falls from the top of the ranking to the bottom, or gets the least likely score."""
    shares, rate = _unseen_shares(scored), float(np.average(scored.labels, weights=scored.weights))
    seeds = [*scored.full, *scored.pruned]
    least = np.clip([min(scores.min() for scores in seeds), 1 - max(scores.max() for scores in seeds)], 1e-12, 0.5)
    worst_loss = float(np.max(-np.log(least) * shares * [rate, 1 - rate]))
    changes = {
        "auc": compare(scored, metrics.auc, max(shares)),
        "ne": compare(scored, metrics.normalised_entropy, worst_loss / metrics.entropy(rate)),
        "logloss": compare(scored, metrics.logloss, worst_loss),
        "click_ratio_error": compare(scored, metrics.click_ratio_error),
        "calibration_error": compare(scored, metrics.calibration_error),
    }
    if scored.groups is not None:
        within = compare(scored, functools.partial(metrics.group_auc, groups=scored.groups))
        changes |= {} if math.isnan(within.delta) else {"group_auc": within}
    return changes


def _blockers(scored: Scored, changes: Mapping[str, Difference], tolerance: Tolerance) -> Iterator[str]:
    deciding, within = changes[tolerance.metric], changes.get("group_auc")
    if within and within.interval()[1] < 0 and within.delta < -tolerance.loss:
        yield f"it harms the ranking within groups, whose AUC changes by {within.delta:+.4f}"
    if any(changes[name].interval()[0] > tolerance.calibration for name in ("click_ratio_error", "calibration_error")):
        yield "it harms calibration"
    if not all(beats_chance(scored, scores) for scores in scored.full):
        yield "the full model ranks these rows no better than chance"
    if any(np.array_equal(full, pruned) for full in scored.full for pruned in scored.pruned):
        yield "both sides have the same scores, so nothing was compared"
    if deciding.seeds < 2:
        yield "one seed cannot show how much retraining varies"
    if deciding.independent_rows < 2:
        yield "all test rows belong to one group"
    if deciding.least_margin > tolerance.loss and _as_gain(deciding.interval(), tolerance)[0] <= -tolerance.loss:
        count, draw = (
            (deciding.independent_rows, "group") if scored.draws_groups else (int(scored.labels.sum()), "click")
        )
        yield f"{count:,} test {draw}{'s' * (count != 1)} may miss a rare kind that loses more than the tolerance"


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
    tail = TAIL / max(len(parts), 1)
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


def _needs(difference: Difference, tolerance: Tolerance, rows: int) -> dict[str, int]:
    """Test rows and seeds that together would move the interval off the boundary, if the delta stays as it is."""

    def settled(growth: float, seeds: int) -> bool:
        low, high = _as_gain(difference.with_more(growth, seeds).interval(), tolerance)
        return not low <= -tolerance.loss <= high

    needs = {"seeds": 3} if difference.seeds < 2 else {}
    # The cheapest first: work grows with the seeds, and more slowly with the test rows.
    choices = sorted(
        itertools.product(_GROWTHS, {max(count, difference.seeds) for count in _SEEDS}),
        key=lambda pair: math.sqrt(pair[0]) * pair[1],
    )
    growth, seeds = next((pair for pair in choices if settled(*pair)), (1, difference.seeds))
    if seeds > difference.seeds:
        needs["seeds"] = seeds
    if growth > 1:
        needs["test_rows"] = int(float(f"{rows * growth * 1.05:.2g}"))
    return needs
