"""Permutation importance (Breiman, 2001), on the trained model and validation log loss."""

from collections.abc import Sequence
from typing import Any

import torch

from fieldcut.selection.gates import with_values
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rivals.ranking import Ranking
from fieldcut.selection.selector import Probe


class Permutation(Ranking):
    """Trains with every gate open. A field scores the loss that it adds when it is swapped between rows.

    Whole pooled bags move, within a probe. A probe must therefore be a fair sample of the validation rows.
    """

    mixes_rows = True

    def __init__(self, *args: Any, repeats: int = 2) -> None:
        super().__init__(*args)
        self._repeats = repeats

    @torch.no_grad()
    def scores(self, probes: Sequence[Probe]) -> list[float]:
        losses, random = torch.zeros(len(self.fields), device=self.device), torch.Generator().manual_seed(self.seed)
        for probe in probes:
            pooled = probe.pooled()
            for _ in range(self._repeats):
                order = torch.randperm(len(probe.labels), generator=random).to(self.device)
                swap = with_values(pooled, pooled.values()[order] - pooled.values())
                for index, only in enumerate(torch.eye(len(self.fields), device=self.device)):
                    swapped = pooled.values() + self.gates(swap, only.unsqueeze(0)).values()
                    losses[index] += probe.summed_loss(probe.head(with_values(pooled, swapped)))
        sum_over_ranks([losses])
        return losses.tolist()
