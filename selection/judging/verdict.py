"""Judge a cut from the test scores of the full and the pruned model, over several seeds and folds."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldcut.selection.judging.census import Census
from fieldcut.selection.judging.comparison import overall_differences, tally
from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.looks import ONE_LOOK, TAIL, Level
from fieldcut.selection.judging.needs import needs
from fieldcut.selection.judging.scored import Parts, Scored
from fieldcut.selection.judging.segments import Column, compare_segments
from fieldcut.selection.judging.tally import Tally
from fieldcut.selection.judging.tolerance import Tolerance


@dataclass(frozen=True)
class Verdict:
    """Whether a cut is safe, with the evidence.

    `interval` and `auc_delta` are always about AUC. `metric` names what decided, and `deciding` is its change.

    `seeds` counts those of all the folds. `bound` is the most that the cut can lose, if the interval can be trusted.
    `blockers` says what kept a cut from being safe, and `needs` how much data would settle an open question.
    """

    outcome: str
    metric: str
    tolerance: float
    seeds: int
    folds: int
    rows: int
    auc_delta: float | None = None
    interval: list[float] | None = None
    bound: float | None = None
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    blockers: list[str] = field(default_factory=list)
    needs: dict[str, int] = field(default_factory=dict)
    segments: list[dict[str, Any]] = field(default_factory=list)
    days: list[dict[str, Any]] = field(default_factory=list)
    deciding: Difference | None = None

    def plain(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if key != "deciding"}


def judge(
    rows: Scored | Parts,
    tolerance: Tolerance,
    tallies: Sequence[Sequence[Tally]] = (),
    level: Level = ONE_LOOK,
    doubts: Sequence[str] = (),
) -> Verdict:
    """The verdict on some scored rows.

    `tallies` are those of the rows, if they are at hand. `doubts` are the caller's reasons to distrust the rows.
    """
    parts = Parts.of(rows)
    tallies, seeds, folds = tallies or tally(parts), len(parts.form.full), len(parts.fold_rows)
    header = (tolerance.metric, tolerance.loss, seeds * folds, folds, parts.rows)
    if not all(models[0].has_both_classes for models in tallies):
        return Verdict("inconclusive", *header, blockers=["the test rows hold one class, so AUC is undefined"])
    if not _is_defined(tolerance.tallied, tallies):
        return Verdict("inconclusive", *header, blockers=["no group of the test rows holds both classes"])
    census = Census(parts)
    changes = _changes(parts, tallies, census, tolerance, level)
    deciding = changes[tolerance.tallied]
    low, high = tolerance.gains(deciding.interval())
    columns = {name: lambda part, name=name: part.segments[name] for name in parts.form.segments}
    by_segment = _slices(parts, columns, tolerance)
    full_aucs = np.mean([[model.values["auc"] for model in models[:seeds]] for models in tallies], axis=0)
    doubts = [*doubts, *_doubts(census, full_aucs, deciding)]
    blockers = [f"it harms {part['column']}={part['value']}" for part in by_segment if part["harmed"]]
    blockers += [*_harms(changes, tolerance), *doubts]
    if deciding.least_margin > tolerance.loss and low <= -tolerance.loss:
        count, draw = (deciding.independent_rows, "group") if census.draws_groups else (census.clicks, "click")
        blockers.append(
            f"{count:,} test {draw}{'s' * (count != 1)} may miss a rare kind that loses more than the tolerance"
        )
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
        bound=None if doubts else -low,
        changes={name: change.plain() for name, change in changes.items()},
        blockers=blockers,
        needs=needs(deciding, tolerance, parts.rows, folds),
        segments=by_segment,
        days=_slices(parts, {"day": operator.attrgetter("days")} if parts.form.days else {}, tolerance),
        deciding=deciding,
    )


def _is_defined(metric: str, tallies: Sequence[Sequence[Tally]]) -> bool:
    return not any(math.isnan(models[0].values[metric]) for models in tallies)


def _changes(
    parts: Parts, tallies: Sequence[Sequence[Tally]], census: Census, tolerance: Tolerance, level: Level
) -> dict[str, Difference]:
    """The change in every metric.

    Those that can only block `safe` keep the narrower interval of Student's t and of a single look.
    """
    models = [model for of_fold in tallies for model in of_fold]
    unseen = census.unseen(min(model.least for model in models), max(model.greatest for model in models))
    metrics = ["auc", "ne", "logloss", "click_ratio_error", "calibration_error"]
    changes = overall_differences(parts, tallies, metrics + ["group_auc"] * _is_defined("group_auc", tallies))
    strict = {"auc", "ne", "logloss", tolerance.tallied}
    return changes | {name: dataclasses.replace(changes[name], unseen=unseen[name], level=level) for name in strict}


def _harms(changes: Mapping[str, Difference], tolerance: Tolerance) -> Iterator[str]:
    within = changes.get("group_auc")
    if within and within.interval()[1] < 0 and within.delta < -tolerance.loss:
        yield f"it harms the ranking within groups, whose AUC changes by {within.delta:+.4f}"
    if any(changes[name].interval()[0] > tolerance.calibration for name in ("click_ratio_error", "calibration_error")):
        yield "it harms calibration"


def _doubts(census: Census, full_aucs: Sequence[float], deciding: Difference) -> Iterator[str]:
    if not all(map(census.beats_chance, full_aucs)):
        yield "the full model ranks these rows no better than chance"
    if census.has_equal_scores:
        yield "both sides have the same scores, so nothing was compared"
    if deciding.seeds < 2:
        yield "one seed cannot show how much retraining varies"
    if deciding.independent_rows < 2:
        yield "all test rows belong to one group"


def _slices(parts: Parts, columns: Mapping[str, Column], tolerance: Tolerance) -> list[dict[str, Any]]:
    # AUC within a segment cannot see all of its scores shift together.
    metrics = [tolerance.tallied, "click_ratio_error"]
    found = [(name, each) for name, column in columns.items() for each in compare_segments(parts, column, metrics)]
    # With many segments, some would look harmed by chance alone.
    level = Level(rows=TAIL / max(len(found), 1))
    results = []
    for name, segment in found:
        quality, ratio = (segment.changes[metric].at(level) for metric in metrics)
        loses = tolerance.gains(quality.interval())[1] < -tolerance.loss
        harmed = loses or ratio.interval()[0] > tolerance.calibration
        results.append(
            {"column": name, "value": segment.value, "rows": segment.rows, **quality.plain()}
            | {"click_ratio_error": ratio.plain(), "harmed": harmed}
        )
    return results
