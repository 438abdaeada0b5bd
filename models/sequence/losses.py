"""Ranking losses, one value per row."""

from typing import Any

import torch
import torch.nn.functional as F

# Scores are exponentiated as they are. bf16 and fp32 both overflow a little above this.
_MAX_SCORE = 70.0


def pairwise_loss(scores: torch.Tensor) -> torch.Tensor:
    """`scores` is [rows, 2]: the target, then a negative."""
    return F.softplus(scores[:, 1] - scores[:, 0])


def softmax_loss(
    queries: torch.Tensor,
    targets: torch.Tensor,
    negatives: torch.Tensor,
    own_columns: torch.Tensor,
    sampled_share: float,
    bf16: bool,
) -> torch.Tensor:
    """Cross-entropy over the catalogue, estimated from `negatives` that all rows share; exact if they are all of it.

    `own_columns` is where each row's target is among the negatives, or -1.
    """
    target_scores = (queries * targets).sum(1)
    others = _SummedExponentials.apply(queries, negatives, own_columns, torch.bfloat16 if bf16 else torch.float32)
    return F.softplus((others / sampled_share + 1e-30).log() - target_scores)


class _SummedExponentials(torch.autograd.Function):
    """Keeps one [rows, negatives] matrix and never writes it twice. Autograd's softmax takes several times as long."""

    @staticmethod
    def forward(ctx: Any, queries: torch.Tensor, keys: torch.Tensor, skipped: torch.Tensor, dtype: Any) -> torch.Tensor:
        keys = keys.to(dtype)
        exponentials = (queries.to(dtype) @ keys.T).clamp_(max=_MAX_SCORE).exp_()
        rows = (skipped >= 0).nonzero()[:, 0]
        exponentials[rows, skipped[rows]] = 0
        ctx.save_for_backward(queries, keys, exponentials)
        return exponentials.sum(1).float()

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        queries, keys, exponentials = ctx.saved_tensors
        of_keys = exponentials.T @ (queries * slopes[:, None]).to(keys.dtype)
        return (exponentials @ keys) * slopes[:, None], of_keys.float(), None, None
