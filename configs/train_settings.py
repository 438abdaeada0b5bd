"""The `train.*` keys."""

from dataclasses import dataclass

from fieldcut import require_extra
from fieldcut.configs.checks import added, require, require_choice, require_positive

# Strong damping keeps rare ids from being memorised over many epochs. One epoch cannot memorise them.
ONE_EPOCH_TABLES = {"table_learning_rate": 0.08, "table_damping": 0.05}


@dataclass
class FitSettings:
    epochs: int = 20
    patience: int = 3
    batch_size: int | None = None
    learning_rate: float = 0.002
    weight_decay: float = 0.2
    table_learning_rate: float = 0.8
    table_damping: float = 0.8
    averaging: float = 0.25
    validation_rows: int = 200_000
    precision: str = "auto"
    tensorboard: bool | None = None

    def __post_init__(self) -> None:
        require_positive("train.", self, "epochs", "patience", "batch_size", "validation_rows")
        require_positive("train.", self, "learning_rate", "table_learning_rate", "table_damping")
        for key in ("weight_decay", "averaging"):
            require(getattr(self, key) >= 0, f"train.{key}", getattr(self, key), "0 or more")
        require_choice("train.precision", self.precision, ("auto", "fp32", "bf16"))
        if self.tensorboard:
            require_extra("tensorboard", "tensorboard", "train.tensorboard=true")


@dataclass
class TrainSettings(FitSettings):
    rare_id_dropout: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rare_id_dropout >= 0, "train.rare_id_dropout", self.rare_id_dropout, "0 or more")


@dataclass
class SequenceTrainSettings(FitSettings):
    """A model's `recipe` replaces some of these defaults."""

    patience: int = 2
    weight_decay: float = 0.05
    table_learning_rate: float = 0.05
    table_damping: float = 0.001
    loss: str = "softmax"
    ensemble: int = 4
    negatives: int = 16_384
    optimiser: str = "adagrad"
    select_on: str = "full/ndcg@10"
    refit: bool | None = added()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("train.", self, "negatives", "ensemble")
        require_choice("train.loss", self.loss, ("softmax", "pairwise"))
        require_choice("train.optimiser", self.optimiser, ("adagrad", "adam"))
        metrics = [f"{among}/{name}@{k}" for among in ("full", "sampled") for name in ("ndcg", "hr") for k in (10, 5)]
        require_choice("train.select_on", self.select_on, metrics)
