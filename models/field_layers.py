"""Layers over the joined embeddings. A field's random draws follow from its name, whatever other fields there are.

So a pruned model starts as the full one does and drops out the same values, and less noise lies between the two.
"""

import functools
import zlib
from collections.abc import Sequence

import torch
from torch import nn

from fieldcut.models.click_model import Fields
from fieldcut.models.layers import Linear, Tower

_MASKS = 512


def draws_by_field(fields: Fields, rows: int, seed: int) -> torch.Tensor:
    """Uniform noise, [rows, sum of widths]. A narrowed field keeps its leading columns."""
    generators = (torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode())) for name, _ in fields)
    columns = [torch.rand(width, rows, generator=own) for (_, width), own in zip(fields, generators, strict=True)]
    return torch.cat(columns).T


class FieldLinear(Linear):
    def __init__(self, fields: Fields, outputs: int) -> None:
        super().__init__(sum(width for _, width in fields), outputs)
        with torch.no_grad():
            draws = draws_by_field([*fields, ("", 1)], outputs, torch.initial_seed())
            values = (2 * draws - 1) / self.in_features**0.5  # The range of torch's own.
            self.weight.copy_(values[:, :-1])
            self.bias.copy_(values[:, -1])


class FieldTower(Tower):
    def __init__(self, fields: Fields, hidden: Sequence[int], dropout: float, batch_norm: bool = False) -> None:
        super().__init__(sum(width for _, width in fields), hidden, dropout, batch_norm)
        if hidden:
            self[0] = FieldLinear(fields, hidden[0])


class FieldDropout(nn.Module):
    """Dropout on pooled embeddings. Each row gets one of a fixed set of masks, at random."""

    def __init__(self, fields: Fields, rate: float) -> None:
        super().__init__()
        self.rate, self._masks = rate, functools.cache(functools.partial(_masks, fields, rate))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training or not self.rate:
            return x
        chosen = torch.randint(_MASKS, [len(x)], device=x.device)
        return x * self._masks(x.dtype, x.device).index_select(0, chosen)


def _masks(fields: Fields, rate: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The masks that rows choose from. Every column is dropped by the same number of masks."""
    dropped = round(rate * _MASKS)
    kept = draws_by_field(fields, _MASKS, 0).argsort(0) >= dropped
    return (kept / (1 - dropped / _MASKS)).to(device, dtype).contiguous()
