"""An interaction log, and the `model=` group of next-item models."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from fieldcut import FieldcutError
from fieldcut.configs.checks import added, require, require_choice, require_positive
from fieldcut.configs.data_settings import TextSettings
from fieldcut.configs.model_settings import ModelSettings

MAX_HISTORY = 200
# The default model's training, which its baselines share.
_RECIPE = {"patience": 1, "ensemble": 2, "negatives": 2048, "learning_rate": 0.003, "refit": True}


@dataclass
class LogSettings:
    path: str | None = None
    pattern: str | None = None
    text: TextSettings = field(default_factory=TextSettings)
    user: str = "user_id"
    item: str = "item_id"
    order: str | None = "timestamp"
    order_format: str | None = None
    repeats: str = "drop"
    protocol: str = "leave_one_out"
    valid_share: float = 0.1
    test_share: float = 0.1
    min_history: int | None = None
    items: str | None = added()
    rating: str | None = added()
    like_above: float | None = added()

    def __post_init__(self) -> None:
        if (self.rating is None) != (self.like_above is None):
            raise FieldcutError(
                "data.rating and data.like_above go together: a column, and the value that a like exceeds."
            )
        require_choice("data.repeats", self.repeats, ("drop", "keep"))
        require_choice("data.protocol", self.protocol, ("leave_one_out", "authors", "time"))
        require_positive("data.", self, "valid_share", "test_share", "min_history")
        require(self.valid_share + self.test_share < 1, "data.test_share", self.test_share, "under 1 - valid_share")
        require(self.user != self.item, "data.item", self.item, "another column than data.user")


@dataclass
class SequenceModelSettings(ModelSettings):
    """`recipe` holds the model's own `train.*` defaults."""

    recipe: ClassVar[dict[str, Any]] = {}

    width: int = 256
    untied: bool = True
    history: int = 10
    dropout: float = 0.5
    counts: bool | None = added()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % 4 == 0, "model.width", self.width, "a multiple of 4")
        require(self.history <= MAX_HISTORY, "model.history", self.history, f"at most {MAX_HISTORY}")

    @property
    def has_controller(self) -> bool:
        return False


@dataclass
class ExpressionSettings(SequenceModelSettings):
    dropout: float = 0.6
    child: str = "residual"
    hidden: int = 64
    logic_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("model.child", self.child, ("residual", "paper", *["clauses"] * (self.name == "manas")))
        has_laws = self.child != "clauses" or not self.logic_weight
        require(has_laws, "model.logic_weight", self.logic_weight, "0, or go with model.child=residual")


@dataclass
class PolicySettings:
    width: int = 32
    squash: float = 4.0
    not_bias: float = 5.0
    chain_bias: float = 5.0
    learning_rate: float = 0.005
    updates: int = 30
    rows: int = 256
    samples: int = 4
    entropy: float = 0.001
    reward: str = "likelihood"

    def __post_init__(self) -> None:
        require_positive("model.controller.", self, "width", "squash", "learning_rate", "updates", "rows")
        require(self.squash <= 6, "model.controller.squash", self.squash, "at most 6")
        require(self.samples >= 2, "model.controller.samples", self.samples, "at least 2")
        require(self.entropy >= 0, "model.controller.entropy", self.entropy, "0 or more")
        require_choice("model.controller.reward", self.reward, ("likelihood", "ranks"))


@dataclass
class SearchSettings(ExpressionSettings):
    name: str = "manas"
    controller: PolicySettings = field(default_factory=PolicySettings)
    greedy_training: bool = False

    @property
    def has_controller(self) -> bool:
        return True


@dataclass
class ManasSettings(SearchSettings):
    recipe: ClassVar[dict[str, Any]] = _RECIPE

    width: int = 128
    dropout: float = 0.5
    child: str = "clauses"
    counts: bool | None = added(True)
    clauses: str | None = added("similarity")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("model.clauses", self.clauses, ("learned", "similarity", "random", "items", "one"))

    @property
    def has_controller(self) -> bool:
        return self.child != "clauses" or self.clauses == "learned"


@dataclass
class ManasPaperSettings(SearchSettings):
    recipe: ClassVar[dict[str, Any]] = {
        "epochs": 100,
        "patience": 10,
        "batch_size": 256,
        "learning_rate": 0.001,
        "weight_decay": 1e-5,
        "averaging": 0,
        "precision": "fp32",
        "loss": "pairwise",
        "ensemble": 1,
        "optimiser": "adam",
        "select_on": "sampled/ndcg@5",
    }

    width: int = 64
    untied: bool = False
    history: int = 4
    dropout: float = 0.0
    child: str = "paper"
    logic_weight: float = 1e-5
    controller: PolicySettings = field(
        default_factory=lambda: PolicySettings(
            64, squash=1.5, not_bias=0, chain_bias=0, updates=50, entropy=1e-4, reward="ranks"
        )
    )


@dataclass
class NanasSettings(SearchSettings):
    name: str = "nanas"


@dataclass
class AndChainSettings(ExpressionSettings):
    name: str = "and_chain"


@dataclass
class RandomExpressionSettings(ExpressionSettings):
    name: str = "random_expression"


@dataclass
class NCRSettings(ExpressionSettings):
    name: str = "ncr"
    logic_weight: float = 0.1


@dataclass
class BaselineSettings(SequenceModelSettings):
    recipe: ClassVar[dict[str, Any]] = _RECIPE

    width: int = 128
    counts: bool | None = added(True)


@dataclass
class CountsSettings(BaselineSettings):
    recipe: ClassVar[dict[str, Any]] = _RECIPE | {"ensemble": 1, "epochs": 1}

    name: str = "counts"
    width: int = 4
    untied: bool = False


@dataclass
class GRU4RecSettings(BaselineSettings):
    name: str = "gru4rec"
    hidden: int = 128


@dataclass
class NARMSettings(GRU4RecSettings):
    name: str = "narm"


@dataclass
class CaserSettings(BaselineSettings):
    name: str = "caser"
    horizontal: int = 16
    vertical: int = 2


@dataclass
class SASRecSettings(BaselineSettings):
    name: str = "sasrec"
    blocks: int = 1
    heads: int = 2


@dataclass
class BERT4RecSettings(SASRecSettings):
    name: str = "bert4rec"
    blocks: int = 2


SEQUENCE_MODEL_SETTINGS: dict[str, type[SequenceModelSettings]] = {
    "manas": ManasSettings,
    "manas_paper": ManasPaperSettings,
    "nanas": NanasSettings,
    "and_chain": AndChainSettings,
    "random_expression": RandomExpressionSettings,
    "ncr": NCRSettings,
    "gru4rec": GRU4RecSettings,
    "narm": NARMSettings,
    "caser": CaserSettings,
    "sasrec": SASRecSettings,
    "bert4rec": BERT4RecSettings,
    "counts": CountsSettings,
}
