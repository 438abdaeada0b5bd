"""Ranking losses, one value per row."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

# Scores are exponentiated as they are. bf16 and fp32 both overflow a little above this.
_MAX_SCORE = 70.0


def pairwise_loss(scores: torch.Tensor) -> torch.Tensor:
    """The loss of ranking a negative above the target. `scores` is [rows, 2]: the target, then a negative."""
    return F.softplus(scores[:, 1] - scores[:, 0])


@dataclass(frozen=True)
class Softmax:
    """A softmax over the catalogue, estimated from `negatives` that all rows share; exact if they are all of it.

    `targets` and `negatives` are embeddings. `log_weights` say how many items each negative stands for.
    `own_columns`, [rows, 2], is where a row's target is among the negatives, or -1.
    Each of the `slices` of the width must rank on its own. Their summed scores then act as an ensemble's.
    With `steady`, no tensor's shape may depend on the rows.
    """

    targets: torch.Tensor
    negatives: torch.Tensor
    log_weights: torch.Tensor
    own_columns: torch.Tensor
    slices: int = 1
    bf16: bool = False
    steady: bool = False

    def __call__(self, queries: torch.Tensor, rows: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The target's log-probability and the log of the normaliser, each [queries, slices].

        `rows` names each query's row, unless there is one query for each.
        """
        targets, own = (each if rows is None else each[rows] for each in (self.targets, self.own_columns))
        dtype, queries = torch.bfloat16 if self.bf16 else torch.float32, queries.float()
        with torch.autocast(queries.device.type, enabled=False):
            pairs = zip(queries.chunk(self.slices, 1), self.negatives.chunk(self.slices, 1), strict=True)
            others = torch.stack([_SummedExponentials.apply(*pair, self.log_weights, own, dtype) for pair in pairs], 1)
        scores = (queries * targets).unflatten(1, (self.slices, -1)).sum(2)
        normalisers = torch.logaddexp(scores, (others + 1e-30).log())
        return scores - normalisers, normalisers


class _SummedExponentials(torch.autograd.Function):
    """Keeps one [rows, negatives] matrix and never writes it twice. Autograd's softmax takes several times as long."""

    @staticmethod
    def forward(
        ctx: Any, queries: torch.Tensor, keys: torch.Tensor, biases: torch.Tensor, skipped: torch.Tensor, dtype: Any
    ) -> torch.Tensor:
        queries, keys = queries.to(dtype), keys.to(dtype).contiguous()
        exponentials = F.linear(queries, keys, biases.to(dtype)).clamp_(max=_MAX_SCORE).exp_()
        columns = skipped.clamp(min=0)
        exponentials.scatter_(1, columns, exponentials.gather(1, columns) * (skipped < 0))
        ctx.save_for_backward(queries, keys, exponentials)
        return exponentials.sum(1).float()

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None, None]:
        queries, keys, exponentials = ctx.saved_tensors
        of_keys = exponentials.T @ (queries * slopes[:, None]).to(keys.dtype)
        return (exponentials @ keys) * slopes[:, None], of_keys.float(), None, None, None
