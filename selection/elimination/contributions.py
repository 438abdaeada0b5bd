"""Each field's contribution to each row's logit, and a linear model over them that prices every move at once.

A contribution is the derivative of the logit by the field's gate, so one backward pass gives them all. A field
whose contribution the others can reproduce, by being scaled up, costs nothing to lose.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut import FieldcutError
from fieldcut.selection.gates import FieldGates, with_values
from fieldcut.selection.judging.metrics import Array, expected_auc
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.selector import Probe

_RIDGE = 0.01


@dataclass(frozen=True)
class Pooled:
    """A probe's pooled embeddings in additive layers, each with its own gate per field.

    There is one layer, or two when tables may shrink: what a halving would leave, and what it would take.
    Column `layer * fields + field` names one of those gates.
    """

    probe: Probe
    layers: Sequence[KeyedTensor]
    gates: FieldGates

    def contributions(self, columns: Sequence[int], closed: Sequence[int] = ()) -> tuple[torch.Tensor, torch.Tensor]:
        """With only `columns` open: the logits, and the contributions of `closed`, of `columns` and of a constant."""
        first = self.layers[0]
        rows, fields = len(self.probe.labels), len(self.gates.index)
        scales = first.values().new_zeros(fields * len(self.layers))
        scales[list(columns)] = 1
        scales = scales.expand(rows, -1).requires_grad_()
        with torch.enable_grad():
            gated = [
                self.gates(layer, part).values()
                for layer, part in zip(self.layers, scales.split(fields, 1), strict=True)
            ]
            logits = self.probe.head(with_values(first, sum(gated[1:], gated[0])))
            (slopes,) = torch.autograd.grad(logits.sum(), scales)
        return logits.detach(), torch.cat([slopes[:, [*closed, *columns]], slopes.new_ones(rows, 1)], dim=1)


@dataclass(frozen=True)
class Price:
    """`change` is how far a move shifts the predictions (KL divergence) once the other fields make up for it,
    and `unaided` how far if they do not. The evidence is what the labels say that the log loss rises by."""

    change: float
    unaided: float
    evidence: float
    unaided_evidence: float


class Surrogate:
    """A second-order model of the validation loss as a function of the open columns' scales."""

    def __init__(self, columns: Sequence[int], closed: Sequence[int], device: torch.device) -> None:
        self.columns, self._closed = list(columns), list(closed)
        self._position = {column: position for position, column in enumerate(columns)}
        size = len(closed) + len(columns) + 1
        self._sums = [torch.zeros(shape, dtype=torch.float64, device=device) for shape in ((size, size), size, 2)]

    def observe(self, probe: Probe, logits: torch.Tensor, contributions: torch.Tensor) -> None:
        chances, weights = logits.sigmoid(), probe.weights
        curvature, slope, totals = self._sums
        curvature += _weighted_gram(contributions, weights * chances * (1 - chances))
        slope += (weights * (probe.labels - chances)) @ contributions
        totals += torch.stack([weights.sum(), weights.square().sum()])

    def fit(self) -> None:
        sum_over_ranks(self._sums)
        curvature, slope, (weight, squared_weight) = (total.cpu().numpy() for total in self._sums)
        self.rows = float(weight**2 / squared_weight)
        if not np.isfinite(curvature).all():
            raise FieldcutError("The model's output is not finite during the search. Lower its learning rates.")
        sizes, correlation = _standardise(curvature / weight)
        slope, shut = slope / weight / sizes, len(self._closed)
        self._scales, self._correlation = sizes[shut:], correlation[shut:, shut:]
        self._inverse = np.linalg.inv(self._correlation + _RIDGE * np.eye(len(self._scales)))
        self._slope = slope[shut:]
        self._corrections = self._inverse @ self._slope

        # What each closed column would gain, at its best scale, beyond what the open ones can give.
        overlap = correlation[:shut, shut:]
        novelty = 1 + _RIDGE - np.sum(overlap @ self._inverse * overlap, axis=1)
        gains = (slope[:shut] - overlap @ self._corrections).clip(0) ** 2 / (2 * novelty)
        self.gains = dict(zip(self._closed, gains.tolist(), strict=True))

    def price(self, columns: Sequence[int]) -> Price:
        block = [self._position[column] for column in columns]
        scales, corrections, square = self._scales[block], self._corrections[block], np.ix_(block, block)
        shift = scales / self._inverse[square][0] if len(block) == 1 else np.linalg.solve(self._inverse[square], scales)
        change, unaided = float(scales @ shift) / 2, float(scales @ self._correlation[square] @ scales) / 2
        return Price(change, unaided, change + float(corrections @ shift), unaided + float(scales @ self._slope[block]))

    def remove(self, columns: Sequence[int]) -> None:
        """Close columns and rescale the rest, so that the twin of a closed copy now carries both shares."""
        block = [self._position.pop(column) for column in columns]
        transfer = np.linalg.solve(self._inverse[np.ix_(block, block)], self._inverse[block]).T
        self._scales -= transfer @ self._scales[block]
        self._corrections -= transfer @ self._corrections[block]
        self._inverse -= transfer @ self._inverse[block]

    def closest(self, column: int, among: Sequence[int]) -> tuple[int, float]:
        """The one of `among` whose contribution is most like that of `column`, with their correlation."""
        centred = _partial_correlation(self._correlation, self.columns.index(column))
        likeness = {other: abs(centred[self._position[other]]) for other in among}
        best = max(likeness, key=likeness.__getitem__)
        return best, float(likeness[best])

    def fork(self) -> "Surrogate":
        """A copy whose removals leave this one as it is."""
        twin = object.__new__(Surrogate)
        twin.__dict__ = self.__dict__ | {
            name: getattr(self, name).copy() for name in ("_position", "_scales", "_corrections", "_inverse")
        }
        return twin


