"""The root settings of each command."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from fieldcut.configs.checks import parse_bytes, require, require_choice, require_positive
from fieldcut.configs.cluster_settings import ResourceSettings, ShardingSettings
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.configs.selection_settings import SelectionSettings

# Keys that say where and how a job runs, not what it computes.
PLACEMENT_KEYS = ("out", "workers", "device", "nodes", "cache", "dry_run", "checkpoint_seconds", "resources")
# A scheduler sets this to its process id, to have the launcher stop when the scheduler is killed.
PARENT_VARIABLE = "FIELDCUT_PARENT_PID"
CLICK_STUDIES = ("selectors", "transfer", "ablations", "sweep", "subsets", "curves")


@dataclass
class TrainSettings:
    epochs: int = 20
    patience: int = 3
    batch_size: int | None = None
    learning_rate: float = 0.002
    weight_decay: float = 0.2
    table_learning_rate: float = 0.8
    table_damping: float = 0.8
    rare_id_dropout: float = 4.0
    averaging: float = 0.25
    validation_rows: int = 200_000
    precision: str = "auto"
    tensorboard: bool = True

    def __post_init__(self) -> None:
        require_positive("train.", self, "epochs", "patience", "batch_size", "validation_rows")
        require_positive("train.", self, "learning_rate", "table_learning_rate", "table_damping")
        for key in ("weight_decay", "rare_id_dropout", "averaging"):
            require(getattr(self, key) >= 0, f"train.{key}", getattr(self, key), "0 or more")
        require_choice("train.precision", self.precision, ("auto", "fp32", "bf16"))


@dataclass
class ToleranceSettings:
    tolerance: float = 0.001
    metric: str = "auc"
    calibration_tolerance: float = 0.01

    def __post_init__(self) -> None:
        require_positive("budget.", self, "tolerance", "calibration_tolerance")
        require_choice("budget.metric", self.metric, ("auc", "ne"))


@dataclass
class BudgetSettings(ToleranceSettings):
    fields: int | None = None
    memory: str | None = None
    lookups: float | None = None
    price: float | None = None
    prices: dict[str, float] = field(default_factory=dict)
    default_price: float | None = None
    keep: list[str] = field(default_factory=list)
    ban: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    groups: list[list[str]] = field(default_factory=list)
    shrink: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("budget.", self, "fields", "lookups", "price")
        if self.memory is not None:
            parse_bytes("budget.memory", self.memory, whole=1)
        for name, price in self.prices.items():
            require(price >= 0, f"budget.prices.{name}", price, "0 or more")
        require((self.default_price or 0) >= 0, "budget.default_price", self.default_price, "0 or more")


@dataclass
class VerdictSettings:
    seeds: int = 3

    def __post_init__(self) -> None:
        require(self.seeds >= 0, "verdict.seeds", self.seeds, "0 or more")


@dataclass
class Job:
    # The keys that may change when a job is run again in the same folder.
    free_keys: ClassVar[tuple[str, ...]] = PLACEMENT_KEYS

    workers: int | None = None
    device: str = "auto"
    nodes: int = 1
    cache: str | None = None
    checkpoint_seconds: float = 600.0
    resources: ResourceSettings = field(default_factory=ResourceSettings)

    def __post_init__(self) -> None:
        require_positive("", self, "workers", "nodes", "checkpoint_seconds")
        require_choice("device", self.device, ("auto", "cpu", "cuda"))


@dataclass
class PrepareJob(Job):
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"data": "any"}])
    data: DataSettings = field(default_factory=DataSettings)
    tables: str | None = None
    out: str | None = None


@dataclass
class TrainJob(PrepareJob):
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"data": "any"}, {"model": "mlp"}])
    model: ModelSettings = MISSING
    train: TrainSettings = field(default_factory=TrainSettings)
    sharding: ShardingSettings = field(default_factory=ShardingSettings)
    seed: int = 0
    warm_start: str | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.seed < 2**32, "seed", self.seed, "from 0 to 4294967295")


@dataclass
class SearchJob(TrainJob):
    defaults: list[Any] = field(
        default_factory=lambda: ["_self_", {"data": "any"}, {"model": "mlp"}, {"selection": "elimination"}]
    )
    selection: SelectionSettings = MISSING
    budget: BudgetSettings = field(default_factory=BudgetSettings)


@dataclass
class SelectJob(SearchJob):
    verdict: VerdictSettings = field(default_factory=VerdictSettings)
    from_run: str | None = None


@dataclass
class StudyJob(SearchJob):
    # Trainings and searches are stored by their own settings, so studies can share a folder.
    free_keys: ClassVar[tuple[str, ...]] = (
        *PLACEMENT_KEYS,
        *("study", "seeds", "selectors", "models", "counts", "memories", "selection", "budget.fields"),
    )

    study: list[str] = field(default_factory=lambda: ["selectors"])
    train: TrainSettings = field(default_factory=lambda: TrainSettings(tensorboard=False))
    seeds: int = 3
    selectors: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=lambda: ["fm", "deepfm", "xdeepfm", "ipnn", "wide_deep", "dcn"])
    counts: list[int] = field(default_factory=list)
    memories: list[str] = field(default_factory=lambda: ["25%", "5%"])

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("", self, "seeds")
        require(all(count > 0 for count in self.counts), "counts", self.counts, "a list of numbers above 0")
        for name in self.study:
            require_choice("study", name, CLICK_STUDIES)
        for memory in self.memories:
            parse_bytes("memories", memory, whole=1)
        for key in ("memory", "lookups", "price"):
            limit = getattr(self.budget, key)
            require(limit is None, f"budget.{key}", limit, "left out: a study takes counts= and memories=")


@dataclass
class PredictJob(Job):
    model_dir: str = MISSING
    input: str = MISSING
    output: str = MISSING
    keep: list[str] = field(default_factory=list)


@dataclass
class VerifyJob(Job):
    full: list[str] = MISSING
    pruned: list[str] = MISSING
    score: str = "score"
    key: str | None = None
    data: DataSettings = field(default_factory=DataSettings)
    budget: ToleranceSettings = field(default_factory=ToleranceSettings)
    out: str | None = None


JOBS: dict[str, type[Job]] = {
    "select": SelectJob,
    "train": TrainJob,
    "predict": PredictJob,
    "prepare": PrepareJob,
    "verify": VerifyJob,
    "study": StudyJob,
}
