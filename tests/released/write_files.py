"""Write `2cd4770.tar.xz`: small stored files of that release, which every later one must open.

Usage, with a checkout of that commit first on PYTHONPATH: python tests/released/write_files.py ARCHIVE
"""

import contextlib
import importlib
import itertools
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut.pipeline.cli import job_for
from fieldcut.pipeline.logs.demo import demo_log
from fieldcut.pipeline.runtime import stopping
from fieldcut.pipeline.runtime.worker import quiet_libraries
from fieldcut.pipeline.runtime.world import World

ROWS = 1500
EXACT = ["train.tensorboard=false", "train.precision=fp32", "model.dropout=0"]
CLICKS = [*EXACT, "model.hidden=[8]", "train.epochs=3"]
RAW = ["data.path=clicks.parquet", "data.width=4", "data.fields.app.buckets=20"]
CUT = ["data.fields.padded.kind=ignore", "budget.fields=4", "verdict.seeds=2"]
LOG = [*EXACT, "data.path=log.parquet", "model.width=8", "model.hidden=8", "train.ensemble=1", "train.epochs=2"]
LOG += ["model.controller.width=4"]
COMMANDS = {
    "prepared": ["prepare", *RAW],
    "selected": ["select", *RAW, *CLICKS, *CUT],
    "trained": ["train", "data.path=prepared", "model=deepfm", *CLICKS],
    "manas": ["manas", *LOG],
    "stopped-train": ["train", "data.path=prepared", "model=deepfm", *CLICKS],
    "stopped-select": ["select", *RAW, *CLICKS, *CUT],
    "stopped-manas": ["manas", *LOG],
}
# How many times a job asks whether to stop before it is told to. The select job is then in its search.
STOPS = {"stopped-train": 3, "stopped-select": 22, "stopped-manas": 3}


def clicks():
    random = np.random.default_rng(0)
    ad, views = random.integers(6, size=ROWS), random.lognormal(4, 1, ROWS).astype(int)
    return pa.table(
        {
            "label": random.logistic(size=ROWS) < ad - 2.5 + np.log1p(views) - 4,
            "ad": np.array(["a", "b", "\\N", "NA", "True", "7.0"])[ad],
            "padded": np.array(["x", " x", "y "])[ad % 3],
            "app": random.choice(["x", "NULL", "z"], ROWS),
            "views": views,
            "price": random.gamma(2, 3, ROWS).round(1),
            "tags": [[[1, 2, 0, 0], [3, None, 0, 0], [2, 3, 1, 0]][index] for index in random.integers(3, size=ROWS)],
            "timestamp": 1_700_000_000 + 900 * np.arange(ROWS),
            "vector": random.normal(size=(ROWS, 2)).round(1).tolist(),
        }
    )


def run(command, *keys):
    importlib.import_module(f"fieldcut.pipeline.commands.{command}").run(job_for(command, list(keys)), world)


archive, folder = Path(sys.argv[1]).absolute(), Path("/tmp/stored")
shutil.rmtree(folder, ignore_errors=True)
folder.mkdir()
os.chdir(folder)
os.environ |= {"FIELDCUT_CACHE": str(folder / ".cache"), "GLOO_SOCKET_IFNAME": "lo"}
quiet_libraries()
world = World.join(0, 1, "cpu", (folder / ".rendezvous").as_uri())
pq.write_table(clicks(), "clicks.parquet")
pq.write_table(demo_log(100), "log.parquet")
for out, words in COMMANDS.items():
    answers = itertools.chain([False] * STOPS[out], [True]) if out in STOPS else itertools.repeat(False)
    with mock.patch.object(stopping, "requested", answers.__next__), contextlib.suppress(stopping.Stopped):
        run(*words, f"out={out}")
run("export", "model_dir=trained/model", "input=clicks.parquet", "output=export", "formats=[int8,json]")
for name, model in (("trained", "trained/model"), ("selected", "selected/model"), ("int8", "export/int8")):
    run("predict", f"model_dir={model}", "input=clicks.parquet", f"output={name}.parquet")
run("recommend", "model_dir=manas/model", "input=log.parquet", "output=top.parquet", "k=3")

# That release knew an input by these facts, which no copy of it has.
stamps = {
    path.name: [str(path), [path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ctime_ns]]
    for path in (folder / "clicks.parquet", folder / "log.parquet")
}
Path("about.json").write_text(json.dumps({"commands": COMMANDS, "stamps": stamps}))
with tarfile.open(archive, "w:xz") as packed:
    for path in sorted(Path().glob("[!.]*")):
        packed.add(path, filter=lambda entry: None if entry.name.endswith(".html") else entry)
