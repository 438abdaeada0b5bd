"""Layers that the click models share."""

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

_MASK_OFFSETS, _MIN_ONEDNN_ROWS = 2**16, 256


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`. Large fp32 products on a CPU go to oneDNN where that is the quicker."""
    is_large = not torch.compiler.is_compiling() and x.dim() == 2 and x.shape[0] >= _MIN_ONEDNN_ROWS
    is_fp32_on_cpu = is_large and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_fp32_on_cpu or not _prefers_onednn():
        return F.linear(x, weight, bias)
    return F.linear(x.contiguous().to_mkldnn(), weight, bias).to_dense()


@functools.cache
def _prefers_onednn() -> bool:
    """On AMD's processors it is twice as fast as MKL, which is torch's default. On Intel's it is the slower."""
    return torch.backends.mkldnn.is_available() and "Intel" not in torch.cpu.get_capabilities()["cpu_name"]


class Linear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)


class Dropout(nn.Module):
    """Dropout that is quick on a CPU.

    On a CPU, drawing a mask takes longer than the products around it. So there a mask is a stretch of one fixed random
    sequence, from a random place.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training or not self.rate:
            return x
        if not x.is_cpu:
            return F.dropout(x, self.rate)
        start = int(torch.randint(_MASK_OFFSETS, ()))
        masks = _masks(self.rate, x.dtype, 1 << (x.numel() + _MASK_OFFSETS).bit_length())
        return x * masks[start : start + x.numel()].view(x.shape)


@functools.lru_cache(32)
def _masks(rate: float, dtype: torch.dtype, size: int) -> torch.Tensor:
    return (torch.rand(size, generator=torch.Generator().manual_seed(size)) >= rate).to(dtype) / (1 - rate)


class BatchNorm(nn.BatchNorm1d):
    """Uses its running statistics on a batch too short to have any, such as a rank's share of the last one."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) > 1:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class Logit(nn.Linear):
    """The last layer, from [rows, width] to [rows].

    Outside training it is in full precision, since rounded logits would tie.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training or not torch.is_autocast_enabled(x.device.type):
            return super().forward(x).squeeze(1).float()
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float()).squeeze(1)


class Tower(nn.Sequential):
    """Linear layers with ReLU and dropout: [rows, width] to [rows, `self.width`]."""

    def __init__(self, width: int, hidden: Sequence[int], dropout: float, batch_norm: bool = False) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([width, *hidden]):
            layers += [Linear(inputs, outputs), *[BatchNorm(outputs)] * batch_norm, nn.ReLU(True), Dropout(dropout)]
        super().__init__(*layers)
        self.width = hidden[-1] if hidden else width
