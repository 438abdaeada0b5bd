"""Permutation importance (Breiman, 2001), on the trained model and validation log loss."""

from collections.abc import Sequence
from typing import Any

import torch

from fieldcut.selection.curve import Step
from fieldcut.selection.gates import with_values
from fieldcut.selection.ranking import trace_ranking
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.selector import Probe, Selector


class Permutation(Selector):
    """Trains with every gate open. A field scores the loss that it adds when it is swapped between rows.

    Whole pooled bags move, within a probe. A probe must therefore be a fair sample of the validation rows.
    """

    def __init__(self, *args: Any, repeats: int = 2) -> None:
        super().__init__(*args)
        self._repeats = repeats

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        return self.keep_probabilities().unsqueeze(0)

    def keep_probabilities(self) -> torch.Tensor:
        return torch.ones(len(self.fields), device=self.device)

    def update(self, probes: Sequence[Probe]) -> None:
        """There is no controller to update."""

    @torch.no_grad()
    def conclude(self, probes: Sequence[Probe]) -> list[Step]:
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
        return trace_ranking(self, losses.tolist(), probes)
