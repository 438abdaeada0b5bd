"""The memory and the cores that this process may use. In a container, that is less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_memory(system: Path = Path("/")) -> int:
    limits = [*_settings(system, "", "memory.max"), *_settings(system, "memory", "memory.limit_in_bytes")]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit != "max")])


def usable_cores(system: Path = Path("/")) -> int:
    """The number of cores, within any quota. More threads than a quota pays for would only be throttled."""
    quotas = [setting.split() for setting in _settings(system, "", "cpu.max")]
    of_version_1 = (_settings(system, "cpu", f"cpu.cfs_{part}_us") for part in ("quota", "period"))
    quotas += map(list, zip(*of_version_1, strict=True))
    shares = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota not in ("max", "-1")]
    return min([len(os.sched_getaffinity(0)), *shares])


def _settings(system: Path, controller: str, name: str) -> Iterator[str]:
    """One file's content in this process's control group and each above it. Version 2 names no controller."""
    groups = system / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            files = (system / "sys/fs/cgroup" / controller / group / name for group in (own, *own.parents))
            yield from (file.read_text().strip() for file in files if file.exists())
