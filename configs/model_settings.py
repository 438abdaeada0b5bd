"""The `model=` group of click models. Every key but `name` is an argument of the model's constructor."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from fieldcut.configs.checks import require


@dataclass
class ModelSettings:
    name: str

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, list):
                require(all(size > 0 for size in value), f"model.{key}", value, "a list of sizes above 0")
            elif key.endswith("dropout") and type(value) is float:
                require(0 <= value < 0.99, f"model.{key}", value, "from 0 to below 0.99")
            elif type(value) is int:
                require(value > 0, f"model.{key}", value, "above 0")
            elif type(value) is float:
                require(value >= 0, f"model.{key}", value, "0 or more")


@dataclass
class FMSettings(ModelSettings):
    name: str = "fm"
    dropout: float = 0.15


@dataclass
class DeepSettings(ModelSettings):
    hidden: list[int] = field(default_factory=lambda: [256, 128])
    dropout: float = 0.15


@dataclass
class MLPSettings(DeepSettings):
    name: str = "mlp"
    input_dropout: bool = True
    batch_norm: bool = False


@dataclass
class WideDeepSettings(DeepSettings):
    name: str = "wide_deep"


@dataclass
class DeepFMSettings(DeepSettings):
    name: str = "deepfm"


@dataclass
class XDeepFMSettings(DeepSettings):
    name: str = "xdeepfm"
    maps: list[int] = field(default_factory=lambda: [8, 8])

    def __post_init__(self) -> None:
        super().__post_init__()
        require(bool(self.maps), "model.maps", self.maps, "a list of at least one size")


@dataclass
class IPNNSettings(DeepSettings):
    name: str = "ipnn"


@dataclass
class DCNSettings(DeepSettings):
    name: str = "dcn"
    cross_layers: int = 2


@dataclass
class DCNv2Settings(DCNSettings):
    name: str = "dcn_v2"
    rank: int = 32


@dataclass
class DLRMSettings(DeepSettings):
    name: str = "dlrm"
    bottom: list[int] = field(default_factory=lambda: [128])


@dataclass
class MMoESettings(DeepSettings):
    """`hidden` are each expert's layers."""

    name: str = "mmoe"
    hidden: list[int] = field(default_factory=lambda: [128])
    experts: int = 3
    tower: list[int] = field(default_factory=lambda: [64])


@dataclass
class OwnModelSettings(ModelSettings):
    """`target` is the import path of the user's own class, which is built as `Class(tables, **options)`."""

    name: str = "own"
    target: str = MISSING
    options: dict[str, Any] = field(default_factory=dict)


MODEL_SETTINGS = (
    OwnModelSettings,
    MLPSettings,
    FMSettings,
    DeepFMSettings,
    XDeepFMSettings,
    IPNNSettings,
    WideDeepSettings,
    DCNSettings,
    DCNv2Settings,
    DLRMSettings,
    MMoESettings,
)
