"""The interface between a selector and the search that hosts it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.selection.budget import Budget
from fieldcut.selection.click_counts import Effects
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Search, Step
from fieldcut.selection.gates import FieldGates, keyed_uniform, name_keys, with_values
from fieldcut.selection.ranks import rank
from fieldcut.selection.rows import Rows


@dataclass(frozen=True)
class Probe:
    """One batch of validation rows, with the two halves of the model that scores them.

    `lookup` pools features, and `head` turns pooled embeddings into logits, [rows, tasks], in evaluation mode.
    Every rank must hold the same number of probes, since a sharded lookup is collective.
    """

    rows: Rows
    lookup: Callable[[KeyedJaggedTensor], KeyedTensor]
    head: Callable[[KeyedTensor], torch.Tensor]

    @property
    def features(self) -> KeyedJaggedTensor:
        return self.rows.features

    @property
    def labels(self) -> torch.Tensor:
        return self.rows.labels

    @property
    def weights(self) -> torch.Tensor:
        return self.rows.weights

    def pooled(self, features: KeyedJaggedTensor | None = None) -> KeyedTensor:
        # Fused tables update inside backward, so no gradient from validation rows may reach them.
        with torch.no_grad():
            pooled = self.lookup(self.features if features is None else features)
            return with_values(pooled, pooled.values().detach())

    def summed_loss(self, logits: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(logits, self.labels, self.weights, reduction="sum")


class Selector(ABC):
    """Watches `steps` training steps and finds which fields to cut.

    On each step the model looks up `restrict(features)`, passes the pooled output through `gate`, and is updated.
    `FieldSearch` then shows the batch to `observe`, and calls `after_step`. At the end it calls `finish`.

    `restrict` and `gate` may be recorded once and replayed. Whatever they use that changes must lie in a tensor, and be
    changed in place.
    """

    # Whether the order of the moves depends on what the budget counts as cost.
    weighs_cost: ClassVar[bool] = False
    # Whether it wants each step's rows for `observe`.
    observes: ClassVar[bool] = False
    # Whether it exchanges embeddings between rows, which only pooled ones allow.
    mixes_rows: ClassVar[bool] = False

    def __init__(self, costs: Costs, budget: Budget, steps: int, seed: int, device: torch.device) -> None:
        self.costs, self.budget, self.steps, self.seed, self.device = costs, budget, steps, seed, device
        self.fields = costs.fields
        self.gates = FieldGates(self.fields)
        self.rates = budget.rates(costs)
        self.step = 0
        self.effects: Effects | None = None
        unit_of = {name: unit for unit in budget.units(self.fields) for name in unit}
        # The fields of a group share their noise, so their gates open and close together.
        self._noise_keys = name_keys([min(unit_of[name]) for name in self.fields]).to(device)
        self._history: dict[int, list[float]] = {}
        self._step_on_device = torch.zeros((), dtype=torch.int64, device=device)

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        """The gates of a training batch, as [rows, fields] or [1, fields]."""
        return self.keep_probabilities().unsqueeze(0)

    def keep_probabilities(self) -> torch.Tensor:
        """The controller's state, one value per field."""
        return torch.ones(len(self.fields), device=self.device)

    def count(self, training: Iterable[Rows], validation: Iterable[Rows], tasks: int) -> None:  # noqa: B027
        """Read these rows once, before the first step, to find the `effects`. A resumed search does it again."""

    def observe(self, rows: Rows) -> None:  # noqa: B027
        """See a training batch."""

    def update(self, probes: Sequence[Probe]) -> None:  # noqa: B027
        """Learn from validation rows, if this step is due. It must leave the model as it was."""

    @abstractmethod
    def conclude(self, probes: Sequence[Probe]) -> list[Step]:
        """The moves from the full model down to the fields that must stay."""

    def gradients(self) -> list[torch.Tensor]:
        """The selector's own tensors that a training step's backward pass adds to."""
        return []

    def rejected(self) -> list[str] | None:
        """The fields that must go under any budget, if the selector also decides how many stay."""
        return None

    @property
    def wants_averaged_weights(self) -> bool:
        """Whether the next `after_step` judges better with averaged weights in the model, if the loop keeps any.

        The last step's weights are noisiest in large tables, which makes their fields look weak.
        """
        return False

    def restrict(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """The features as the tables would see them after the shrinking done so far."""
        return features

    def gate(self, pooled: KeyedTensor, row_keys: torch.Tensor | None = None) -> KeyedTensor:
        """The gated embeddings of a training batch.

        Pass each row's own number as `row_keys` to make the search independent of the number of ranks.
        """
        return self.gates(pooled, self.gate_values(self.row_keys(len(pooled.values()), row_keys)).detach())

    def after_step(self, probes: Sequence[Probe]) -> None:
        if self.step % max(1, self.steps // 100) == 0:
            self._record()
        self.step += 1
        self._step_on_device.fill_(self.step)
        self.update(probes)

    def finish(self, probes: Sequence[Probe]) -> Search:
        steps = self.conclude(probes)
        self._record()
        gates = dict(zip(self.fields, map(list, zip(*self._history.values(), strict=True)), strict=True))
        return Search(steps, self.rates, list(self._history), gates, self.rejected())

    def state_dict(self) -> dict[str, Any]:
        """The selector's state, for `torch.save`.

        Every rank must ask for it, and any rank's answer restores them all.
        """
        given = ("costs", "budget", "device", "gates", "effects")
        return {name: value for name, value in vars(self).items() if name not in given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._step_on_device.fill_(self.step)

    def row_keys(self, rows: int, given: torch.Tensor | None) -> torch.Tensor:
        return torch.arange(rows, device=self.device) + (rank() << 32) if given is None else given

    def noise(self, row_keys: torch.Tensor, stream: int = 0, per_field: bool = True) -> torch.Tensor:
        """Uniform noise for this step, as [rows, fields] or [rows, 1]. Each `stream` is independent."""
        keys = self._noise_keys if per_field else self._noise_keys.new_zeros(1)
        return keyed_uniform(row_keys, keys, (self.seed << 30) + stream + self._step_on_device * 8)

    def _record(self) -> None:
        self._history[self.step] = [round(value, 3) for value in self.keep_probabilities().tolist()]
