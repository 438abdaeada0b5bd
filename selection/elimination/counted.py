"""A second opinion, from all the training labels: surgeons for the sum of the fields' shrunk effects.

The network's noise hides its weak fields, and the validation rows hold too few clicks to find them. The counts do.
They know nothing of interactions, so a move is worth the higher of the two opinions.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fieldcut.selection.click_counts import Effects
from fieldcut.selection.elimination.contributions import added
from fieldcut.selection.elimination.holding import holding_share, wary_prior
from fieldcut.selection.elimination.surgeon import Impact, Surgeon, best_scales
from fieldcut.selection.elimination.within_groups import GroupSums
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rows import Rows

# Far more than single precision leaves in a covariance, as a share of the squared mean.
_FLOAT_ERROR = 1e-4


class EffectMoments:
    """How the fields' effects vary together on the validation rows, and with their labels.

    `limits` has a layer as `Pooled` has, with the ids that each field has in that layer and those before it.
    """

    def __init__(self, counted: Effects, batches: Iterable[Rows], limits: Sequence[Sequence[int]]) -> None:
        self.limits = limits
        sums: list[torch.Tensor] = []
        of_groups: GroupSums | None = None
        for batch in batches:
            within = counted.of(batch, limits)
            layers = [within[0], *(each - within[0] for each in within[1:])]
            effects, shared = torch.cat(layers, dim=2).permute(0, 3, 1, 2)
            weights, labels = batch.weights.T, batch.labels.T
            columns = torch.cat([effects, labels.unsqueeze(2), torch.ones_like(labels).unsqueeze(2)], dim=2)
            own = [
                columns.mT @ (columns * weights.unsqueeze(2)),
                (weights.unsqueeze(1) @ shared)[:, 0],
                weights.square().sum(1),
            ]
            sums = added(sums, own)
            if batch.groups:
                of_groups = of_groups or GroupSums(batch.groups, len(columns), columns.shape[2])
                of_groups.add(batch.groups, columns.transpose(0, 1), batch.weights)
        sum_over_ranks(sums)
        gram, free = sums[0], of_groups.finish().free_share if of_groups else 1
        between = of_groups.products if of_groups else gram[:, -1:].mT @ gram[:, -1:] / gram[:, -1:, -1:]
        covariances = (gram - between) / (free * gram[:, -1:, -1:])
        self._tasks = list(zip(*(each.cpu().numpy() for each in (*sums, covariances)), strict=True))

    def surgeons(self, columns: Sequence[int]) -> list[Surgeon]:
        """A surgeon for each task, with only these columns open."""
        surgeons, first_weight = [], self._tasks[0][0][-1, -1]
        for gram, shared, squares, covariance in self._tasks:
            weight, means = gram[-1, -1], gram[-1] / gram[-1, -1]
            rate = means[-2]
            effects, spread, share = covariance[np.ix_(columns, columns)], rate * (1 - rate), weight / first_weight
            # A shrunk effect is an expected value, so what it shares with the truth is known without any label.
            # One that is the same on all these rows shares nothing, and only rounding errors would tie it to others.
            with_truth = (shared[columns] / weight).clip(max=effects.diagonal().clip(0))
            effects = effects + np.diag(_FLOAT_ERROR * means[columns] ** 2)
            scales = best_scales(effects, with_truth)
            curvature = spread * effects * np.outer(scales, scales)
            slope = covariance[-2, columns] * scales - curvature.sum(1)
            surgeons.append(Surgeon(columns, share * curvature, share * slope, first_weight * weight / squares))
        return surgeons


def lasting_shares(effects: Effects, validation: Iterable[Rows]) -> list[float]:
    """How much of each field's counted effect holds on new rows. This needs no network, so it can take very many."""
    fields, ungrouped = range(len(effects.variances)), (dataclasses.replace(rows, groups=None) for rows in validation)
    surgeons, shares = EffectMoments(effects, ungrouped, [[2**62 for _ in fields]]).surgeons(fields), []
    for field in fields:
        impact = Impact(*np.sum([dataclasses.astuple(each.impact([field])) for each in surgeons], axis=0).tolist())
        shares.append(holding_share(impact, surgeons[0].rows, impact.unaided))
    return shares


@dataclasses.dataclass(frozen=True)
class Counted:
    """What the counted clicks say that fields are worth.

    With no `surgeons`, it has no opinion. `shares` are the fields' lasting shares, and `rows` those counted.
    """

    surgeons: Sequence[Surgeon] = ()
    shares: Sequence[float] = ()
    rows: float = 0

    def worth(self, columns: Sequence[int], wary: bool = False) -> float:
        """The rise in log loss if the columns close."""
        if not self.surgeons:
            return -np.inf
        divergence = sum(surgeon.impact(columns).divergence for surgeon in self.surgeons)
        return divergence * self._share(columns) * (wary_prior(divergence, self.rows) if wary else 1)

    def prior(self, columns: Sequence[int], divergence: float, rows: float) -> float:
        """The prior for the share of the network's `divergence` that holds.

        For weak fields the counts speak, so it need not.
        """
        return wary_prior(divergence, rows) * min(1.0, 2 * self._share(columns)) if self.surgeons else 1.0

    def remove(self, columns: Sequence[int]) -> None:
        for surgeon in self.surgeons:
            surgeon.remove(columns)

    def fork(self) -> "Counted":
        return dataclasses.replace(self, surgeons=[surgeon.fork() for surgeon in self.surgeons])

    def _share(self, columns: Sequence[int]) -> float:
        return max(self.shares[column % len(self.shares)] for column in columns)
