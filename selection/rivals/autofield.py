"""The published method: Wang, Zhao, Xu and Wu, "AutoField", WWW 2022."""

from typing import Any

import torch

from fieldcut.selection.rivals.learned import LearnedGates


class AutoField(LearnedGates):
    """A keep probability per field drives Gumbel gates, and learns from validation rows between model steps.

    `logits` are ln(keep) - ln(drop). The temperature falls by `cooling` per step; by default it reaches
    `min_temperature` as the run ends. The paper's ablations drop the `gumbel` noise, or keep only the fields whose
    probability is above a `threshold`.
    """

    def __init__(
        self,
        *args: Any,
        learning_rate: float = 0.003,
        every: int = 2,
        warm_up: float = 0.1,
        min_temperature: float = 0.2,
        cooling: float | None = None,
        noise_per_row: bool = True,
        gumbel: bool = True,
        threshold: float | None = None,
    ) -> None:
        super().__init__(*args, learning_rate=learning_rate, every=every, warm_up=warm_up)
        self._min_temperature, self._noise_per_row = min_temperature, noise_per_row
        self._cooling = cooling or (1 - min_temperature) / max(self.steps, 1)
        self._gumbel, self._threshold = gumbel, threshold

    @property
    def temperature(self) -> torch.Tensor:
        return (1 - self._cooling * self._step_on_device).clamp(min=self._min_temperature)

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        if not self._gumbel:
            return self.logits.sigmoid().unsqueeze(0)
        # The difference of two Gumbel draws is logistic.
        noise = self.noise(row_keys if self._noise_per_row else row_keys.new_zeros(1)).logit()
        return torch.sigmoid((self.logits + noise) / self.temperature)

    def rejected(self) -> list[str] | None:
        if self._threshold is None:
            return None
        chances = self.keep_probabilities().tolist()
        return [name for name, chance in zip(self.fields, chances, strict=True) if chance <= self._threshold]


class AL1(AutoField):
    def __init__(self, *args: Any, threshold: float | None = 0.5, **options: Any) -> None:
        super().__init__(*args, threshold=threshold, **options)


class AL2(AutoField):
    def __init__(self, *args: Any, gumbel: bool = False, **options: Any) -> None:
        super().__init__(*args, gumbel=gumbel, **options)


class AL3(AL1, AL2):
    """AutoField with both of the paper's ablations at once."""
