"""Selectors that give each field one score, and the curve that follows from it."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from fieldcut.selection.costs import Move
from fieldcut.selection.curve import Step
from fieldcut.selection.judging.metrics import expected_auc
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.selector import Probe, Selector

_MEASURED_POINTS = 48


class Ranking(Selector):
    @abstractmethod
    def scores(self, probes: Sequence[Probe]) -> list[float]:
        """A score for each field, the same on every rank. Higher means keep."""

    def conclude(self, probes: Sequence[Probe]) -> list[Step]:
        return _trace(self, self.scores(probes), probes)


@torch.no_grad()
def _trace(selector: Selector, scores: Sequence[float], probes: Sequence[Probe]) -> list[Step]:
    """Close gates from the lowest score up, and measure validation quality on the way."""
    index = selector.gates.index
    units = selector.budget.droppable(selector.fields)
    units.sort(key=lambda unit: max(scores[index[name]] for name in unit))
    # Quality changes fastest near the end, so measured points crowd there and the rest are interpolated.
    remaining = np.geomspace(1, len(units) + 1, _MEASURED_POINTS).round().astype(int) - 1
    counts = sorted({len(units) - left for left in remaining.tolist()})
    gates = torch.ones(len(counts), len(index), device=selector.device)
    for row, count in zip(gates, counts, strict=True):
        row[[index[name] for unit in units[:count] for name in unit]] = 0

    per_probe = []
    for probe in probes:
        pooled = probe.pooled()
        per_probe.append(torch.stack([probe.head(selector.gates(pooled, row[None])) for row in gates]))
    logits = torch.cat(per_probe, dim=1)
    labels, weights = (torch.cat([getattr(probe, name) for probe in probes]) for name in ("labels", "weights"))
    losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none")
    totals = weights.sum(0)
    tasks = range(len(totals))
    aucs = totals * logits.new_tensor(
        [[expected_auc(point[:, task], labels[:, task], weights[:, task]) for task in tasks] for point in logits]
    )
    summed = (losses * weights).sum((1, 2))
    sum_over_ranks([summed, aucs, totals])
    # The task that has lost most speaks for all.
    rises, falls = (
        np.diff(np.interp(range(len(units) + 1), counts, measured.tolist()))
        for measured in (summed / totals[0], ((aucs[0] - aucs) / totals).amax(1))
    )
    return [
        Step(Move(unit), worth=float(rise), auc_loss=float(fall))
        for unit, rise, fall in zip(units, rises, falls, strict=True)
    ]
