"""The `selection=` group. Every key but `name` and `epochs` is an argument of the selector's constructor."""

from dataclasses import dataclass

from fieldcut.configs.checks import require, require_positive


@dataclass
class SelectionSettings:
    name: str
    epochs: float | None = None

    def __post_init__(self) -> None:
        require_positive("selection.", self, "epochs")


@dataclass
class EliminationSettings(SelectionSettings):
    name: str = "elimination"
    warm_up: float = 0.45
    min_keep: float = 0.1
    pace: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("warm_up", "min_keep", "pace"):
            require(0 < getattr(self, key) <= 1, f"selection.{key}", getattr(self, key), "above 0 and at most 1")


@dataclass
class AutoFieldSettings(SelectionSettings):
    name: str = "autofield"
    learning_rate: float = 0.05
    every: int = 2
    warm_up: float = 0.1
    min_temperature: float = 0.2
    cooling: float | None = None
    noise_per_row: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("selection.", self, "learning_rate", "every", "min_temperature", "cooling")
        require(0 <= self.warm_up < 1, "selection.warm_up", self.warm_up, "from 0 to below 1")


@dataclass
class PermutationSettings(SelectionSettings):
    name: str = "permutation"
    repeats: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("selection.", self, "repeats")


SELECTION_SETTINGS = (EliminationSettings, AutoFieldSettings, PermutationSettings)
