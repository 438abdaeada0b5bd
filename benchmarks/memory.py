"""The dry run's plan against the measured peak. Usage: python -m benchmarks.memory [CASE ...] [KEY=VALUE ...]

The cases `judging` and `export` have no plan, and run only if named.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.scale import CHUNK, measure, write_clicks
from benchmarks.verdict import simulate

UNITS = {"MiB": 2**20, "GiB": 2**30}
TABLE = "data.fields.C5.buckets=33554430"
SELECT = ("select", "budget.fields=3", "verdict.seeds=2", "train.epochs=2", "checkpoint_seconds=2")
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
    "many fields": ((60_000, 400, 100), (*SELECT, "train.epochs=1", "verdict.seeds=1")),
    "large batch": (
        (400_000, 26, 13),
        ("train", "train.epochs=1", "train.batch_size=32768", "model.hidden=[1024,512]"),
    ),
    "xdeepfm": ((100_000, 26, 13), ("train", "train.epochs=1", "train.batch_size=4096", "model=xdeepfm")),
    "fp32": ((150_000, 60, 20), ("train", "train.epochs=2", "train.batch_size=8192", "train.precision=fp32")),
    "dcn_v2": ((1_000_000, 12, 4), ("train", "train.epochs=1", "model=dcn_v2", "data.fields.C9.buckets=4000000")),
    "deepfm, two ranks": ((300_000, 20, 5), (*SELECT, "model=deepfm", "verdict.seeds=1", "workers=2")),
}


def peak_of(command):
    """Bytes of all the job's processes, with shared pages counted once.

    A short peak can lie between two looks, so the largest process counts with the system's own record of its peak.
    """
    job, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, KeyError):
            sizes = [_sizes(process.pid) for process in (job, *job.children(recursive=True))]
            *others, largest = sorted(sizes, key=lambda size: size["VmHWM"])
            peak = max(peak, largest["VmHWM"] + sum(size["Private_Clean"] + size["Private_Dirty"] for size in others))
        time.sleep(0.2)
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


def judging(folder, keys, rows=100_000_000):
    """Two seeds a side, with users and a segment."""
    paths, writers = [folder / f"{name}.parquet" for name in ("truth", "full0", "full1", "pruned0", "pruned1")], {}
    for start in range(0, rows, CHUNK):
        scored, numbers = simulate(start, CHUNK, 0, 0, seeds=2), np.arange(start, start + CHUNK)
        truth = {"label": scored.labels, "user": numbers * 7919 % 5_000_000, "country": numbers % 5}
        scores = [{"score": each.astype("f4")} for each in scored.models]
        for path, columns in zip(paths, [truth, *scores], strict=True):
            if path not in writers:
                writers[path] = pq.ParquetWriter(path, pa.table(columns).schema, use_dictionary=False)
            writers[path].write_table(pa.table(columns))
    for writer in writers.values():
        writer.close()
    words = [f"data.test={paths[0]}", f"full={paths[1]},{paths[2]}", f"pruned={paths[3]},{paths[4]}", "workers=2"]
    words += ["data.group=user", "data.segments=country", f"cache={folder}/cache", f"out={folder}/run"]
    seconds, peak = measure("verify", *words, *keys)
    print(f"Judging {rows:,} rows: {seconds:.0f} s, and {peak:,.0f} MiB in the fuller rank", flush=True)


def export(folder, keys):
    data, model = write_clicks(folder / "clicks.parquet", 50_000, 6, 2), folder / "run/model"
    train = ["train", f"data.path={data}", TABLE, "train.epochs=1", *keys]
    jobs = {"train": [*train, f"out={folder}/run"], "warm start": [*train, f"warm_start={model}", f"out={folder}/warm"]}
    jobs["predict"] = ["predict", f"model_dir={model}", f"input={data}", f"output={folder}/scores"]
    jobs["export"] = ["export", f"model_dir={model}", f"input={data}", f"output={folder}/export"]
    for name, words in jobs.items():
        seconds, peak = measure(*words, f"cache={folder}/cache")
        print(f"A 2 GiB table, {name}: {seconds:.0f} s, {peak:,.0f} MiB", flush=True)


if __name__ == "__main__":
    names, keys = ([word for word in sys.argv[1:] if ("=" in word) == is_key] for is_key in (False, True))
    for name in names or CASES:
        with tempfile.TemporaryDirectory(dir=os.environ.get("FIELDCUT_BENCH")) as folder:
            if name in CASES:
                plan, peak = plan_and_peak(Path(folder), CASES[name][0], [*CASES[name][1], *keys])
                print(f"| {name} | {plan / 2**20:,.0f} | {peak / 2**20:,.0f} | {plan / peak:.2f} |", flush=True)
            else:
                {"judging": judging, "export": export}[name](Path(folder), keys)
