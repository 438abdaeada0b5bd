"""The self-attention encoder that SASRec and BERT4Rec share."""

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut import FieldcutError
from fieldcut.models.layers import Dropout


class Encoder(nn.Module):
    """A Transformer encoder, from [rows, n, width] to the last position's output, [rows, width].

    `visible` is [rows, n or 1, n].
    """

    def __init__(self, width: int, blocks: int, heads: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise FieldcutError(f"model.heads={heads} must divide model.width={width}.")
        self.blocks = nn.ModuleList(_Block(width, heads, dropout) for _ in range(blocks))

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        for block in self.blocks[:-1]:
            x = block(x, x, visible)
        return self.blocks[-1](x[:, -1:], x, visible[:, -1:])[:, 0]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self._heads = heads
        self.query, self.key_and_value, self.mix = (nn.Linear(width, size * width) for size in (1, 2, 1))
        self.feed_forward = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.dropout, self.attended_norm, self.norm = Dropout(dropout), nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor, context: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        parts = (self.query(x), *self.key_and_value(context).chunk(2, dim=2))
        query, key, value = (part.unflatten(2, (self._heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, visible[:, None]).transpose(1, 2).flatten(2)
        x = self.attended_norm(x + self.dropout(self.mix(attended)))
        return self.norm(x + self.dropout(self.feed_forward(x)))
