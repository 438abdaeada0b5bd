"""The vectors of an expression's nodes. Each is written once and read once, and its gradient goes the other way.

Plain indexing would make autograd fill and add the whole buffer at every step, which costs more than the modules.
"""

from typing import Any

import torch


class NodeStore:
    def __init__(self, slots: int, like: torch.Tensor) -> None:
        self._buffer = like.new_empty(slots, like.shape[1])
        # Every access passes this on, so the backward pass undoes them in reverse.
        self._turn = like.new_zeros(0)

    def write(self, slots: torch.Tensor, vectors: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            self._turn = _Write.apply(self._turn, vectors, slots, self._buffer)
        else:
            self._buffer[slots] = vectors

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return self._buffer[slots]
        self._turn, vectors = _Read.apply(self._turn, slots, self._buffer)
        return vectors


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: torch.Tensor, vectors: torch.Tensor, slots: torch.Tensor, buffer: Any) -> Any:
        ctx.slots, ctx.buffer = slots, buffer.index_copy_(0, slots, vectors)
        return turn.clone()

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor) -> Any:
        return slopes[0], ctx.buffer.index_select(0, ctx.slots), None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: torch.Tensor, slots: torch.Tensor, buffer: torch.Tensor) -> Any:
        ctx.slots, ctx.buffer = slots, buffer
        return turn.clone(), buffer.index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor) -> Any:
        ctx.buffer.index_copy_(0, ctx.slots, slopes[1])
        return slopes[0], None, None
