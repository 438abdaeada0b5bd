"""MANAS (Chen, Li, Zhu and Zhang, CIKM 2022), and NANAS, its ablation whose controller never sees the items."""

from collections.abc import Mapping
from typing import Any

import torch

from fieldcut.models.sequence.architecture import Architecture
from fieldcut.models.sequence.controller import Controller
from fieldcut.models.sequence.expression_model import ExpressionModel
from fieldcut.models.sequence.sequence_model import History


class MANAS(ExpressionModel):
    """The child trains on sampled architectures, or with `greedy_training` on the likeliest."""

    adaptive = True

    def __init__(
        self, width: int, history: int, controller: Mapping[str, Any], greedy_training: bool, **child: Any
    ) -> None:
        super().__init__(width, history, **child)
        shape = {key: controller[key] for key in ("width", "squash", "not_bias", "chain_bias")}
        self.controller = Controller(width, history, **shape, adaptive=self.adaptive)
        self._greedy_training = greedy_training

    def architecture(self, history: History, sample: bool) -> Architecture:
        with torch.autocast(history.items.device.type, enabled=False):
            return self.controller.decode(history, sample and not (self.training and self._greedy_training))


class NANAS(MANAS):
    adaptive = False
