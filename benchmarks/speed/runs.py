"""Run one whole command, fieldcut's or a peer's, and say what it took."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fieldcut.pipeline.runtime.order import worker_environment

PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Run:
    """`peak` is the most memory of all its processes together, in MiB, with shared pages counted once."""

    seconds: float
    peak: float
    rows_per_second: float | None = None
    quality: float | None = None


def timed(command, **options):
    """Seconds, peak memory and what the command printed."""
    with tempfile.TemporaryFile("w+") as printed:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=printed, stderr=subprocess.STDOUT, **options)
        while True:
            try:
                status = process.wait(0.4)
                break
            except psutil.TimeoutExpired:
                with suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in family))
        seconds = time.perf_counter() - started
        printed.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{printed.read()[-3000:]}")
        return seconds, peak / 2**20, printed.read()


def peer(script, *arguments):
    """Stock TorchRec runs on fieldcut's own torch and TorchRec, and the others in `$FIELDCUT_PEERS`."""
    own = script in ("stock_torchrec", "dense_adam")
    python = sys.executable if own else Path(os.environ["FIELDCUT_PEERS"], "bin/python")
    seconds, peak, printed = timed([python, PEERS / f"{script}.py", *arguments])
    return Run(seconds, peak, **json.loads([line for line in printed.splitlines() if line.startswith("{")][-1]))


def reading(prepared, batch_size):
    """In the environment that fieldcut's workers get."""
    command = [sys.executable, "-m", "benchmarks.speed.reading", prepared, batch_size]
    return json.loads(timed(command, env=worker_environment(1, 1, dict(os.environ)))[2].splitlines()[-1])[
        "rows_per_second"
    ]


def fresh_place(command, folder):
    """A new run folder, and the keys that give a command its output and an empty cache there."""
    out = folder / uuid.uuid4().hex
    place = f"output={out}.parquet" if command in ("predict", "recommend") else f"out={out}"
    return out, (place, f"cache={out}.cache")


def fieldcut(command, folder, *keys):
    """The run, its folder, and its result if it has one."""
    out, place = fresh_place(command, folder)
    seconds, peak, _ = timed([sys.executable, "-m", "fieldcut.pipeline.commands.cli", command, *keys, *place])
    result = json.loads((out / "result.json").read_text()) if (out / "result.json").exists() else {}
    test = result.get("test", {})
    quality = test["full"]["ndcg@10"] if "full" in test else test.get("auc")
    return Run(seconds, peak, result.get("training", {}).get("rows_per_second"), quality), out, result
