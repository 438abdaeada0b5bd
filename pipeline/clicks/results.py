"""The parts of `result.json` that compare a full and a pruned model."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fieldcut.configs.jobs import ToleranceSettings
from fieldcut.selection.metrics import Array, calibration_bins, summarise
from fieldcut.selection.verdict import Scored, Tolerance, judge


def tolerance_of(settings: ToleranceSettings) -> Tolerance:
    return Tolerance(settings.tolerance, settings.metric, settings.calibration_tolerance)


def judged(scored: Scored, tolerance: Tolerance, segments: Mapping[str, Array], days: Array | None) -> dict[str, Any]:
    return {
        "full": _quality(scored, scored.full),
        "pruned": _quality(scored, scored.pruned),
        "verdict": dataclasses.asdict(judge(scored, tolerance, segments, days)),
    }


def _quality(scored: Scored, seeds: Sequence[Array]) -> dict[str, Any]:
    """The first seed's metrics stand at the top, since `model/` is that seed's model."""
    per_seed = [summarise(scored.labels, scores, scored.weights, scored.groups) for scores in seeds]
    mean = {
        name: None if value is None else statistics.fmean(metrics[name] or 0 for metrics in per_seed)
        for name, value in per_seed[0].items()
    }
    bins = calibration_bins(seeds[0])
    weight = np.bincount(bins, scored.weights)
    calibration = {
        name: (np.bincount(bins, scored.weights * values)[weight > 0] / weight[weight > 0]).tolist()
        for name, values in (("predicted", seeds[0]), ("observed", scored.labels))
    }
    return per_seed[0] | {"mean": mean, "seeds": per_seed, "calibration": calibration}
