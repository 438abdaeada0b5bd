"""The dry run's plan against the measured peak. Usage: python -m benchmarks.memory [CASE ...] [KEY=VALUE ...]

The peak is the proportional set size of all the job's processes, which is what a container is charged for.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.scale import write_clicks

UNITS = {"MiB": 2**20, "GiB": 2**30}
TABLE = "data.fields.C5.buckets=33554430"
SELECT = ("select", "budget.fields=3", "verdict.seeds=2", "train.epochs=2", "checkpoint_seconds=5")
# Rows, id fields and numeric fields, and the command.
CASES = {
    "2 GiB table": ((200_000, 6, 2), (*SELECT, TABLE, "budget.keep=[C5]")),
    "2 GiB table, two ranks": (
        (200_000, 6, 2),
        (*SELECT, TABLE, "budget.keep=[C5]", "workers=2", "sharding.row_wise=[C5]"),
    ),
    "small": ((50_000, 6, 2), ("train", "train.epochs=2")),
    "select": ((200_000, 26, 13), (*SELECT, "budget.memory=25%")),
    "many rows": ((8_000_000, 26, 13), ("train", "train.epochs=1", "model.hidden=[16]")),
    "many fields": ((60_000, 400, 100), (*SELECT, "train.epochs=1")),
    "large batch": (
        (400_000, 26, 13),
        ("train", "train.epochs=1", "train.batch_size=32768", "model.hidden=[1024,512]"),
    ),
    "xdeepfm": ((100_000, 26, 13), ("train", "train.epochs=1", "train.batch_size=4096", "model=xdeepfm")),
}


def peak_of(command):
    """Bytes. A short peak can lie between two looks, so the largest process's own record of its peak counts too."""
    job, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, KeyError, ValueError):
            sizes = [_sizes(process.pid) for process in (job, *job.children(recursive=True))]
            shared, own = sum(size["Pss"] for size in sizes), max(sizes, key=lambda size: size["VmHWM"])
            peak = max(
                peak, shared, own["VmHWM"] + sum(size["Pss"] for size in sizes[:1]) - (own["VmRSS"] - own["Pss"])
            )
        time.sleep(0.05)
    if job.returncode:
        raise SystemExit(f"{command} failed.")
    return peak


def _sizes(pid):
    text = "".join(Path(f"/proc/{pid}/{name}").read_text() for name in ("smaps_rollup", "status"))
    return {name: int(size) * 1024 for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}


def planned(command):
    """Bytes of the machine."""
    printed = subprocess.run([*map(str, command), "dry_run=true"], check=True, capture_output=True, text=True).stdout
    size, unit = re.search(r"At most ([\d.,]+) (\w+) of a machine", printed).groups()
    return float(size.replace(",", "")) * UNITS[unit]


def plan_and_peak(folder, shape, words):
    data = write_clicks(folder / "clicks.parquet", *shape)
    command = [Path(sys.executable).with_name("fieldcut"), *words, f"data.path={data}", "device=cpu"]
    command += [f"cache={folder}/cache", f"out={folder}/run"]
    return planned(command), peak_of(command)


if __name__ == "__main__":
    names, keys = ([word for word in sys.argv[1:] if ("=" in word) == is_key] for is_key in (False, True))
    print("| Job | Plan, MiB | Peak, MiB | Plan over peak |\n|---|---|---|---|")
    for name in names or CASES:
        shape, words = CASES[name]
        with tempfile.TemporaryDirectory(dir=os.environ.get("FIELDCUT_BENCH")) as folder:
            plan, peak = plan_and_peak(Path(folder), shape, [*words, *keys])
        print(f"| {name} | {plan / 2**20:,.0f} | {peak / 2**20:,.0f} | {plan / peak:.2f} |", flush=True)
