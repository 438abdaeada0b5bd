"""The core: Optimal Brain Surgeon (Hassibi and Stork, NIPS 1992), on gates instead of weights.

The logit is taken as linear in some columns, each with a scale. Closing a column then costs what the others cannot
make up for by being rescaled. So a copy is free to lose, and its twin is not.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldcut.selection.judging.metrics import Array

_RIDGE = 0.01


@dataclass(frozen=True)
class Impact:
    """What closing some columns does.

    `divergence` is how far a move shifts the predictions (KL divergence) once the other fields make up for it, and
    `unaided` how far if they do not. `worth` is what the labels say that the log loss rises by.
    """

    divergence: float
    unaided: float
    worth: float
    unaided_worth: float


class Surgeon:
    """A second-order model of the validation loss, around the point where every column has scale 1.

    `curvature` and `slope` are the loss's second derivatives by the scales, and minus its first. They have an entry for
    each of `columns`, and may end in some for constants. `rows` is how many rows of weight 1 they rest on.
    """

    def __init__(self, columns: Sequence[int], curvature: Array, slope: Array, rows: float) -> None:
        self.rows, self._position = rows, {column: position for position, column in enumerate(columns)}
        self._scales, self._correlation = _standardise(curvature)
        self._inverse = np.linalg.inv(self._correlation + _RIDGE * np.eye(len(curvature)))
        self._slope = slope / self._scales
        self._corrections = self._inverse @ self._slope

    def impact(self, columns: Sequence[int]) -> Impact:
        block = [self._position[column] for column in columns]
        scales, corrections, square = self._scales[block], self._corrections[block], np.ix_(block, block)
        shift = scales / self._inverse[square][0] if len(block) == 1 else np.linalg.solve(self._inverse[square], scales)
        divergence, unaided = float(scales @ shift) / 2, float(scales @ self._correlation[square] @ scales) / 2
        return Impact(
            divergence, unaided, divergence + float(corrections @ shift), unaided + float(scales @ self._slope[block])
        )

    def remove(self, columns: Sequence[int]) -> None:
        """Close columns and rescale the rest, so that the twin of a closed copy now carries both shares."""
        block = [self._position.pop(column) for column in columns]
        transfer = np.linalg.solve(self._inverse[np.ix_(block, block)], self._inverse[block]).T
        self._scales -= transfer @ self._scales[block]
        self._corrections -= transfer @ self._corrections[block]
        self._inverse -= transfer @ self._inverse[block]

    def closest(self, column: int, among: Sequence[int]) -> tuple[int, float]:
        """The one of `among` that is most like `column`, with their correlation once the constants are taken out."""
        own, constants = self._position[column], self._correlation[len(self._position) :]
        spread = np.sqrt((1 - np.sum(constants**2, axis=0)).clip(1e-9))
        centred = (self._correlation[own] - constants[:, own] @ constants) / (spread[own] * spread)
        likeness = {other: abs(centred[self._position[other]]) for other in among}
        best = max(likeness, key=likeness.__getitem__)
        return best, float(likeness[best])

    def fork(self) -> "Surgeon":
        """A copy whose removals leave this one as it is."""
        twin = copy.copy(self)
        for name in ("_position", "_scales", "_corrections", "_inverse"):
            setattr(twin, name, getattr(self, name).copy())
        return twin


def _standardise(gram: Array) -> tuple[Array, Array]:
    """The columns' sizes, and their correlations."""
    sizes = np.sqrt(gram.diagonal().clip(1e-18))
    return sizes, gram / np.outer(sizes, sizes)


def best_scales(gram: Array, target: Array) -> Array:
    """Least squares, from the columns' products with each other and with what they are to match."""
    sizes, correlation = _standardise(gram)
    return np.linalg.solve(correlation + _RIDGE * np.eye(len(sizes)), target / sizes) / sizes
