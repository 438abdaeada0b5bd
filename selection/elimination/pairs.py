"""Find pairs of fields that help together in a way that the model has not learned yet.

Among hundreds of fields, a short training often misses such a pair, and both would then go as noise. A score test
finds it directly: do the model's errors correlate with products of the two fields' embeddings?
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from fieldcut.selection.costs import Move
from fieldcut.selection.curve import Step
from fieldcut.selection.gates import FieldGates
from fieldcut.selection.ranks import rank_count, sum_over_ranks
from fieldcut.selection.selector import Probe

_ROWS, _DIRECTIONS, _MAX_COLUMNS = 8192, 4, 4096
_MAX_DEPENDENCE = 0.1


@torch.no_grad()
def unlearned_pairs(probes: Sequence[Probe], gates: FieldGates) -> dict[tuple[str, str], float]:
    """The log loss that each such pair would save."""
    owners = gates.owners(probes[0].pooled())
    directions = max(1, min(_DIRECTIONS, _MAX_COLUMNS // len(owners)))
    parts, errors, weights, rows = [], [], [], 0
    for probe in probes:
        pooled = probe.pooled()
        errors.append(probe.weights * (probe.labels - probe.head(pooled).sigmoid()))
        weights.append(probe.weights)
        columns = pooled.values().split(pooled.length_per_key(), dim=1)
        parts.append(torch.stack([_leading(of_key, directions) for of_key in columns], dim=1))
        if (rows := rows + probe.features.stride() * rank_count()) >= _ROWS:
            break
    x, error, weight = _whitened(torch.cat(parts)).flatten(1), torch.cat(errors).unsqueeze(1), torch.cat(weights)
    sums = [x.T @ (x * error), x.square().T @ (x * error).square(), x.T @ x]
    totals = torch.stack([weight.sum(), weight.square().sum(), weight.new_tensor(len(weight))])
    sum_over_ranks([*sums, totals])

    def per_pair(entries: torch.Tensor) -> torch.Tensor:
        return entries.view(len(owners), directions, len(owners), directions).sum(dim=(1, 3))

    # The threshold lies beyond what chance gives among this many pairs.
    excess = per_pair(sums[0].square() / sums[1].clamp(min=1e-12)) - (40 + 8 * math.log(len(owners)))
    # For fields that overlap, such as copies, a product is just a function of one of them.
    independent = per_pair((sums[2] / totals[2]).square()) < _MAX_DEPENDENCE
    gains = (excess * independent).triu(1) / (2 * totals[0].square() / totals[1])
    return {
        (owners[a], owners[b]): gains[a, b].item() for a, b in (gains > 0).nonzero().tolist() if owners[a] != owners[b]
    }


class Partners:
    """Notices the fields whose effect vanished along with another field, so that the report can say why they went."""

    def __init__(self) -> None:
        self._effects: Mapping[Move, float] = {}
        self._partner_of: dict[Move, str] = {}
        self._gone: Step | None = None

    def observe(self, effects: Mapping[Move, float], pairs: Iterable[tuple[str, str]]) -> None:
        """`effects` are this round's, and `pairs` are those that the model had not learned."""
        if (gone := self._gone) and gone.move.fields and gone.worth > 2 * gone.error:
            name = gone.move.fields[0]
            before = {Move((other,)): gone.worth for pair in pairs if name in pair for other in pair} | dict(
                self._effects
            )
            for move, effect in before.items():
                if move != gone.move and effect > gone.worth / 5 and effects.get(move, 0) < effect / 4:
                    self._partner_of[move] = name
        self._effects, self._gone = effects, None

    def label(self, taken: Sequence[Step]) -> list[Step]:
        self._gone = max(taken, key=lambda step: step.worth)
        return [dataclasses.replace(step, partner=self._partner_of.pop(step.move, None)) for step in taken]


def _leading(columns: torch.Tensor, count: int) -> torch.Tensor:
    return torch.nn.functional.pad(columns[:, :count].float(), (0, max(count - columns.shape[1], 0)))


def _whitened(x: torch.Tensor) -> torch.Tensor:
    """[rows, keys, directions], with each key's directions uncorrelated and of variance 1, or else 0."""
    total, rows = x.sum(dim=0), x.new_tensor(len(x))
    sum_over_ranks([total, rows])
    x = x - total / rows
    covariance = torch.einsum("nki,nkj->kij", x, x)
    sum_over_ranks([covariance])
    variances, axes = torch.linalg.eigh(covariance / rows)
    usable = variances > (1e-4 * variances[:, -1:]).clamp(min=1e-8)
    return torch.einsum("nki,kij->nkj", x, axes * torch.where(usable, variances.rsqrt(), 0).unsqueeze(1))
