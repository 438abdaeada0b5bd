"""A correction: close gates for real on a few rows, since the surgeon mistakes an interacting pair for copies."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fieldcut import FieldcutError
from fieldcut.selection.elimination.contributions import Pooled, weighted_gram
from fieldcut.selection.elimination.surgeon import best_scales
from fieldcut.selection.elimination.within_groups import GroupSums
from fieldcut.selection.judging.metrics import expected_auc
from fieldcut.selection.ranks import rank_count, sum_over_ranks
from fieldcut.selection.rows import Groups

_ROWS, _ROWS_PER_COLUMN = 2048, 4


class Trying:
    """Measures moves on a few real rows. It keeps the first few batches that it is shown, with all `columns` open."""

    def __init__(self, columns: Sequence[int]) -> None:
        self._columns, self._rows_wanted = columns, max(_ROWS, _ROWS_PER_COLUMN * len(columns))
        self._batches: list[Pooled] = []
        self._logits: list[torch.Tensor] = []
        self._groups_seen: torch.Tensor | None = None

    def add(self, batch: Pooled, logits: torch.Tensor) -> None:
        if self._rows_wanted > 0:
            self._rows_wanted -= batch.probe.features.stride() * rank_count() - self._new_groups(
                batch.probe.rows.groups
            )
            self._batches.append(batch)
            self._logits.append(logits)

    def _new_groups(self, groups: Groups | None) -> int:
        """The number of groups that begin in these rows. The first row of a group has nothing to be compared with."""
        if groups is None:
            return 0
        sum_over_ranks([sizes := groups.numbers.bincount(minlength=groups.count)])
        before = torch.zeros_like(sizes) if self._groups_seen is None else self._groups_seen
        self._groups_seen = before + sizes
        return int(self._groups_seen.count_nonzero() - before.count_nonzero())

    def measure(self, closed: set[int]) -> tuple[float, float]:
        """The KL divergence, and the worst task's expected loss of AUC, with the other columns rescaled to fit best."""
        outputs = [batch.contributions([c for c in self._columns if c not in closed]) for batch in self._batches]
        logits, contributions = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        before, weights = torch.cat(self._logits), torch.cat([batch.probe.weights for batch in self._batches])
        chances = before.sigmoid()
        curvature = weights * chances * (1 - chances)
        # The first column is the logits before, and the second what they lose. The others may make up for that.
        columns, free = self._centred(
            torch.cat([torch.stack([before, before - logits], 2), contributions], 2), curvature
        )
        sum_over_ranks([gram := weighted_gram(columns[..., 1:], curvature)])
        products = gram.double().cpu().numpy()
        shift = columns[..., 2:] @ logits.new_tensor(best_scales(products[1:, 1:], products[1:, 0])) - columns[..., 1]

        by_row = F.softplus((before + shift).double()) - F.softplus(before.double()) - chances * shift.double()
        tasks = zip(columns[..., 0].T, shift.T, weights.T, strict=True)
        falls = by_row.new_tensor(
            [
                expected_auc(old, old.sigmoid(), own) - expected_auc(old + by, old.sigmoid(), own)
                for old, by, own in tasks
            ]
        )
        weight = weights.double().sum(0)
        totals = torch.stack([(weights * by_row).sum(0), falls * weight, weight])
        sum_over_ranks([totals])
        divergence = float(totals[0].sum() / totals[2, 0]) / free
        if not math.isfinite(divergence):
            raise not_finite()
        return max(divergence, 0.0), float((totals[1] / totals[2]).nan_to_num().max()) / math.sqrt(free)

    def _centred(self, columns: torch.Tensor, curvature: torch.Tensor) -> tuple[torch.Tensor, float]:
        """The columns less their groups' means, if there are groups; and the share of the variance that this keeps."""
        if not (of_batches := [groups for batch in self._batches if (groups := batch.probe.rows.groups)]):
            return columns, 1.0
        groups = Groups(torch.cat([each.numbers for each in of_batches]), of_batches[0].count)
        sums = GroupSums(groups, *columns.shape[1:])
        sums.add(groups, columns, curvature)
        means = sums.finish().means
        means[..., 0] -= means[groups.numbers, :, 0].mean(0)  # The logits keep their level, which sets the click rate.
        return columns - means[groups.numbers], sums.free_share


def not_finite() -> FieldcutError:
    return FieldcutError(
        "The model's output or its gradient is not finite when a field is left out, so the search cannot go on. "
        "Make the model accept an embedding of zeros, or lower train.learning_rate."
    )
