"""The published method: Wang, Zhao, Xu and Wu, "AutoField", WWW 2022."""

from collections.abc import Sequence
from typing import Any

import torch

from fieldcut.selection.curve import Step
from fieldcut.selection.ranking import trace_ranking
from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.selector import Probe, Selector


class AutoField(Selector):
    """A keep probability per field drives Gumbel gates, and learns from validation rows between model steps.

    The temperature falls by `cooling` per step; by default it reaches `min_temperature` as the run ends.
    """

    def __init__(
        self,
        *args: Any,
        learning_rate: float = 0.05,
        every: int = 2,
        warm_up: float = 0.1,
        min_temperature: float = 0.2,
        cooling: float | None = None,
        noise_per_row: bool = True,
    ) -> None:
        super().__init__(*args)
        # ln(keep) - ln(drop). Only this difference reaches the gate.
        self.logits = torch.zeros(len(self.fields), device=self.device, requires_grad=True)
        self._optimizer = torch.optim.Adam([self.logits], learning_rate)
        self._every, self._first_update = every, warm_up * self.steps
        self._min_temperature, self._noise_per_row = min_temperature, noise_per_row
        self._cooling = cooling or (1 - min_temperature) / self.steps

    @property
    def temperature(self) -> float:
        return max(self._min_temperature, 1 - self._cooling * self.step)

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        # The difference of two Gumbel draws is logistic.
        noise = self.noise(row_keys if self._noise_per_row else row_keys.new_zeros(1)).logit()
        return torch.sigmoid((self.logits + noise) / self.temperature)

    def keep_probabilities(self) -> torch.Tensor:
        return self.logits.detach().sigmoid()

    def update(self, probes: Sequence[Probe]) -> None:
        if self.step < self._first_update or self.step % self._every:
            return
        probe = probes[self.step // self._every % len(probes)]
        row_keys = self.row_keys(len(probe.labels), probe.row_keys)
        loss = probe.summed_loss(probe.head(self.gates(probe.pooled(), self.gate_values(-1 - row_keys))))
        (gradient,) = torch.autograd.grad(loss, self.logits)
        weight = probe.weights.sum()
        sum_over_ranks([gradient, weight])
        self.logits.grad = gradient / weight.clamp(min=1e-12)
        self._optimizer.step()

    def conclude(self, probes: Sequence[Probe]) -> list[Step]:
        return trace_ranking(self, self.logits.tolist(), probes)
