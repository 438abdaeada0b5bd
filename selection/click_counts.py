"""The clicks of every id in the training rows, and each id's effect on the logit after empirical-Bayes shrinkage.

The effects of a field's ids are taken as normal, with a variance that the counts themselves reveal. That of a field
of noise comes out near 0. The more rows, the weaker the fields that can be told from noise.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rows import Items, Rows

# For all fields and tasks together. Past its share of them, a field's ids share their counts.
MOST_COUNTS = 2**21
# The variances that a field's effects may have, all equally likely beforehand.
_VARIANCES = torch.logspace(-7, 1, 25).tolist()


class Slots:
    """Where each field's ids are counted. `ids` says how many it has. Only the largest fields get fewer slots."""

    def __init__(self, ids: Mapping[str, int], tasks: int, device: torch.device) -> None:
        room, sizes = MOST_COUNTS // tasks, dict(ids)
        for done, name in enumerate(sorted(ids, key=ids.__getitem__)):
            sizes[name] = min(ids[name], room // (len(ids) - done))
            room -= sizes[name]
        self.edges, self._numbers = [0, *itertools.accumulate(sizes.values())], {name: n for n, name in enumerate(ids)}
        self._edges = torch.tensor(self.edges, device=device)

    def fields(self, keys: Sequence[str]) -> torch.Tensor:
        return self._edges.new_tensor([self._numbers[name] for name in keys])

    def of(self, keys: Sequence[str], items: Items) -> torch.Tensor:
        starts, sizes = (
            each[self.fields(keys)].index_select(0, items.places) for each in (self._edges, self._edges.diff())
        )
        return starts + items.ids % sizes


@dataclass(frozen=True)
class Effects:
    """Every id's estimated effect on the logit.

    `by_slot` is [slots, tasks], and `variances` [fields, tasks]. They rest on as much as `rows` rows of weight 1.
    """

    slots: Slots
    by_slot: torch.Tensor
    variances: torch.Tensor
    rows: float

    @torch.no_grad()
    def of(self, batch: Rows, limits: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """Each field's effect, and what that is expected to share with the true effects: [2, rows, fields, tasks].

        There is one for each of `limits`, in which an id at or past its field's entry has no effect.
        """
        keys, items, count = batch.features.keys(), batch.items(), len(self.variances)
        fields, own = self.slots.fields(keys)[items.places], self.by_slot[self.slots.of(keys, items)]
        own = own if items.shares is None else own * items.shares.unsqueeze(1)
        cells, found = (items.rows * count + fields).unsqueeze(1).expand(2, -1, own.shape[1]), []
        for limit in limits:
            within = own * (items.ids < fields.new_tensor(limit)[fields]).unsqueeze(1)
            summed = own.new_zeros(2, batch.features.stride() * count, own.shape[1])
            summed.scatter_add_(1, cells, torch.stack([within, within.square()]))
            found.append(summed.unflatten(1, (-1, count))[:, : len(batch.labels)])
        return found


class ClickCounts:
    """Counts each id's clicks. Every rank adds its own rows, and all get the same `effects`."""

    def __init__(self, ids: Mapping[str, int], tasks: int, device: torch.device) -> None:
        self._slots = Slots(ids, tasks, device)
        # For each task and slot: its clicks, its weight, and what squaring the shares would add to that.
        self._sums = torch.zeros(3, tasks, self._slots.edges[-1], dtype=torch.float64, device=device)
        self._totals = self._sums.new_zeros(4, tasks)

    @torch.no_grad()
    def add(self, batch: Rows, items: Items) -> None:
        weights, clicks, shares = batch.weights, batch.weights * batch.labels, items.shares
        self._totals += torch.stack([weights, clicks, weights.square(), weights * clicks]).sum(1)
        of_rows = self._sums.new_zeros(weights.shape[1], 2, batch.features.stride())
        of_rows[:, :, : len(weights)] = torch.stack([clicks.T, weights.T], dim=1)
        slots = self._slots.of(batch.features.keys(), items)
        for task, own in enumerate(of_rows):
            amounts = [each.index_select(0, items.rows) for each in own]
            if shares is not None:
                amounts = [amounts[0] * shares, amounts[1] * shares, amounts[1] * shares * (shares - 1)]
            for summed, amount in zip(self._sums[:, task], amounts, strict=False):
                summed.scatter_add_(0, slots, amount)

    def effects(self) -> Effects:
        sum_over_ranks([self._sums, self._totals])
        weight, clicks, squares, click_squares = self._totals
        rates = clicks / weight
        spread = rates * (1 - rates)
        # Unequal weights make the sums noisier than as many plain rows would.
        noise = (click_squares * (1 - 2 * rates) + squares * rates**2) / (spread * weight)
        by_slot, variances = [], []
        for start, stop in itertools.pairwise(self._slots.edges):
            own_clicks, own_weights, excess = self._sums[:, :, start:stop].mT
            exposure, surplus = (own_weights + excess).float(), ((own_clicks - rates * own_weights) / noise).float()
            by_slot.append(effects := _shrunk(surplus, exposure * (spread / noise).float()).nan_to_num())
            variances.append(((exposure * effects**2).sum(0) / weight).nan_to_num())
        return Effects(self._slots, torch.cat(by_slot), torch.stack(variances), float((weight / noise).nan_to_num()[0]))


def _shrunk(surplus: torch.Tensor, information: torch.Tensor) -> torch.Tensor:
    """Each id's expected effect on the logit, from its clicks beyond the expected ones. Both are [ids, tasks]."""
    evidence = torch.stack(
        [(surplus**2 / (information + 1 / each) - torch.log1p(information * each)).sum(0) / 2 for each in _VARIANCES]
    )
    variance = evidence.new_tensor(_VARIANCES) @ evidence.softmax(0)
    return surplus / (information + 1 / variance)
