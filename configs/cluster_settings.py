"""Where tables are placed, and what a scheduler is asked for."""

import re
from dataclasses import dataclass, field

from fieldcut.configs.checks import parse_bytes, require, require_positive

SHARDING_TYPES = ("table_wise", "row_wise", "column_wise", "data_parallel")


@dataclass
class ShardingSettings:
    """Each list names tables, or a field of each, or holds `*` for the rest. The planner places the others."""

    table_wise: list[str] = field(default_factory=list)
    row_wise: list[str] = field(default_factory=list)
    column_wise: list[str] = field(default_factory=list)
    data_parallel: list[str] = field(default_factory=list)
    offload: list[str] = field(default_factory=list)


@dataclass
class ResourceSettings:
    """One machine of a job on a cluster."""

    gpus: int | None = None
    cpus: int = 8
    memory: str = "32GiB"
    gpu_memory: str = "80GiB"
    image: str | None = None
    mounts: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    env: list[str] = field(default_factory=list)
    retries: int = 3
    port: int = 29500

    def __post_init__(self) -> None:
        require_positive("resources.", self, "cpus", "port")
        for key in ("gpus", "retries"):
            require((getattr(self, key) or 0) >= 0, f"resources.{key}", getattr(self, key), "0 or more")
        for key in ("memory", "gpu_memory"):
            size = getattr(self, key)
            require(
                parse_bytes(f"resources.{key}", size, whole=0) > 0, f"resources.{key}", size, "a size such as 80GiB"
            )
        for entry in self.devices:
            require(bool(re.fullmatch(r"[^=\s]+=\d+", entry)), "resources.devices", entry, "NAME=COUNT")
        for entry in self.env:
            require(bool(re.match(r"\w+=", entry)), "resources.env", entry, "NAME=VALUE")

    @property
    def megabytes(self) -> int:
        """What TorchX is asked for. Slurm reads it as MiB, and Kubernetes as MB."""
        return int(parse_bytes("resources.memory", self.memory, whole=0)) >> 20

    def device_counts(self) -> dict[str, int]:
        return {name: int(count) for name, count in (entry.split("=") for entry in self.devices)}

    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (entry.partition("=") for entry in self.env)}
