"""Start one worker per device on this machine, wait for them, and leave none behind."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from fieldcut import __version__
from fieldcut.configs.compose import as_plain
from fieldcut.configs.jobs import PARENT_VARIABLE, PLACEMENT_KEYS, Job
from fieldcut.pipeline.runtime.peers import Peers, leader_address
from fieldcut.pipeline.runtime.stopping import STOPPED

JOB_FILE = "job.pickle"
_STOP_MESSAGE = "Stopped. The same command goes on from where it was."
# By default glibc returns every large tensor to the kernel, and each step pays to fault it in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_ARENA_MAX": "2"}


@dataclass(frozen=True)
class Order:
    """What the launcher hands to its workers. `workers` is per machine."""

    command: str
    job: Job
    overrides: list[str]
    nodes: int
    workers: int
    device: str
    rendezvous: str


def launch(command: str, job: Job, overrides: list[str]) -> int:
    """The exit status of the job. A failure prints one message."""
    nodes, size, device = (1, 1, "cpu") if job.plans_elsewhere else (job.nodes, job.workers, job.device)
    size, leader, port = size or _device_count(device), leader_address(job.leader), job.resources.port
    settings = {key: value for key, value in as_plain(job).items() if key not in PLACEMENT_KEYS}
    peers = Peers(
        nodes, job.node if nodes > 1 else 0, leader, port, repr((__version__, command, nodes, size, settings))
    )
    with tempfile.TemporaryDirectory(prefix="fieldcut-") as folder:
        rendezvous = f"tcp://{leader}:{port + 1}" if nodes > 1 else Path(folder, "rendezvous").as_uri()
        Path(folder, JOB_FILE).write_bytes(
            pickle.dumps(Order(command, job, overrides, nodes, size, device, rendezvous))
        )
        # -P keeps the user's folder off the import path. A worker exits when its standard input closes.
        worker, environment = (
            [sys.executable, "-P", "-m", "fieldcut.pipeline.runtime.worker", folder],
            worker_environment(size, nodes),
        )
        workers: list[subprocess.Popen[bytes]] = []
        stops: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: stops.append(received))
        try:
            for rank in range(size):
                workers.append(subprocess.Popen([*worker, str(rank)], stdin=subprocess.PIPE, env=environment))
            failure = _wait(workers, Path(folder), peers, stops)
            peers.leave(failure)
        finally:
            for process in workers:
                process.kill()
            for process in workers:
                process.wait()
    if not failure:
        return 0
    show_cursor = "\r\x1b[K\x1b[?25h" * sys.stderr.isatty()
    print(f"{show_cursor}fieldcut: {failure}", file=sys.stderr)
    return 128 + stops[0] if stops else STOPPED if failure == _STOP_MESSAGE else 1


def worker_environment(workers: int, nodes: int) -> dict[str, str]:
    defaults = _ALLOCATOR | {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // workers)),
        "OPENBLAS_NUM_THREADS": "1",
        # Huge pages, for tables that are read at random and for tensors too large for the thresholds above.
        "THP_MEM_ALLOC_ENABLE": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
    }
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if nodes == 1 else {}
    return defaults | dict(os.environ) | loopback


def _device_count(device: str) -> int:
    # Importing torch takes a second, and without a driver there is no GPU to count.
    if device == "cpu" or not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")):
        return 1
    import torch

    return max(1, torch.cuda.device_count())


def _wait(workers: list[subprocess.Popen[bytes]], folder: Path, peers: Peers, stops: list[int]) -> str | None:
    """The first stop lets the workers save. A second Ctrl-C does not wait for that."""
    parent, told = os.environ.get(PARENT_VARIABLE), False
    while True:
        statuses = [process.poll() for process in workers]
        if stops.count(signal.SIGINT) > 1 or (any(statuses) and (stops or STOPPED in statuses)):
            return _STOP_MESSAGE
        if any(statuses):
            return _first_cause(statuses, folder, peers)
        if None not in statuses:
            return None
        if failure := peers.failure():
            return failure
        if parent and os.getppid() != int(parent) and not stops:
            return "The scheduler that started this job is gone."
        if stops and not told:
            told = True
            for process in workers:
                process.terminate()
        time.sleep(0.02)


def _first_cause(statuses: list[int | None], folder: Path, peers: Peers) -> str:
    """When one rank fails, the others fail on their broken connection. Only the first failure says why."""
    for rank, status in enumerate(statuses):
        if status and status < 0:
            name = signal.Signals(-status).name
            return f"Worker {rank} was killed by {name}." + " It may have run out of memory." * (name == "SIGKILL")
    reports = sorted(folder.glob("failure-*"))
    own = reports[0].read_text() if reports else f"A worker exited with status {next(filter(None, statuses))}."
    for _ in range(20 * own.startswith("Unexpected")):
        if elsewhere := peers.failure():
            return elsewhere
        time.sleep(0.05)
    return own
