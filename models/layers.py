"""Layers that the click models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


class Dropout(nn.Module):
    """Dropout from one random byte per value, which on a CPU is many times faster than `nn.Dropout`.

    The rate is rounded to a multiple of 1/256.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropped_bytes = round(rate * 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training or not self.dropped_bytes:
            return x
        words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64, device=x.device).random_(-(2**63), None)
        draws = words.view(torch.uint8)[: x.numel()].view(x.shape)
        keep = draws.clamp_(self.dropped_bytes - 1, self.dropped_bytes).sub_(self.dropped_bytes - 1)
        return x * keep.to(x.dtype).mul_(256 / (256 - self.dropped_bytes))


class BatchNorm(nn.BatchNorm1d):
    """Uses its running statistics on a batch too short to have any, such as a rank's share of the last one."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) > 1:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class Logit(nn.Linear):
    """[rows, width] to [rows], in full precision, since rounded logits would tie."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float()).squeeze(1)


class Tower(nn.Sequential):
    """Linear layers with ReLU and dropout: [rows, width] to [rows, `self.width`]."""

    def __init__(self, width: int, hidden: Sequence[int], dropout: float, batch_norm: bool = False) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([width, *hidden]):
            layers += [nn.Linear(inputs, outputs), *[BatchNorm(outputs)] * batch_norm, nn.ReLU(True), Dropout(dropout)]
        super().__init__(*layers)
        self.width = hidden[-1] if hidden else width
