"""What the network says of its fields: each one's contribution to each logit, as columns for the surgeon.

A contribution is the derivative of a logit by the field's gate, so one backward pass for each task gives them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut import FieldcutError
from fieldcut.selection.elimination.surgeon import Surgeon
from fieldcut.selection.elimination.within_groups import GroupSums
from fieldcut.selection.gates import FieldGates, with_values
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.selector import Probe


@dataclass(frozen=True)
class Pooled:
    """A probe's pooled embeddings in additive layers, each with its own gate per field.

    There is one layer, or two when tables may shrink: what a halving would leave, and what it would take.
    Column `layer * fields + field` names one of those gates.
    """

    probe: Probe
    layers: Sequence[KeyedTensor]
    gates: FieldGates

    def contributions(self, columns: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """With only `columns` open: the logits, [rows, tasks], and for each of them the contributions of `columns`
        and of each task's constant."""
        first = self.layers[0]
        (rows, tasks), fields = self.probe.labels.shape, len(self.gates.index)
        scales = first.values().new_zeros(fields * len(self.layers))
        scales[list(columns)] = 1
        scales = scales.expand(rows, -1).requires_grad_()
        with torch.enable_grad():
            gated = [
                self.gates(layer, part).values()
                for layer, part in zip(self.layers, scales.split(fields, 1), strict=True)
            ]
            logits = self.probe.head(with_values(first, sum(gated[1:], gated[0])))
            slopes = torch.stack([torch.autograd.grad(own, scales, retain_graph=True)[0] for own in logits.sum(0)], 1)
        constants = torch.eye(tasks, device=slopes.device).expand(rows, -1, -1)
        return logits.detach(), torch.cat([slopes[:, :, list(columns)], constants], dim=2)


class Moments:
    """The validation loss's derivatives by the scales of the open `columns`, summed over probes."""

    def __init__(self, columns: Sequence[int]) -> None:
        self._columns = columns
        self._sums: list[torch.Tensor] = []
        self._of_groups: GroupSums | None = None

    def add(self, probe: Probe, logits: torch.Tensor, contributions: torch.Tensor) -> None:
        chances, weights = logits.sigmoid(), probe.weights
        curvatures = weights * chances * (1 - chances)
        sums = [
            weighted_gram(contributions, curvatures),
            torch.tensordot(weights * (probe.labels - chances), contributions, 2),
            torch.stack([weights[:, 0].sum(), curvatures.sum(), (weights * curvatures).sum()]),
        ]
        self._sums = added(self._sums, sums)
        if groups := probe.rows.groups:
            # The slope is the columns' product with this one.
            residuals = (probe.labels - chances) / (chances * (1 - chances)).clamp(min=1e-12)
            columns = torch.cat([contributions, residuals.unsqueeze(2)], dim=2)
            self._of_groups = self._of_groups or GroupSums(groups, *columns.shape[1:])
            self._of_groups.add(groups, columns, curvatures)

    def surgeon(self) -> Surgeon:
        sum_over_ranks(self._sums)
        curvature, slope, (weight, summed, squared) = (total.cpu().numpy() for total in self._sums)
        if self._of_groups:
            between = self._of_groups.finish().products.sum(0).cpu().numpy()
            curvature, slope = curvature - between[:-1, :-1], slope - between[:-1, -1]
            weight = weight * self._of_groups.free_share
        if not np.isfinite(curvature).all():
            raise FieldcutError("The model's output is not finite during the search. Lower its learning rates.")
        return Surgeon(self._columns, curvature / weight, slope / weight, float(weight * summed / squared))


def added(sums: list[torch.Tensor], terms: list[torch.Tensor]) -> list[torch.Tensor]:
    """Add terms to running sums, in double precision. At first there are no `sums`."""
    return [each + term for each, term in zip(sums, terms, strict=True)] if sums else [term.double() for term in terms]


def weighted_gram(contributions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    columns = contributions.flatten(0, 1)
    return columns.T @ (columns * weights.reshape(-1, 1))
