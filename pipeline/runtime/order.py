"""Hand jobs to this machine's agent. It takes over the process, since some settings apply only to a new one."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from fieldcut import FieldcutError
from fieldcut.configs.jobs import Job
from fieldcut.pipeline.runtime.limits import usable_cores

# By default glibc returns every large tensor to the kernel, and each step pays to fault it in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_ARENA_MAX": "2"}


@dataclass(frozen=True)
class Order:
    """One job, as one machine runs it. `workers` is per machine, and `heading` is printed first."""

    command: str
    job: Job
    overrides: list[str]
    heading: str
    node: int
    nodes: int
    workers: int
    device: str

    @classmethod
    def of(cls, command: str, job: Job, overrides: list[str], heading: str = "") -> "Order":
        if job.plans_elsewhere:
            return cls(command, job, overrides, heading, 0, 1, 1, "cpu")
        workers = job.workers or _device_count(job.device)
        return cls(command, job, overrides, heading, job.node, job.nodes, workers, job.device)

    @property
    def leader(self) -> str:
        """The first machine's address.

        `env:NAME` is a scheduler's variable for the first machine's address, or for a list that starts with it.
        """
        leader = self.job.leader
        if leader.startswith("env:"):
            leader = os.environ.get(leader.removeprefix("env:"), "localhost")
        return leader.split(",")[0]


def carry_out(orders: Sequence[Order], environment: dict[str, str]) -> NoReturn:
    """One after the other, until one fails. `environment` is the user's."""
    first = orders[0]
    if first.heading:
        print(first.heading, flush=True)
    with tempfile.TemporaryFile() as file:
        pickle.dump((orders, environment), file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        # -P keeps the user's folder off the import path.
        command = [sys.executable, "-P", "-m", "fieldcut.pipeline.runtime.order", str(file.fileno())]
        given = environment | first.job.resources.variables()
        os.execve(sys.executable, command, worker_environment(first.workers, first.nodes, given))


def worker_environment(workers: int, nodes: int, given: dict[str, str]) -> dict[str, str]:
    defaults = _ALLOCATOR | {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // workers)),
        "OPENBLAS_NUM_THREADS": "1",
        # Huge pages, for tables that are read at random and for tensors too large for the thresholds above.
        "THP_MEM_ALLOC_ENABLE": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        # The agents need not ask each other for their ranks, so they never wait for one that was refused.
        "TORCH_ELASTIC_WORKER_IDENTICAL": "1",
    }
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if nodes == 1 else {}
    return defaults | given | loopback


def _device_count(device: str) -> int:
    # Importing torch takes a second, and without a driver there is no GPU to count.
    if device == "cpu" or not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")):
        return 1
    import torch

    return max(1, torch.cuda.device_count())


def _become_agent(descriptor: int) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to save yet, and no traceback to show.
    with os.fdopen(descriptor, "rb") as file:
        orders, environment = pickle.load(file)
    from fieldcut.pipeline.runtime import stack

    try:
        with stack.importing():
            from fieldcut.pipeline.runtime.agent import supervise
    except FieldcutError as error:
        sys.exit(f"fieldcut: {error}")
    status = supervise(orders[0])
    if not status and orders[1:]:
        carry_out(orders[1:], environment)
    os._exit(status)  # A thread may still be waiting for a machine that is gone.


if __name__ == "__main__":
    _become_agent(int(sys.argv[1]))
