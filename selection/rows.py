"""A batch as a search sees it, and how several tasks are weighed against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from fieldcut import FieldcutError
from fieldcut.selection.ranks import sum_over_ranks


@dataclass(frozen=True)
class Items:
    """Each id of a batch with its row, the place of its feature among the keys, and its weight if it has one."""

    rows: torch.Tensor
    places: torch.Tensor
    ids: torch.Tensor
    shares: torch.Tensor | None


@dataclass(frozen=True)
class Groups:
    """The number of each row's group, among the `count` that all batches and ranks have together."""

    numbers: torch.Tensor
    count: int


@dataclass(frozen=True)
class Rows:
    """A batch of labelled rows.

    `labels` and `weights` are [rows, tasks], and a missing label has weight 0. `features` may end in filler rows.

    `keys` number the rows. If they are a row's own, its gates do not depend on the rank that it lands on.
    With `groups`, only the order of the rows within each one matters.
    """

    features: KeyedJaggedTensor
    labels: torch.Tensor
    weights: torch.Tensor
    keys: torch.Tensor | None = None
    groups: Groups | None = None

    def scaled(self, factors: torch.Tensor) -> "Rows":
        """These rows, with each task's weights multiplied by its factor."""
        return replace(self, weights=self.weights * factors)

    def items(self) -> Items:
        ids, stride, keys = self.features.values(), self.features.stride(), len(self.features.keys())
        lengths = self.features.lengths()
        rows, places = torch.arange(stride, device=ids.device).repeat(keys), torch.arange(keys, device=ids.device)
        sizes = lengths.view(keys, stride).sum(1)
        return Items(
            rows if bool((lengths == 1).all()) else rows.repeat_interleave(lengths, output_size=len(ids)),
            places.repeat_interleave(sizes, output_size=len(ids)),
            ids,
            self.features.weights_or_none(),
        )


def task_weights(batches: Sequence[Rows]) -> torch.Tensor:
    """Factors that make a shift of any task's logits cost the log loss that it would cost the first task.

    AUC responds to such a shift about alike at any click rate, so a rare task then counts as much as a common one.
    """
    clicks = torch.stack([(rows.weights * rows.labels).sum(0) for rows in batches]).sum(0)
    weight = torch.stack([rows.weights.sum(0) for rows in batches]).sum(0)
    sum_over_ranks([clicks, weight])
    curvatures = clicks * (1 - clicks / weight)
    if len(curvatures) == 1:
        return torch.ones_like(curvatures)
    for task in (~(curvatures > 0)).nonzero().flatten().tolist():
        raise FieldcutError(f"The search's validation rows hold one class of task {task + 1}. Give it more of them.")
    return curvatures[0] / curvatures
