"""Every click model, by the name that `model=` takes."""

from torch import nn

from fieldcut.models.mlp import MLP

MODELS: dict[str, type[nn.Module]] = {"mlp": MLP}
