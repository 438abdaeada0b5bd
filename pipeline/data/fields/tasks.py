"""What a split holds of each task: a label column, which some rows may lack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldcut.pipeline.data.fields.labels import MISSING
from fieldcut.pipeline.data.sources.values import Array


@dataclass(frozen=True)
class TaskTotals:
    """Totals over the rows that have this label.

    `thinned` and `whole` each hold the weight of the 0s and that of the 1s.

    Downsampling thins the rows whose first label is 0, and leaves the others whole.
    """

    label: str
    rows: int
    positives: int
    thinned: Sequence[float]
    whole: Sequence[float]

    @classmethod
    def of(cls, label: str, labels: Array, weights: Array, first_labels: Array) -> "TaskTotals":
        known = labels != MISSING
        sums = np.bincount((labels + 2 * (first_labels != 0))[known], weights[known], 4).tolist()
        return cls(label, int(known.sum()), int(np.sum(labels == 1)), sums[:2], sums[2:])

    @classmethod
    def summed(cls, parts: Sequence["TaskTotals"]) -> "TaskTotals":
        rows, positives, thinned, whole = (
            np.sum([getattr(part, name) for part in parts], axis=0).tolist()
            for name in ("rows", "positives", "thinned", "whole")
        )
        return cls(parts[0].label, rows, positives, thinned, whole)

    def class_weights(self, negative_weight: float = 1) -> list[float]:
        """The weight of the 0s and of the 1s, if each thinned row stands for `negative_weight` rows."""
        return [thinned * negative_weight + whole for thinned, whole in zip(self.thinned, self.whole, strict=True)]

    def rate(self, negative_weight: float = 1) -> float:
        negative, positive = self.class_weights(negative_weight)
        return positive / (positive + negative)


def label_columns(tasks: int) -> list[str]:
    """Their names among the encoded columns."""
    return ["label", *(f"label/{task}" for task in range(1, tasks))]


def by_task(labels: Sequence[str], figures: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Figures as results hold them: the first task's figures, and if there are several, all of them under `tasks`."""
    return figures[0] | ({"tasks": dict(zip(labels, figures, strict=True))} if labels[1:] else {})
