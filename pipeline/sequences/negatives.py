"""The items that a training step ranks its targets against."""

import numpy as np
import torch

from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.data.sources.hashing import mix
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.sequences.batches import WindowBatch, ids_on

_DRAWS, _POWER = 6, 0.5


class SharedNegatives:
    """Draws `size` negatives for all the rows of a step, or gives the whole catalogue if it is no larger."""

    def __init__(self, counts: Array, size: int) -> None:
        shares = counts[counts > 0] ** _POWER
        self.size = size = min(size, len(shares))
        # The commonest are always drawn, and the others share the remaining draws.
        scales = (size - np.arange(size)) / np.cumsum(shares[::-1])[::-1][:size]
        self._chances = np.minimum(shares * scales[np.argmax(scales * shares[:size] <= 1 + 1e-9)], 1)
        self._edges = np.cumsum(self._chances)

    def draw(self, *seed: int) -> tuple[Array, Array]:
        """Ids in rising order, of which one may come twice, and the log of the number of items that each stands for."""
        points = np.arange(self.size) + np.random.default_rng(seed).uniform(1e-6, 1 - 1e-6, self.size)
        places = np.searchsorted(self._edges, points).clip(max=len(self._edges) - 1)
        return places + FIRST_ID, -np.log(self._chances[places]).astype(np.float32)


def own_negatives(batch: WindowBatch, items: int, *seed: int) -> torch.Tensor:
    """A negative for each row.

    Of a few draws that follow from the row and the seed, the first that is no training item of the user.
    """
    keys = mix(batch.numbers[:, None] * _DRAWS + np.arange(_DRAWS) + np.random.default_rng(seed).integers(2**62))
    draws = ids_on(keys % np.uint64(items), batch.targets.device) + FIRST_ID
    clashes = torch.zeros_like(draws).index_add_(
        0, batch.seen.rows, (draws[batch.seen.rows] == batch.seen.items[:, None]).long()
    )
    return draws.gather(1, clashes.argmin(1, keepdim=True))[:, 0]
