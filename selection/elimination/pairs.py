"""A correction: find pairs of fields that help only together, which a short training often misses.

Such a pair's ids go together in another way among clicks than among other rows. Each id is given a few random
numbers, and the two classes' covariances of those are compared. Rare clicks are all used, and other rows sampled.
"""

import math
from collections.abc import Sequence

import torch

from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.rows import Items, Rows

_DIRECTIONS, _MAX_COLUMNS, _CODES = 4, 4096, 2**16 + 1
# The rows of each class: fewer where the work, which is their number times the square of the columns, is too much.
_MOST_ROWS, _FEWEST_ROWS, _WORK = 2**15, 2**12, 2**35
# A pair's classes must differ by this many times the fields' own dependence.
_BEYOND_DEPENDENCE = 4


def _directions(fields: int, tasks: int) -> int:
    return max(1, min(_DIRECTIONS, _MAX_COLUMNS // (fields * tasks)))


def pair_bytes(fields: int, tasks: int) -> int:
    """The most memory that counting pairs takes: two matrices for each task, and those that compare one task's."""
    return 4 * (2 * tasks + 7) * (fields * _directions(fields, tasks)) ** 2


class PairCounts:
    """Sums over the training rows that show which pairs of fields interact. Every rank must add as many batches."""

    def __init__(self, fields: int, tasks: int, device: torch.device) -> None:
        self._directions = _directions(fields, tasks)
        columns, self._keys = fields * self._directions + 1, list[str]()
        self._codes = torch.randn(_CODES, self._directions, generator=torch.Generator().manual_seed(0)).to(device)
        self._rows_wanted = min(_MOST_ROWS, max(_FEWEST_ROWS, _WORK // columns**2))
        # By task and class: the rows taken so far, the products of their columns and a 1, and their squared weights.
        self._taken, self._squares = torch.zeros(2, tasks, 2, device=device)
        self._products = torch.zeros(tasks, 2, columns, columns, device=device)
        self._class_weights = torch.zeros_like(self._taken)

    @torch.no_grad()
    def add(self, batch: Rows, items: Items) -> None:
        self._keys = batch.features.keys()
        weights = batch.weights.unsqueeze(2) * torch.stack([1 - batch.labels, batch.labels], dim=2)
        self._class_weights += weights.sum(0)
        weights = weights * (self._taken < self._rows_wanted)
        taken, chosen = (weights > 0).sum(0).float(), weights.flatten(1).any(1).nonzero()[:, 0]
        sum_over_ranks([taken])
        self._taken += taken
        self._squares += weights.square().sum(0)
        columns = self._columns(batch, items, chosen)
        for products, own in zip(self._products.flatten(0, 1), weights[chosen].flatten(1).T, strict=True):
            scaled = (columns * own.sqrt().unsqueeze(1))[own > 0]
            products.addmm_(scaled.T, scaled)

    def worths(self) -> dict[tuple[str, str], float]:
        """The log loss that each such pair would save, in the first task's terms."""
        sum_over_ranks([self._products, self._squares, self._class_weights])
        rates = self._class_weights[:, 1] / self._class_weights.sum(1)
        tasks = zip(self._products, self._squares, rates, strict=True)
        variances = torch.stack([self._variances(*task) for task in tasks]).sum(0).triu(1)
        worths = variances * rates[0] * (1 - rates[0]) / 2
        return {(self._keys[a], self._keys[b]): worths[a, b].item() for a, b in (worths > 0).nonzero().tolist()}

    def _columns(self, batch: Rows, items: Items, chosen: torch.Tensor) -> torch.Tensor:
        places = items.rows.new_full((batch.features.stride(),), -1)
        places[chosen] = torch.arange(len(chosen), device=chosen.device)
        own = ((rows := places.index_select(0, items.rows)) >= 0).nonzero()[:, 0]
        codes = self._codes[items.ids[own] % _CODES] * (1 if items.shares is None else items.shares[own, None])
        summed = codes.new_zeros(len(chosen) * len(self._keys), self._directions)
        summed.index_put_((rows[own] * len(self._keys) + items.places[own],), codes, accumulate=True)
        return torch.cat(
            [summed.view(len(chosen), len(self._keys) * self._directions), summed.new_ones(len(chosen), 1)], 1
        )

    def _variances(self, products: torch.Tensor, squares: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
        """[fields, fields]: how much of the logit's variance each pair adds, beyond what chance gives."""
        fields, weight = len(self._keys), products[:, -1, -1]
        if not weight.all():
            return products.new_zeros(fields, fields)
        moments = products / weight[:, None, None]
        (others, whitening), (clicks, _) = (_correlations(each, fields) for each in moments)
        alone = (whitening @ moments[:, -1, :-1].diff(dim=0).view(fields, -1, 1)).square().sum((1, 2))
        # The threshold lies beyond what chance gives among this many pairs.
        chance = (40 + 8 * math.log(fields)) * (squares / weight**2).sum()
        difference = (clicks - others).square().sum((1, 3))
        # Where two fields depend on each other, their separate effects alone make the classes differ.
        dependence = others.lerp(clicks, rate).square().sum((1, 3))
        # Two fields that each tell more alone are not in danger of being overlooked.
        least = torch.maximum(_BEYOND_DEPENDENCE * dependence, torch.minimum(alone, alone[:, None]))
        return (difference - chance).clamp(min=0) * (difference > least)


def _correlations(moments: torch.Tensor, fields: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Whitened correlations, [fields, directions, fields, directions], and each field's whitening matrix."""
    means = moments[-1, :-1]
    covariance = (moments[:-1, :-1] - torch.outer(means, means)).view(fields, -1, fields, len(means) // fields)
    variances, axes = torch.linalg.eigh(covariance.diagonal(0, 0, 2).permute(2, 0, 1))
    usable = variances > (1e-3 * variances[:, -1:]).clamp(min=1e-4)
    whitening = axes * torch.where(usable, variances.rsqrt(), 0).unsqueeze(1) @ axes.mT
    whitened = torch.einsum("aij,ajbl->aibl", whitening, covariance)
    return torch.einsum("aibl,blk->aibk", whitened, whitening), whitening


def pair_worths(batches: Sequence[Rows]) -> dict[tuple[str, str], float]:
    counts = PairCounts(len(batches[0].features.keys()), batches[0].labels.shape[1], batches[0].labels.device)
    for batch in batches:
        counts.add(batch, batch.items())
    return counts.worths()
