"""Layers that take the pooled embeddings apart by field, and multiply fields together."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut import FieldcutError
from fieldcut.models.click_model import Tables, field_widths, key_widths

MAX_PAIRED_FIELDS = 256
# Tables learn at a rate that suits embeddings behind a perceptron. A weight on the logit itself would overshoot.
WIDE_GAIN = 0.05


class WideAndDeep(nn.Module):
    """Pooled values to the sum of the wide weights, [rows], and the other tables' embeddings, [rows, sum of widths]."""

    def __init__(self, tables: Tables) -> None:
        super().__init__()
        self.fields = field_widths(tables[: len(tables) // 2])
        self.widths = [width for _, width in self.fields]
        self._sizes = [sum(self.widths), sum(key_widths(tables)) - sum(self.widths)]

    def forward(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        deep, wide = values.split(self._sizes, dim=1)
        return wide.unflatten(1, (len(self.widths), -1))[:, :, 0].float().sum(1) * WIDE_GAIN, deep


class Stack(nn.Module):
    """Stacks pooled embeddings by field: [rows, sum of widths] to [rows, `fields`, `width`].

    Narrower fields are padded with zeros.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self._widths, self.fields, self.width = list(widths), len(widths), max(widths)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if min(self._widths) == self.width:
            return x.unflatten(1, (self.fields, self.width))
        return torch.stack([F.pad(part, (0, self.width - part.shape[1])) for part in x.split(self._widths, 1)], 1)


def summed_pairs(stacked: torch.Tensor) -> torch.Tensor:
    """The inner products of all pairs of fields, added up and scaled by `pair_gain`: [rows].

    TorchRec's `FactorizationMachine` multiplies all pairs of numbers instead, also within one field.
    """
    stacked = stacked.float()
    return (stacked.sum(1).square().sum(1) - stacked.square().sum((1, 2))) * (pair_gain(stacked.shape[1]) / 2)


def pair_gain(fields: int) -> float:
    """Keeps the sum's response to one step of the tables about the same for any number of pairs."""
    return 3 / max(fields * (fields - 1) // 2, 12)


class PairProducts(nn.Module):
    """A vector, [rows, width], and the fields to that vector and the inner products of all pairs: [rows, `outputs`].

    Products are divided by the square root of the width, which gives them the size of their inputs.
    """

    def __init__(self, fields: int, width: int) -> None:
        if fields > MAX_PAIRED_FIELDS:
            raise FieldcutError(
                f"This model has an input for every pair of fields, so it takes at most {MAX_PAIRED_FIELDS} of them. "
                "Cut the fields with another model first."
            )
        super().__init__()
        # This brings in TorchRec's data sets and their needs, which no other model should wait for.
        from torchrec.models.dlrm import InteractionArch

        self.interaction = InteractionArch(fields)
        self.outputs, self._scale = width + fields * (fields + 1) // 2, width**-0.25

    def forward(self, vector: torch.Tensor, stacked: torch.Tensor) -> torch.Tensor:
        return self.interaction(vector * self._scale, stacked * self._scale)


class CompressedInteractions(nn.Module):
    """xDeepFM's CIN: map h of a layer is the sum over i and j of W[h, i, j] * (map i of the last layer) * (field j).

    [rows, fields, width] to each map's mean over the width: [rows, `outputs`].
    """

    def __init__(self, fields: int, maps: Sequence[int]) -> None:
        super().__init__()
        self.outputs = sum(maps)
        self.weights = nn.ParameterList(
            torch.randn(after, before, fields) / (before * fields) ** 0.5 for before, after in pairwise([fields, *maps])
        )

    def forward(self, stacked: torch.Tensor) -> torch.Tensor:
        first = last = stacked.transpose(1, 2).contiguous()
        pooled = []
        for weight in self.weights:
            # Summing over j first never forms the products of all pairs.
            mixed = F.linear(first, weight.flatten(0, 1)).unflatten(2, weight.shape[:2])
            last = (mixed * last.unsqueeze(2)).sum(3)
            pooled.append(last.mean(1))
        return torch.cat(pooled, dim=1)
