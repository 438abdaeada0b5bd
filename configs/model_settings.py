"""The `model=` group. Every key but `name` is an argument of the model's constructor."""

from dataclasses import dataclass, field

from fieldcut.configs.checks import require


@dataclass
class ModelSettings:
    name: str


@dataclass
class MLPSettings(ModelSettings):
    name: str = "mlp"
    hidden: list[int] = field(default_factory=lambda: [256, 128])
    dropout: float = 0.15
    input_dropout: bool = True
    batch_norm: bool = False

    def __post_init__(self) -> None:
        require(all(size > 0 for size in self.hidden), "model.hidden", self.hidden, "a list of sizes above 0")
        require(0 <= self.dropout < 0.99, "model.dropout", self.dropout, "from 0 to below 0.99")


MODEL_SETTINGS = (MLPSettings,)
