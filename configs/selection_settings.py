"""The `selection=` group. Every key but those of `SelectionSettings` is an argument of the selector's constructor."""

from dataclasses import dataclass, fields
from typing import Any

from fieldcut import require_extra
from fieldcut.configs.checks import require, require_choice, require_positive


@dataclass
class SelectionSettings:
    name: str
    epochs: float | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        numbers = [key for key, value in vars(self).items() if type(value) in (int, float) and key != "warm_up"]
        require_positive("selection.", self, *numbers)
        for key in vars(self).keys() & {"warm_up", "min_keep", "pace", "threshold"}:
            require(0 <= (getattr(self, key) or 0) <= 1, f"selection.{key}", getattr(self, key), "from 0 to 1")

    def options(self) -> dict[str, Any]:
        shared = [key.name for key in fields(SelectionSettings)]
        return {key: value for key, value in vars(self).items() if key not in shared}


@dataclass
class EliminationSettings(SelectionSettings):
    name: str = "elimination"
    warm_up: float = 0.45
    min_keep: float = 0.1
    pace: float = 0.1


@dataclass
class ControllerSettings(SelectionSettings):
    learning_rate: float = 0.001
    every: int = 2
    warm_up: float = 0.1


@dataclass
class AutoFieldSettings(ControllerSettings):
    name: str = "autofield"
    learning_rate: float = 0.003
    min_temperature: float = 0.2
    cooling: float | None = None
    noise_per_row: bool = True
    gumbel: bool = True
    threshold: float | None = None


@dataclass
class AL1Settings(AutoFieldSettings):
    name: str = "al1"
    threshold: float | None = 0.5


@dataclass
class AL2Settings(AutoFieldSettings):
    name: str = "al2"
    gumbel: bool = False


@dataclass
class AL3Settings(AL2Settings):
    name: str = "al3"
    threshold: float | None = 0.5


@dataclass
class IDARTSSettings(ControllerSettings):
    name: str = "idarts"
    rescale: bool = False


@dataclass
class ClickRatesSettings(SelectionSettings):
    name: str = "click_rates"


@dataclass
class ClassicalSettings(SelectionSettings):
    rows: int = 30_000
    encoding: str = "rates"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("selection.encoding", self.encoding, ("rates", "codes"))
        require_extra("sklearn", "classical", f"selection={self.name}")


@dataclass
class PCASettings(ClassicalSettings):
    name: str = "pca"
    components: int | None = 8


@dataclass
class LassoSettings(ClassicalSettings):
    name: str = "lasso"
    penalty: float = 0.03


@dataclass
class GBRSettings(ClassicalSettings):
    name: str = "gbr"


@dataclass
class GBDTSettings(ClassicalSettings):
    name: str = "gbdt"


@dataclass
class PermutationSettings(SelectionSettings):
    name: str = "permutation"
    repeats: int = 2


@dataclass
class SharkSettings(SelectionSettings):
    name: str = "shark"


@dataclass
class ShuffleGateSettings(SelectionSettings):
    name: str = "shufflegate"
    travel: float = 12.0
    penalty: float = 0.01


@dataclass
class VariationalDropoutSettings(SelectionSettings):
    name: str = "variational_dropout"
    learning_rate: float = 0.01
    penalty: float = 0.002


@dataclass
class RandomSettings(SelectionSettings):
    name: str = "random"


@dataclass
class CheapestSettings(SelectionSettings):
    name: str = "cheapest"


SELECTION_SETTINGS = (
    EliminationSettings,
    AutoFieldSettings,
    AL1Settings,
    AL2Settings,
    AL3Settings,
    IDARTSSettings,
    ClickRatesSettings,
    PCASettings,
    LassoSettings,
    GBRSettings,
    GBDTSettings,
    PermutationSettings,
    SharkSettings,
    ShuffleGateSettings,
    VariationalDropoutSettings,
    RandomSettings,
    CheapestSettings,
)
