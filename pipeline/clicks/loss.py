"""The training loss of one or more tasks, on rows that may have been downsampled."""

import math

import torch
import torch.nn.functional as F

from fieldcut.pipeline.data.stream.pieces import EncodedSplit


class Loss:
    """A batch's share of the mean log loss. A short last batch counts for less, and is not blown up to a full step.

    The network predicts true rates. For the first task, whose negatives were thinned, that takes a shift of its logit.
    The others get their rows reweighted, by `negative_weights`.
    """

    def __init__(self, split: EncodedSplit, negative_weight: float, batch_size: int, device: torch.device) -> None:
        self.negative_weights = [1, *[negative_weight] * (len(split.tasks) - 1)]
        shifts = [math.log(negative_weight), *[0] * (len(split.tasks) - 1)]
        classes = [task.class_weights(own) for task, own in zip(split.tasks, self.negative_weights, strict=True)]
        # Each task's gradient is made as large as the first one's, so that a rare task also trains the tables.
        spreads = [math.sqrt(negative * positive / (negative + positive)) for negative, positive in classes]
        batch_weight = batch_size * sum(classes[0]) / split.rows
        scales = [spreads[0] / spread / batch_weight for spread in spreads]
        self._shifts, self._scales = torch.tensor([shifts, scales], dtype=torch.float32, device=device)

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The loss, from three tensors of [rows, tasks]."""
        return F.binary_cross_entropy_with_logits(
            logits + self._shifts, labels, weights * self._scales, reduction="sum"
        )
