"""Start one worker per device on this machine, wait for them, and leave none behind."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fieldcut.configs.jobs import PARENT_VARIABLE, Job

JOB_FILE = "job.pickle"
# By default glibc returns every large tensor to the kernel, and each step pays to fault it in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_ARENA_MAX": "2"}


def launch(command: str, job: Job, overrides: list[str]) -> int:
    """The exit status of the job. A failure prints one message."""
    size = job.workers or _device_count(job.device)
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    defaults = _ALLOCATOR | {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
    }
    environment = defaults | dict(os.environ) | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)

    with tempfile.TemporaryDirectory(prefix="fieldcut-") as folder:
        Path(folder, JOB_FILE).write_bytes(pickle.dumps((command, job, overrides)))
        # -P keeps the user's folder off the import path. A worker exits when its standard input closes.
        worker = [sys.executable, "-P", "-m", "fieldcut.pipeline.runtime.worker", folder, str(size)]
        workers: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(size):
                workers.append(subprocess.Popen([*worker, str(rank)], stdin=subprocess.PIPE, env=environment))
            failure = _wait(workers, Path(folder))
            status = 1 if failure else 0
        except KeyboardInterrupt:
            failure, status = "Stopped. The same command goes on from the last finished stage.", 130
        finally:
            for process in workers:
                process.kill()
            for process in workers:
                process.wait()
    if failure:
        show_cursor = "\r\x1b[K\x1b[?25h" * sys.stderr.isatty()
        print(f"{show_cursor}fieldcut: {failure}", file=sys.stderr)
    return status


def _device_count(device: str) -> int:
    if device == "cpu":
        return 1
    import torch

    return max(1, torch.cuda.device_count())


def _wait(workers: list[subprocess.Popen[bytes]], folder: Path) -> str | None:
    parent = os.environ.get(PARENT_VARIABLE)
    while True:
        statuses = [process.poll() for process in workers]
        if any(statuses):
            return _first_cause(statuses, folder)
        if None not in statuses:
            return None
        if parent and os.getppid() != int(parent):
            return "The scheduler that started this job is gone."
        time.sleep(0.02)


def _first_cause(statuses: list[int | None], folder: Path) -> str:
    """When one rank fails, the others fail on their broken connection. Only the first failure says why."""
    for rank, status in enumerate(statuses):
        if status and status < 0:
            name = signal.Signals(-status).name
            return f"Worker {rank} was killed by {name}." + " It may have run out of memory." * (name == "SIGKILL")
    reports = sorted(folder.glob("failure-*"))
    return reports[0].read_text() if reports else f"A worker exited with status {next(filter(None, statuses))}."
