"""One rank of a job. The launcher runs this module."""

import errno
import gc
import importlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

from fieldcut import FieldcutError, redact
from fieldcut.pipeline.runtime import stack, stopping
from fieldcut.pipeline.runtime.launcher import JOB_FILE, Order


def main(folder: Path, rank: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stopping.listen()
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        _run(pickle.loads((folder / JOB_FILE).read_bytes()), rank)
    except stopping.Stopped:
        return stopping.STOPPED
    except Exception as error:
        report = folder / f"report-{rank}"
        report.write_text(redact(_describe(error)))
        report.rename(folder / f"failure-{time.time_ns()}")
        return 1
    return 0


def quiet_libraries() -> None:
    """TorchRec warns about its own internals on every run."""
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", module=r"torchrec|fbgemm_gpu|torch\.distributed")
    # FBGEMM's dense lookup brings its own backward pass, which autograd cannot see.
    warnings.filterwarnings("ignore", "fbgemm::dense_embedding_codegen_lookup_function")
    logging.disable(logging.WARNING)


def _run(order: Order, local_rank: int) -> None:
    command, job = order.command, order.job
    sys.argv = ["fieldcut", command, *order.overrides]
    quiet_libraries()
    # Importing torch makes a million objects that stay, and the collector would look at them again and again.
    gc.disable()
    try:
        module = importlib.import_module(f"fieldcut.pipeline.commands.{command}")
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise FieldcutError(stack.explain_import_failure(error)) from None
    gc.freeze()
    gc.enable()
    from fieldcut.pipeline.base.console import console, say
    from fieldcut.pipeline.runtime.world import World

    if job.allow_model or hasattr(getattr(job, "model", None), "target"):
        sys.path.append(str(Path.cwd()))  # Last, so that the user's files hide no library.
    rank = local_rank + (job.node * order.workers if order.nodes > 1 else 0)
    console.quiet = rank > 0
    world = World.join(rank, order.nodes * order.workers, order.device, order.rendezvous, order.nodes)
    say(f"fieldcut {command}: {world.describe()}", "dim")
    module.run(job, world)
    world.gather(None)


def _describe(error: Exception) -> str:
    if isinstance(error, FieldcutError):
        return str(error)
    if isinstance(error, OSError):
        cure = " Free some space, or move `out` or `cache`." * (error.errno == errno.ENOSPC)
        return f"{error}{cure}"
    return f"Unexpected error. Please report it.\n{traceback.format_exc()}"


def _exit_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    status = main(Path(sys.argv[1]), int(sys.argv[2]))
    sys.stdout.flush()
    # A normal exit can wait on a collective that a failed rank will never join.
    os._exit(status)
