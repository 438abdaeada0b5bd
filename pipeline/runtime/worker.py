"""One rank of a job. The agent forks it."""

import errno
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from fieldcut import FieldcutError, redact
from fieldcut.pipeline.runtime import stack, stopping
from fieldcut.pipeline.runtime.news import News
from fieldcut.pipeline.runtime.order import Order

MEMORY_CURE = (
    "Lower train.batch_size, shrink the largest tables, or use more memory or machines. "
    "dry_run=true shows what a rank holds."
)
# A failed worker waits to be ended by the agent, so that its connections stay whole until all have heard the cause.
_LINGER_SECONDS = 5


def main(order: Order, open_store: Callable[[], dist.Store]) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # The agent passes these on, as SIGTERM.
    stopping.listen()
    threading.Thread(target=_exit_with_agent, daemon=True).start()
    store = open_store()
    try:
        return _run(order, store)
    except stopping.Stopped:
        status = stopping.STOPPED
    except Exception as error:
        cause, status = _known_cause(error), 1
        sys.stdout.flush()
        message = cause or f"Unexpected error. Please report it.\n{traceback.format_exc()}"
        News(store, order.node, order.nodes).report(redact(message), is_cause=bool(cause))
        time.sleep(_LINGER_SECONDS)
    sys.stdout.flush()
    os._exit(status)  # A normal exit can wait on an exchange that a failed rank will never join.


def quiet_libraries() -> None:
    """Silence other libraries' logs.

    TorchRec warns about its own internals on every run, and the agent logs what we say better.
    """
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", module=r"torchrec|fbgemm_gpu|torch\.distributed")
    # FBGEMM's dense lookup brings its own backward pass, which autograd cannot see.
    warnings.filterwarnings("ignore", "fbgemm::dense_embedding_codegen_lookup_function")
    logging.disable(logging.WARNING)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True


def _run(order: Order, store: dist.Store) -> None:
    command, job = order.command, order.job
    sys.argv = ["fieldcut", command, *order.overrides]
    with stack.importing():
        module = importlib.import_module(f"fieldcut.pipeline.commands.{command}")
    from fieldcut.pipeline.base.console import console, say
    from fieldcut.pipeline.runtime.world import World

    if job.allow_model or hasattr(getattr(job, "model", None), "target"):
        sys.path.append(str(Path.cwd()))  # Last, so that the user's files hide no library.
    rank = int(os.environ["RANK"])
    console.quiet = rank > 0
    world = World.join(rank, int(os.environ["WORLD_SIZE"]), order.device, store, order.nodes)
    say(f"fieldcut {command}: {world.describe()}", "dim")
    module.run(job, world)
    world.gather(None)


def _known_cause(error: Exception) -> str | None:
    if isinstance(error, FieldcutError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"The GPU ran out of memory. Check that no other job uses it. {MEMORY_CURE}"
    number = getattr(error, "errno", None)
    # For the host's memory, torch has no error of its own kind. It passes on the system's or C++'s words.
    refused = isinstance(error, RuntimeError) and any(
        words in str(error) for words in (os.strerror(errno.ENOMEM), "std::bad_alloc")
    )
    if refused or isinstance(error, MemoryError) or number == errno.ENOMEM:
        return f"The machine ran out of memory. {MEMORY_CURE}"
    if isinstance(error, OSError):
        return str(error) + " Free some space, or move `out` or `cache`." * (number == errno.ENOSPC)
    return None


def _exit_with_agent() -> None:
    if agent := multiprocessing.parent_process():
        agent.join()
        os._exit(1)
