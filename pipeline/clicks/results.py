"""The parts of `result.json` that compare a full and a pruned model."""

import copy
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from fieldcut.configs.jobs import ToleranceSettings
from fieldcut.pipeline.data.fields.tasks import by_task
from fieldcut.selection.judging.scored import Parts
from fieldcut.selection.judging.tally import Tally
from fieldcut.selection.judging.verdict import Tolerance, judge

_OUTCOMES = ("worse", "inconclusive", "safe")


def tolerance_of(settings: ToleranceSettings) -> Tolerance:
    return Tolerance(settings.tolerance, settings.metric, settings.calibration_tolerance)


def judged(parts: Parts, tallies: Sequence[Tally], tolerance: Tolerance) -> dict[str, Any]:
    seeds, with_groups = len(parts.form.full), parts.form.groups is not None
    return {
        "full": _quality(tallies[:seeds], with_groups),
        "pruned": _quality(tallies[seeds:], with_groups),
        "verdict": dataclasses.asdict(judge(parts, tolerance, tallies)),
    }


def over_tasks(labels: Sequence[str], results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The results of `judged` for each task, as one. The verdict at the top is that of the `task` that fares worst.

    A false `safe` needs a harmed task to be called safe, so it is no likelier than with one task.
    """
    if len(labels) == 1:
        return results[0]
    verdicts = {label: result["verdict"] for label, result in zip(labels, results, strict=True)}
    worst = min(
        labels, key=lambda label: (_OUTCOMES.index(verdicts[label]["outcome"]), verdicts[label]["interval"] or [])
    )
    joined = {
        key: [part | {"column": f"{label}: {part['column']}"} for label in labels for part in verdicts[label][key]]
        for key in ("segments", "days")
    }
    sides = {side: by_task(labels, [result[side] for result in results]) for side in ("full", "pruned")}
    return sides | {"verdict": copy.deepcopy(verdicts[worst]) | joined | {"task": worst, "tasks": verdicts}}


def _quality(seeds: Sequence[Tally], with_groups: bool) -> dict[str, Any]:
    """The first seed's metrics stand at the top, since `model/` is that seed's model."""
    per_seed = [seed.summary(with_groups) for seed in seeds]
    mean = {
        name: None if value is None else statistics.fmean(metrics[name] or 0 for metrics in per_seed)
        for name, value in per_seed[0].items()
    }
    return per_seed[0] | {"mean": mean, "seeds": per_seed, "calibration": seeds[0].calibration()}
