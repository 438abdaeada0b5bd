"""For a search by AUC within groups: give each group a constant of its own, so that shifting a group costs nothing."""

import torch

from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rows import Groups

# A little is left between the groups, or a column that is constant within them would be all rounding error.
_EXPLAINED = 0.999


class GroupSums:
    """The weighted sums of some columns in each group. Every rank must `add` its rows, and then `finish`."""

    def __init__(self, groups: Groups, tasks: int, columns: int) -> None:
        # After the columns come the weight, and the number of rows that have any.
        self._sums = torch.zeros(groups.count, tasks, columns + 2, device=groups.numbers.device)

    def add(self, groups: Groups, columns: torch.Tensor, weights: torch.Tensor) -> None:
        """Add some rows. `columns` is [rows, tasks, columns], and `weights` [rows, tasks]."""
        weights = weights.unsqueeze(2)
        self._sums.index_add_(0, groups.numbers, torch.cat([columns * weights, weights, weights > 0], dim=2))

    def finish(self) -> "GroupSums":
        sum_over_ranks([self._sums])
        return self

    @property
    def means(self) -> torch.Tensor:
        """The groups' means, [groups, tasks, columns]: what the constants take out of each column."""
        return _EXPLAINED * self._sums[..., :-2] / self._sums[..., -2:-1].clamp(min=1e-30)

    @property
    def products(self) -> torch.Tensor:
        """What the groups' constants take out of the columns' weighted products: [tasks, columns, columns]."""
        return self.means.permute(1, 2, 0).double() @ self._sums[..., :-2].transpose(0, 1).double()

    @property
    def free_share(self) -> float:
        """The share of the rows that is left to compare, since each group spends one on its constant."""
        rows = self._sums[..., -1]
        return max(1 - float(rows.count_nonzero() / rows.sum()), 1e-3)
