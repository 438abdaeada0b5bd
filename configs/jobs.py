"""The root settings of each command."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from fieldcut import FieldcutError, require_extra
from fieldcut.configs.checks import parse_bytes, require, require_choice, require_positive
from fieldcut.configs.cluster_settings import ResourceSettings, ShardingSettings
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.configs.selection_settings import SelectionSettings
from fieldcut.configs.sequence_settings import LogSettings, SequenceModelSettings
from fieldcut.configs.train_settings import SequenceTrainSettings, TrainSettings

# Keys that say where and how a job runs, not what it computes.
PLACEMENT_KEYS = (
    "out",
    "workers",
    "device",
    "nodes",
    "node",
    "leader",
    "cache",
    "dry_run",
    "checkpoint_seconds",
    "resources",
    "allow_model",
    "spread",
    "mlflow",
)
# A scheduler sets this to its process id, to have the agent stop when the scheduler is killed.
PARENT_VARIABLE = "FIELDCUT_PARENT_PID"
# And this to its name for the job, which names the run folder if `out` does not.
JOB_VARIABLE = "FIELDCUT_JOB"
CLICK_STUDIES = ("selectors", "transfer", "ablations", "sweep", "subsets", "curves")
SCORING_FORMATS = ("int8", "onnx", "onnx_raw")
EXPORT_FORMATS = (*SCORING_FORMATS, "columns", "json")
SEQUENCE_STUDIES = ("overall", "sampling", "convergence", "history", "latency")


@dataclass
class ToleranceSettings:
    tolerance: float = 0.001
    metric: str = "auc"
    calibration_tolerance: float = 0.01

    def __post_init__(self) -> None:
        require_positive("budget.", self, "tolerance", "calibration_tolerance")
        require_choice("budget.metric", self.metric, ("auc", "gauc", "ne"))

    def check_groups(self, has_groups: bool) -> None:
        if self.metric == "gauc" and not has_groups:
            raise FieldcutError("budget.metric=gauc ranks rows within groups, such as users. Add data.group=COLUMN.")


@dataclass
class FieldRules(ToleranceSettings):
    """With what decides which fields the full model has."""

    ban: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)


@dataclass
class BudgetSettings(FieldRules):
    fields: int | None = None
    memory: str | None = None
    lookups: float | None = None
    price: float | None = None
    prices: dict[str, float] = field(default_factory=dict)
    default_price: float | None = None
    keep: list[str] = field(default_factory=list)
    groups: list[list[str]] = field(default_factory=list)
    shrink: bool = True
    precision: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("budget.", self, "fields", "lookups", "price")
        require(
            self.precision in (None, "fp32", "fp16", "int8"), "budget.precision", self.precision, "fp32, fp16 or int8"
        )
        if self.memory is not None:
            parse_bytes("budget.memory", self.memory, whole=1)
        for name, price in self.prices.items():
            require(price >= 0, f"budget.prices.{name}", price, "0 or more")
        require((self.default_price or 0) >= 0, "budget.default_price", self.default_price, "0 or more")


@dataclass
class VerdictSettings:
    seeds: int | None = None
    folds: int | None = None

    def __post_init__(self) -> None:
        require((self.seeds or 0) >= 0, "verdict.seeds", self.seeds, "0 or more")
        require(self.folds is None or 0 < self.folds <= 10, "verdict.folds", self.folds, "from 1 to 10")
        is_fixed = self.seeds is not None and (self.folds or 1) > 1
        require(not is_fixed, "verdict.seeds", self.seeds, "null with verdict.folds: a number judges one split")


@dataclass
class Job:
    # The keys that may change when a job is run again in the same folder.
    free_keys: ClassVar[tuple[str, ...]] = PLACEMENT_KEYS

    workers: int | None = None
    device: str = "auto"
    nodes: int = 1
    node: int = 0
    leader: str = "localhost"
    cache: str | None = None
    checkpoint_seconds: float = 600.0
    allow_model: str | None = None
    resources: ResourceSettings = field(default_factory=ResourceSettings)

    def __post_init__(self) -> None:
        require_positive("", self, "workers", "nodes", "checkpoint_seconds")
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        require(0 <= (seed := getattr(self, "seed", 0)) < 2**32, "seed", seed, "from 0 to 4294967295")
        if getattr(self, "mlflow", None):
            require_extra("mlflow", "mlflow", "mlflow=")
        require(0 <= self.node < self.nodes, "node", self.node, "from 0 to nodes - 1")

    @property
    def plans_elsewhere(self) -> bool:
        """Whether this is a dry run for a cluster that is not at hand."""
        return getattr(self, "dry_run", False) and (self.nodes > 1 or bool(self.resources.gpus))

    @property
    def wanted_gpus(self) -> int:
        """What a scheduler is asked for, per machine."""
        if self.resources.gpus is not None:
            return self.resources.gpus
        return 0 if self.device == "cpu" else self.workers or 1


@dataclass
class PrepareJob(Job):
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"data": "any"}])
    data: DataSettings = field(default_factory=DataSettings)
    tables: str | None = None
    out: str | None = None


@dataclass
class ClickJob(PrepareJob):
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"data": "any"}, {"model": "mlp"}])
    model: ModelSettings = MISSING
    train: TrainSettings = field(default_factory=TrainSettings)
    sharding: ShardingSettings = field(default_factory=ShardingSettings)
    seed: int = 0


@dataclass
class TrainJob(ClickJob):
    warm_start: str | None = None
    mlflow: str | None = None
    dry_run: bool = False


@dataclass
class SearchJob(ClickJob):
    defaults: list[Any] = field(
        default_factory=lambda: ["_self_", {"data": "any"}, {"model": "mlp"}, {"selection": "elimination"}]
    )
    selection: SelectionSettings = MISSING
    budget: BudgetSettings = field(default_factory=BudgetSettings)


@dataclass
class SelectJob(SearchJob):
    verdict: VerdictSettings = field(default_factory=VerdictSettings)
    from_run: str | None = None
    mlflow: str | None = None
    spread: bool | None = None
    dry_run: bool = False


@dataclass
class CompareJob(ClickJob):
    drop: list[str] = field(default_factory=list)
    cut: str | None = None
    add: list[str] = field(default_factory=list)
    budget: FieldRules = field(default_factory=FieldRules)
    verdict: VerdictSettings = field(default_factory=VerdictSettings)
    from_run: str | None = None
    mlflow: str | None = None
    spread: bool | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("verdict.", self.verdict, "seeds")
        if sum(map(bool, (self.drop, self.cut, self.add))) > 1:
            raise FieldcutError("Give only one of drop=, cut= and add=. Ask the other question in a second run.")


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
            require_choice("study", name, CLICK_STUDIES + SEQUENCE_STUDIES)
        for memory in self.memories:
            parse_bytes("memories", memory, whole=1)
        for key in ("memory", "lookups", "price"):
            limit = getattr(self.budget, key)
            require(limit is None, f"budget.{key}", limit, "left out: a study takes counts= and memories=")


@dataclass
class LogJob(Job):
    data: LogSettings = field(default_factory=LogSettings)
    sharding: ShardingSettings = field(default_factory=ShardingSettings)
    seed: int = 0
    out: str | None = None


@dataclass
class ManasJob(LogJob):
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"sequence_model": "manas"}])
    model: SequenceModelSettings = MISSING
    train: SequenceTrainSettings = field(default_factory=SequenceTrainSettings)
    mlflow: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parts, width = self.train.ensemble, getattr(self.model, "width", 0)
        require(width % parts == 0, "train.ensemble", parts, f"a divisor of model.width={width}")
        require(self.train.loss == "softmax" or parts == 1, "train.ensemble", parts, "1 with train.loss=pairwise")
        if getattr(self.model, "child", None) == "paper":
            require(self.train.loss == "pairwise", "train.loss", self.train.loss, "pairwise with model.child=paper")


@dataclass
class SequenceStudyJob(LogJob):
    free_keys: ClassVar[tuple[str, ...]] = (*PLACEMENT_KEYS, "study", "seeds", "models", "lengths", "every_model")

    study: list[str] = field(default_factory=lambda: ["overall"])
    seeds: int = 1
    models: list[str] = field(default_factory=list)
    every_model: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=lambda: [2, 4, 6, 8, 10])

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("", self, "seeds")
        require(min(self.lengths, default=0) > 0, "lengths", self.lengths, "a list of numbers above 0")
        for name in self.study:
            require_choice("study", name, SEQUENCE_STUDIES)


@dataclass
class ScoringJob(Job):
    model_dir: str = MISSING
    input: str = MISSING
    output: str = MISSING
    sharded: bool | None = None


@dataclass
class PredictJob(ScoringJob):
    keep: list[str] = field(default_factory=list)


@dataclass
class RecommendJob(ScoringJob):
    k: int = 10
    candidates: str | None = None
    exclude: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.k <= 1000, "k", self.k, "from 1 to 1000")


@dataclass
class ExportJob(Job):
    model_dir: str = MISSING
    output: str = MISSING
    input: str | None = None
    formats: list[str] = field(default_factory=lambda: ["int8", "onnx", "columns", "json"])

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.formats:
            require_choice("formats", name, EXPORT_FORMATS)
        if self.output != MISSING and self.output:
            if {"onnx", "onnx_raw"} & set(self.formats):
                require_extra("onnxscript", "onnx", "ONNX")
                require_extra("onnxruntime", "onnx", "ONNX")
            if not self.input and set(SCORING_FORMATS) & set(self.formats):
                raise FieldcutError("int8 and ONNX are checked on real rows. Add input=, or formats=[columns,json].")


@dataclass
class VerifyJob(Job):
    full: list[str] = MISSING
    pruned: list[str] = MISSING
    score: str = "score"
    key: str | None = None
    data: DataSettings = field(default_factory=DataSettings)
    budget: ToleranceSettings = field(default_factory=ToleranceSettings)
    out: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.data.labels[1:], "data.label", self.data.label, "one column: verify each task on its own")
        self.budget.check_groups(bool(self.data.group))


JOBS: dict[str, type[Job]] = {
    "select": SelectJob,
    "compare": CompareJob,
    "train": TrainJob,
    "predict": PredictJob,
    "prepare": PrepareJob,
    "verify": VerifyJob,
    "export": ExportJob,
    "placement": Job,
    "study": StudyJob,
    "manas": ManasJob,
    "sequence_study": SequenceStudyJob,
    "recommend": RecommendJob,
}
