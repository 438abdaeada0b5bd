"""Logical expressions over a history as tensors, so that any mix of them runs in one batch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

AND, OR = 0, 1
_WORDS = ("and", "or", "not")


@dataclass(frozen=True)
class Node:
    """A leaf has the `place` of its item in the history, and any other node a `word` and two `operands`."""

    negated: bool
    place: int = -1
    word: str = ""
    operands: tuple["Node", ...] = ()

    def text(self, names: Sequence[str], outermost: bool = True) -> str:
        """Such as `(A and not B) or C`. A name that could be misread is quoted."""
        if self.operands:
            text = f" {self.word} ".join(operand.text(names, False) for operand in self.operands)
            text = text if outermost else f"({text})"
        else:
            text = names[self.place]
            text = text if re.fullmatch(r"[\w.:-]+", text) and text not in _WORDS else json.dumps(text)
        return "not " * self.negated + text


@dataclass(frozen=True)
class Architecture:
    """Nodes 0 to n - 1 are the places of a history. Step t joins two unused nodes into node n + t.

    `op` is [rows, n - 1]. `operands`, in rising order, and `negate` are [rows, n - 1, 2]. A row of m items has them
    in its last m places and uses only its first m - 1 steps.
    """

    op: torch.Tensor
    operands: torch.Tensor
    negate: torch.Tensor

    @classmethod
    def chain(cls, lengths: torch.Tensor, n: int, op: int) -> "Architecture":
        """An expression that joins a history's items, from the oldest to the newest."""
        steps, first = torch.arange(n - 1, device=lengths.device), (n - lengths)[:, None]
        item, so_far = (first + steps + 1).clamp(max=n - 1), torch.where(steps == 0, first, n + steps - 1)
        operands = torch.stack([item, so_far], 2).sort(2).values
        return cls(torch.full_like(item, op), operands, torch.zeros_like(operands, dtype=torch.bool))

    @classmethod
    def random(cls, present: torch.Tensor) -> "Architecture":
        """A random expression for each row. Every sequence of decisions is equally likely."""
        (rows, n), device = present.shape, present.device
        unused = torch.cat([present, present.new_zeros(rows, n - 1)], 1)
        operands = torch.empty(rows, n - 1, 2, dtype=torch.long, device=device)
        for step in range(n - 1):
            operands[:, step] = (torch.rand(unused.shape, device=device) + 2 * unused).topk(2).indices.sort().values
            unused.scatter_(1, operands[:, step], False)[:, n + step] = True
        return cls(torch.randint(2, (rows, n - 1), device=device), operands, torch.rand_like(operands.float()) < 0.5)

    def roots(self, lengths: torch.Tensor) -> torch.Tensor:
        return self.op.shape[1] + lengths - 1

    def trees(self, lengths: torch.Tensor) -> list[Node]:
        n = self.op.shape[1] + 1

        def tree(row: tuple[list[int], list[list[int]], list[list[bool]]], node: int, negated: bool) -> Node:
            if node < n:
                return Node(negated, node)
            op, operands, negate = (part[node - n] for part in row)
            return Node(negated, -1, _WORDS[op], tuple(map(tree, (row, row), operands, negate)))  # type: ignore

        rows = zip(self.op.tolist(), self.operands.tolist(), self.negate.tolist(), strict=True)
        return [tree(row, root, False) for row, root in zip(rows, self.roots(lengths).tolist(), strict=True)]
