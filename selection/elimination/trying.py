"""A correction: close gates for real on a few rows, since the surgeon mistakes an interacting pair for copies."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fieldcut import FieldcutError
from fieldcut.selection.elimination.contributions import Pooled, weighted_gram
from fieldcut.selection.elimination.surgeon import best_scales
from fieldcut.selection.judging.metrics import expected_auc
from fieldcut.selection.ranks import rank_count, sum_over_ranks

_ROWS, _ROWS_PER_COLUMN = 2048, 4


class Trying:
    """It keeps the first few batches that it is shown, with all `columns` open."""

    def __init__(self, columns: Sequence[int]) -> None:
        self._columns, self._rows_wanted = columns, max(_ROWS, _ROWS_PER_COLUMN * len(columns))
        self._batches: list[Pooled] = []
        self._logits: list[torch.Tensor] = []

    def add(self, batch: Pooled, logits: torch.Tensor) -> None:
        if self._rows_wanted > 0:
            self._rows_wanted -= batch.probe.features.stride() * rank_count()
            self._batches.append(batch)
            self._logits.append(logits)

    def measure(self, closed: set[int]) -> tuple[float, float]:
        """The KL divergence, and the worst task's expected loss of AUC, with the other columns rescaled to fit best."""
        outputs = [batch.contributions([c for c in self._columns if c not in closed]) for batch in self._batches]
        logits, contributions = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        before, weights = torch.cat(self._logits), torch.cat([batch.probe.weights for batch in self._batches])
        chances = before.sigmoid()
        curvature = weights * chances * (1 - chances)
        gram, target = (
            weighted_gram(contributions, curvature),
            torch.tensordot(curvature * (before - logits), contributions, 2),
        )
        sum_over_ranks([gram, target])
        after = logits + contributions @ logits.new_tensor(
            best_scales(gram.double().cpu().numpy(), target.cpu().numpy())
        )

        divergence = F.softplus(after.double()) - F.softplus(before.double()) - chances * (after - before).double()
        tasks = zip(before.T, after.T, chances.T, weights.T, strict=True)
        falls = divergence.new_tensor(
            [expected_auc(old, *rest) - expected_auc(new, *rest) for old, new, *rest in tasks]
        )
        weight = weights.double().sum(0)
        totals = torch.stack([(weights * divergence).sum(0), falls * weight, weight])
        sum_over_ranks([totals])
        change = float(totals[0].sum() / totals[2, 0])
        if not math.isfinite(change):
            raise not_finite()
        return max(change, 0.0), float((totals[1] / totals[2]).nan_to_num().max())


def not_finite() -> FieldcutError:
    return FieldcutError(
        "The model's output or its gradient is not finite when a field is left out, so the search cannot go on. "
        "Make the model accept an embedding of zeros, or lower train.learning_rate."
    )
