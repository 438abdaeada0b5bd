"""Judge a cut from the test scores of the full and the pruned model, over several seeds."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldcut.selection.judging.comparison import Slices, differences, tally
from fieldcut.selection.judging.difference import TAIL, Difference
from fieldcut.selection.judging.metrics import entropy
from fieldcut.selection.judging.scored import Parts, Scored
from fieldcut.selection.judging.segments import Column, compare_segments
from fieldcut.selection.judging.tally import Tally

# Each deciding metric, with the sign that makes a positive change good.
SIGNS = {"auc": 1, "ne": -1}
_CHANCE_ERRORS = 2.5
# The numbers of seeds, and the multiples of the test rows, that an open verdict may ask for.
_SEEDS, _GROWTHS = (1, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100, 300, 1000), [1.25**power for power in range(56)]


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


class Census:
    """What the verdict needs to know of the rows beside their metrics. Its sums are of the clicks, and of the rest."""

    def __init__(self, parts: Parts) -> None:
        form = parts.form
        self._weights, self._squares, self._cubes, counts = np.zeros((4, 2))
        unequal = np.zeros((len(form.full), len(form.pruned)))
        for part in parts.read():
            by_class = np.stack([part.weights * part.labels, part.weights * (1 - part.labels)])
            by_draw = np.stack([part.by_draw(each) for each in by_class]) if form.draws_groups else by_class
            self._weights += by_class.sum(axis=1)
            self._squares += np.sum(by_class**2, axis=1)
            self._cubes += np.sum(by_draw**2 * by_draw, axis=1)
            counts += part.labels.sum(), by_draw.shape[1]
            unequal += [[not np.array_equal(full, pruned) for pruned in part.pruned] for full in part.full]
        parts.add_up([self._weights, self._squares, self._cubes, counts, unequal])
        self.clicks, self._draws = map(int, counts)
        self.draws_groups, self.has_equal_scores = form.draws_groups, not unequal.all()

    @property
    def click_rate(self) -> float:
        return float(self._weights[0] / self._weights.sum())

    def beats_chance(self, model: Tally) -> bool:
        """Whether the AUC lies above one half by more than scores that know nothing of the labels reach."""
        error = math.sqrt(np.sum(self._squares / self._weights**2) / 12)
        return model.values["auc"] - 0.5 > _CHANCE_ERRORS * error

    def unseen_shares(self) -> list[float]:
        """The share of the clicks' weight, and of the other rows', that one more draw could hold.

        That is the root mean square of the share that each one's own draw holds. A group of the mean size may also
        click on every row.
        """
        of_clicks, of_others = np.sqrt(self._cubes / self._weights**3).tolist()
        turned = self._weights[1] / self._draws / self._weights[0] if self.draws_groups else 0
        return [of_clicks + float(turned), of_others]


def judge(rows: Scored | Parts, tolerance: Tolerance, tallies: Sequence[Tally] = ()) -> Verdict:
    """`tallies` are those of the rows' `models`, if they are at hand."""
    parts = Parts.of(rows)
    tallies, seeds = tallies or tally(parts), len(parts.form.full)
    header = (tolerance.metric, tolerance.loss, seeds, parts.rows)
    if not tallies[0].has_both_classes:
        return Verdict("inconclusive", *header, blockers=["the test rows hold one class, so AUC is undefined"])
    census = Census(parts)
    changes = _changes(parts, tallies, census)
    deciding = changes[tolerance.metric]
    low, high = _as_gain(deciding.interval(), tolerance)
    columns = {name: lambda part, name=name: part.segments[name] for name in parts.form.segments}
    by_segment = _slices(parts, columns, tolerance)
    blockers = [f"it harms {part['column']}={part['value']}" for part in by_segment if part["harmed"]]
    blockers += _blockers(census, tallies[:seeds], changes, tolerance)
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
        needs=_needs(deciding, tolerance, parts.rows),
        segments=by_segment,
        days=_slices(parts, {"day": operator.attrgetter("days")} if parts.form.days else {}, tolerance),
    )


def _changes(parts: Parts, tallies: Sequence[Tally], census: Census) -> dict[str, Difference]:
    """At worst, an unseen draw falls from the top of the ranking to the bottom, or gets the least likely score."""
    shares, rate = census.unseen_shares(), census.click_rate
    least = np.clip([min(model.least for model in tallies), 1 - max(model.greatest for model in tallies)], 1e-12, 0.5)
    worst_loss = float(np.max(-np.log(least) * shares * [rate, 1 - rate]))
    unseen = {"auc": max(shares), "ne": worst_loss / entropy(rate), "logloss": worst_loss}
    metrics = [*unseen, "click_ratio_error", "calibration_error"]
    metrics += [] if math.isnan(tallies[0].values["group_auc"]) else ["group_auc"]
    (changes,) = differences(parts, Slices([parts.rows]), [tallies], metrics)
    return {name: dataclasses.replace(change, unseen=unseen.get(name, 0.0)) for name, change in changes.items()}


def _blockers(
    census: Census, full: Sequence[Tally], changes: Mapping[str, Difference], tolerance: Tolerance
) -> Iterator[str]:
    deciding, within = changes[tolerance.metric], changes.get("group_auc")
    if within and within.interval()[1] < 0 and within.delta < -tolerance.loss:
        yield f"it harms the ranking within groups, whose AUC changes by {within.delta:+.4f}"
    if any(changes[name].interval()[0] > tolerance.calibration for name in ("click_ratio_error", "calibration_error")):
        yield "it harms calibration"
    if not all(map(census.beats_chance, full)):
        yield "the full model ranks these rows no better than chance"
    if census.has_equal_scores:
        yield "both sides have the same scores, so nothing was compared"
    if deciding.seeds < 2:
        yield "one seed cannot show how much retraining varies"
    if deciding.independent_rows < 2:
        yield "all test rows belong to one group"
    if deciding.least_margin > tolerance.loss and _as_gain(deciding.interval(), tolerance)[0] <= -tolerance.loss:
        count, draw = (deciding.independent_rows, "group") if census.draws_groups else (census.clicks, "click")
        yield f"{count:,} test {draw}{'s' * (count != 1)} may miss a rare kind that loses more than the tolerance"


def _as_gain(interval: tuple[float, float], tolerance: Tolerance) -> list[float]:
    return sorted(SIGNS[tolerance.metric] * end for end in interval)


def _slices(parts: Parts, columns: Mapping[str, Column], tolerance: Tolerance) -> list[dict[str, Any]]:
    # AUC within a segment cannot see all of its scores shift together.
    metrics = [tolerance.metric, "click_ratio_error"]
    found = [(name, each) for name, column in columns.items() for each in compare_segments(parts, column, metrics)]
    # With many segments, some would look harmed by chance alone.
    tail = TAIL / max(len(found), 1)
    results = []
    for name, segment in found:
        quality, ratio = (segment.changes[metric] for metric in metrics)
        loses = _as_gain(quality.interval(tail), tolerance)[1] < -tolerance.loss
        harmed = loses or ratio.interval(tail)[0] > tolerance.calibration
        results.append(
            {"column": name, "value": segment.value, "rows": segment.rows, **quality.plain(tail)}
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