class Trial:
    """Closes gates for real on a few rows, since the linear model mistakes an interacting pair for copies."""

    def __init__(self) -> None:
        self._batches: list[Pooled] = []
        self._logits: list[torch.Tensor] = []

    def add(self, batch: Pooled, logits: torch.Tensor) -> None:
        self._batches.append(batch)
        self._logits.append(logits)

    def measure(self, columns: Sequence[int]) -> tuple[float, float]:
        """The KL divergence and the expected loss of AUC with only `columns` open, and rescaled to fit best."""
        outputs = [batch.contributions(columns) for batch in self._batches]
        logits, contributions = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        before, weights = torch.cat(self._logits), torch.cat([batch.probe.weights for batch in self._batches])
        chances = before.sigmoid()
        curvature = weights * chances * (1 - chances)
        gram, target = _weighted_gram(contributions, curvature), (curvature * (before - logits)) @ contributions
        sum_over_ranks([gram, target])
        sizes, correlation = _standardise(gram.double().cpu().numpy())
        scales = np.linalg.solve(correlation + _RIDGE * np.eye(len(sizes)), target.cpu().numpy() / sizes) / sizes
        after = logits + contributions @ logits.new_tensor(scales)

        softplus = torch.nn.functional.softplus
        divergence = softplus(after.double()) - softplus(before.double()) - chances * (after - before).double()
        auc_loss = expected_auc(before, chances, weights) - expected_auc(after, chances, weights)
        totals = torch.stack([weights.double() @ divergence, auc_loss * weights.double().sum(), weights.double().sum()])
        sum_over_ranks([totals])
        return max(float(totals[0] / totals[2]), 0.0), float(totals[1] / totals[2])


def _weighted_gram(columns: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return columns.T @ (columns * weights.unsqueeze(1))


def _standardise(gram: Array) -> tuple[Array, Array]:
    sizes = np.sqrt(gram.diagonal()).clip(1e-9)
    return sizes, gram / np.outer(sizes, sizes)


def _partial_correlation(correlation: Array, position: int) -> Array:
    """One column's correlation with each of the others, with the last column, the constant, taken out."""
    constant = correlation[-1]
    spread = np.sqrt((1 - constant**2).clip(1e-9))
    return (correlation[position] - constant[position] * constant) / (spread[position] * spread)
