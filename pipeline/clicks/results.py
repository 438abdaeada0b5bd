"""The parts of `result.json` that compare a full and a pruned model."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any

from fieldcut.configs.jobs import ToleranceSettings
from fieldcut.pipeline.data.fields.tasks import by_task
from fieldcut.selection.judging.scored import Parts
from fieldcut.selection.judging.tally import Tally
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import Verdict

_OUTCOMES = ("worse", "inconclusive", "safe")


def tolerance_of(settings: ToleranceSettings) -> Tolerance:
    return Tolerance(settings.tolerance, settings.metric, settings.calibration_tolerance)


def judged(parts: Parts, tallies: Sequence[Sequence[Tally]], verdict: Verdict) -> dict[str, Any]:
    seeds = len(parts.form.full)
    return {
        "full": _quality(parts, [models[:seeds] for models in tallies]),
        "pruned": _quality(parts, [models[seeds:] for models in tallies]),
        "verdict": verdict.plain(),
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


def _quality(parts: Parts, folds: Sequence[Sequence[Tally]]) -> dict[str, Any]:
    """One model's test metrics. The first seed's metrics stand at the top, since `model/` is that seed's model."""
    per_seed = [seed.summary(parts.form.groups is not None) for seeds in folds for seed in seeds]
    rows = [size for size, seeds in zip(parts.fold_rows, folds, strict=True) for _ in seeds]
    mean = {
        name: None if value is None else statistics.fmean([metrics[name] or 0 for metrics in per_seed], rows)
        for name, value in per_seed[0].items()
    }
    return per_seed[0] | {"mean": mean, "seeds": per_seed, "calibration": folds[0][0].calibration()}
