"""SHARK's score: the first-order change in each row's loss if a field were replaced by its mean."""

from collections.abc import Sequence

import torch

from fieldcut.selection.gates import with_values
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rivals.ranking import Ranking
from fieldcut.selection.selector import Probe


class Shark(Ranking):
    mixes_rows = True

    def scores(self, probes: Sequence[Probe]) -> list[float]:
        summed = torch.stack([probe.weights.sum(1) @ probe.pooled().values() for probe in probes]).sum(0)
        weight = torch.stack([probe.weights.sum() for probe in probes]).sum()
        sum_over_ranks([summed, weight])
        scores = torch.zeros(len(self.fields), device=self.device)
        for probe in probes:
            pooled = probe.pooled()
            values = pooled.values().requires_grad_()
            # Rows do not interact in evaluation mode, so the summed loss gives each row its own gradient.
            (slopes,) = torch.autograd.grad(probe.summed_loss(probe.head(with_values(pooled, values))), values)
            scores += self.gates.per_field(pooled, slopes * (summed / weight - values.detach())).abs().sum(0)
        sum_over_ranks([scores])
        return (scores / weight).tolist()
