"""Where the rows are, how to read them, and how columns become fields."""

import re
from dataclasses import dataclass, field
from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.checks import require, require_choice, require_positive

SPLITS = ("train", "valid", "test")
KINDS = ("categorical", "numeric", "multi", "time", "vector", "ignore")
MAX_TASKS = 16


@dataclass
class FieldSettings:
    """One column. What is left unset is inferred from training rows."""

    kind: str | None = None
    width: int | None = None
    table: str | None = None
    buckets: int | None = None
    delimiter: str | None = None
    pooling: str | None = None
    weights: str | None = None
    max_length: int | None = None
    format: str | None = None
    optional: bool = False
    both: bool | None = None
    nulls: list[str] | None = None

    def check(self, name: str) -> None:
        prefix = f"data.fields.{name}."
        require_choice(f"{prefix}kind", self.kind, KINDS)
        require_choice(f"{prefix}pooling", self.pooling, ("sum", "mean"))
        fits = self.kind in (None, "categorical", "numeric") and not (self.table or self.buckets)
        require(fits or not self.both, f"{prefix}both", self.both, "false, but for a number or id with its own table")
        require_positive(prefix, self, "width", "buckets", "max_length")


@dataclass
class TextSettings:
    """What cannot be detected in a delimited file."""

    columns: list[str] = field(default_factory=list)
    delimiter: str | None = None
    encoding: str = "utf-8"
    decimal: str = "."
    quoting: str | None = None

    def __post_init__(self) -> None:
        require_choice("data.text.decimal", self.decimal, (".", ","))
        require_choice("data.text.quoting", self.quoting, ("rfc4180", "backslash", "none"))

    @property
    def separator(self) -> str:
        """The delimiter, which may be typed as an escape such as \\t or \\x01."""
        typed = str(self.delimiter)
        return typed.encode().decode("unicode_escape") if re.fullmatch(r"\\(t|x\w\w|u\w{4}|[0-7]{3})", typed) else typed


@dataclass
class JoinSettings:
    """A small side table, found beside the main file, whose columns are looked up by `key`."""

    file: str
    key: str
    text: TextSettings = field(default_factory=TextSettings)


@dataclass
class DataSettings:
    path: str | None = None
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    pattern: str | None = None
    text: TextSettings = field(default_factory=TextSettings)
    joins: list[JoinSettings] = field(default_factory=list)

    # One column or a list of them. OmegaConf has no type for that.
    label: Any = "label"
    positive: str | None = None
    threshold: float | None = None
    weight: str | None = None
    negative_rate: float = 1.0
    downsampled: list[str] = field(default_factory=lambda: list(SPLITS))

    split: str = "auto"
    valid_share: float = 0.1
    test_share: float = 0.1
    time: str | None = None
    group: str | None = None
    segments: list[str] = field(default_factory=list)
    sample: int | None = None
    since: str | None = None
    until: str | None = None
    duplicates: str | None = None

    fields: dict[str, FieldSettings] = field(default_factory=dict)
    width: int = 16
    knots: int = 128
    min_count: int = 5
    max_vocabulary: int = 2_000_000

    def __post_init__(self) -> None:
        labels = self.labels
        require(
            0 < len(set(labels)) == len(labels) <= MAX_TASKS,
            "data.label",
            labels,
            f"1 to {MAX_TASKS} different columns",
        )
        self.label = labels if labels[1:] else labels[0]
        require_choice("data.split", self.split, ("auto", "time", "random", "group"))
        require_positive("data.", self, "valid_share", "test_share", "sample", "width", "min_count", "max_vocabulary")
        require_choice("data.duplicates", self.duplicates, ("refuse", "allow"))
        require(self.knots >= 2, "data.knots", self.knots, "at least 2")
        require(0 < self.negative_rate <= 1, "data.negative_rate", self.negative_rate, "above 0 and at most 1")
        require(self.valid_share + self.test_share < 1, "data.test_share", self.test_share, "under 1 - valid_share")
        for split in self.downsampled:
            require_choice("data.downsampled", split, SPLITS)
        for name, settings in self.fields.items():
            settings.check(name)
        if self.positive is not None and self.threshold is not None:
            raise FieldcutError("data.positive and data.threshold both define the label. Give one of them.")
        if self.split == "group" and not self.group:
            raise FieldcutError("data.split=group needs a column to group by. Add data.group=COLUMN.")

    @property
    def labels(self) -> list[str]:
        """The label columns, one for each task."""
        return list(map(str, self.label if isinstance(self.label, list) else [self.label]))

    def locations(self) -> dict[str, str]:
        """The given inputs: `path` alone, the three splits, or nothing."""
        given = {key: value for key in ("path", *SPLITS) if (value := getattr(self, key)) is not None}
        if given and tuple(given) not in (("path",), SPLITS):
            raise FieldcutError(
                f"Got data.{', data.'.join(given)}. Give either data.path, to be split, "
                "or all of data.train, data.valid and data.test."
            )
        return given

    def of(self, column: str) -> FieldSettings:
        return self.fields.get(column) or FieldSettings()
