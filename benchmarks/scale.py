"""Time and peak memory of the commands as the input grows. Usage: python -m benchmarks.scale rows|distinct|fields"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CHUNK = 500_000


def click_chunk(random, rows, ids, numbers):
    """Criteo-like columns. The vocabularies are the same for any number of rows."""
    columns = {"label": random.random(rows) < 0.25}
    for index, size in enumerate(np.geomspace(4, 20_000, ids).astype(int)):
        values = pa.array([f"{value * 2654435761 % 2**32:08x}" for value in range(size)])
        columns[f"C{index}"] = values.take((size * random.random(rows) ** 2).astype(int))
    return pa.table(columns | {f"I{index}": random.lognormal(2, 2, rows).astype(int) for index in range(numbers)})


def write_clicks(path, rows, ids, numbers, unique=False):
    random = np.random.default_rng(0)

    def chunk(start):
        table = click_chunk(random, min(CHUNK, rows - start), ids, numbers)
        serials = np.arange(start, start + len(table), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return table.append_column("request_id", pa.array(serials).cast(pa.string())) if unique else table

    with pq.ParquetWriter(path, chunk(rows - 1).schema) as writer:
        for start in range(0, rows, CHUNK):
            writer.write_table(chunk(start))
    return path


def measure(*arguments):
    """Seconds, and the peak resident MiB of the largest process."""
    # A process of its own does the waiting, since a child's peak starts at its parent's size.
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)"
    script += "; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    fieldcut, started = Path(sys.executable).with_name("fieldcut"), time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", script, fieldcut, *arguments])
    return time.perf_counter() - started, int(peak) / 1024


def prepare_and_train(folder, *keys, **shape):
    path = write_clicks(folder / "clicks.parquet", **shape)
    return {
        "prepare": measure("prepare", f"data.path={path}", f"cache={folder}/cache", f"out={folder}/prepared"),
        "train": measure("train", f"data.path={folder}/prepared", "train.epochs=1", *keys, f"out={folder}/run"),
    }


SHAPES = {
    "rows": [{"rows": rows, "ids": 26, "numbers": 13} for rows in (1_000_000, 10_000_000)],
    "distinct": [{"rows": 63_000_000, "ids": 1, "numbers": 0, "unique": True}],
    "fields": [{"rows": 100_000, "ids": 900, "numbers": 100}],
}

if __name__ == "__main__":
    for shape in SHAPES[sys.argv[1]]:
        with tempfile.TemporaryDirectory(dir=os.environ.get("FIELDCUT_BENCH")) as folder:
            for job, (seconds, peak) in prepare_and_train(Path(folder), *sys.argv[2:], **shape).items():
                print(f"{shape} {job}: {seconds:.1f} s, {peak:,.0f} MiB", flush=True)
