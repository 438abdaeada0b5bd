"""A running average of the weights, which scores better than the last step's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from fieldcut.pipeline.training.tiles import Tile


class WeightAverage:
    """Averages over about the last `span` of the steps so far, looking at the weights once in `every` steps.

    Of a tensor that is named in `frequent`, only the rows listed there are averaged. They are in rising order, and
    `tiles` holds them as a shorter tensor. `seen` is the last step that it looked at.
    """

    def __init__(self, weights: Sequence[Tile], frequent: Mapping[str, torch.Tensor], span: float, every: int) -> None:
        self._span, self._every, self.seen = span, every, 0
        self.weights = [tile for tile in weights if span and tile.dtype.is_floating_point]
        self.tiles: list[Tile] = []
        self._rows: list[torch.Tensor | None] = []
        for tile in self.weights:
            values, listed = tile.open(), frequent.get(tile.name)
            if listed is None:
                self._rows.append(None)
                self.tiles.append(tile.holding(values.clone()))
            else:
                first, stop = (int((listed < tile.corner[0] + edge).sum()) for edge in (0, tile.shape[0]))
                self._rows.append(rows := (listed[first:stop] - tile.corner[0]).to(values.device))
                self.tiles.append(
                    Tile.of(tile.name, values[rows], (len(listed), tile.whole[1]), (first, tile.corner[1]))
                )

    def after_step(self, step: int, force: bool = False) -> None:
        if self.tiles and (force or step - self.seen >= self._every):
            self.move(min(1.0, (step - self.seen) / (self._span * step)))
            self.seen = step

    def move(self, share: float) -> None:
        """Move the average that share of the way to the weights."""
        pairs = zip(self.weights, self._rows, strict=True)
        weights = [tile.open() if rows is None else tile.open().index_select(0, rows) for tile, rows in pairs]
        torch._foreach_lerp_([tile.open() for tile in self.tiles], weights, share)

    @contextmanager
    def applied(self, step: int) -> Iterator[None]:
        """Within the block, the network holds the average."""
        self.after_step(step, force=True)
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def swap(self) -> None:
        """Exchange the network's weights with their average."""
        for tile, rows, average in zip(self.weights, self._rows, self.tiles, strict=True):
            if rows is None:
                for own, other in zip(tile.pieces(), average.pieces(), strict=True):
                    held = own.open().clone()
                    own.open().copy_(other.open())
                    other.open().copy_(held)
            else:
                held = tile.open().index_select(0, rows)
                tile.open().index_copy_(0, rows, average.open())
                average.open().copy_(held)
