import json
import re
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from torchrec import EmbeddingBagConfig

from fieldcut.pipeline.data.fields.encode import Bags, encode_field

ROOT = Path(__file__).parent.parent
QUICK = ("train.epochs=2", "train.tensorboard=false", "model.hidden=[32]")
SMALL_SEQUENCE = ("model.width=16", "model.history=4", "train.ensemble=1", "train.epochs=2", "train.tensorboard=false")
SMALL_SEQUENCE += ("train.refit=false",)
# Without dropout and bf16, results agree across workers to rounding.
EXACT = ("model.dropout=0", "train.precision=fp32")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(quick, cases):
    """The cases, of which `make test` runs only the `quick` ones."""
    return [case if case in quick else slow(case) for case in cases]


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def labelled(rows=2000, seed=0, **columns):
    """Random labels and one ordinary field, beside the given columns."""
    random = np.random.default_rng(seed)
    return {"label": random.integers(2, size=rows), "site": random.choice(["a", "b", "c"], rows), **columns}


def cycle(values, rows=2000, kind=None):
    return pa.array([values[index % len(values)] for index in range(rows)], kind)


def bags_of(schema, name, **columns):
    """What a field makes of raw values, as one list of (id, weight) per row."""
    bags = Bags.of(encode_field(name, schema, pa.table(columns)), schema.table_of[name].num_embeddings)
    weights = np.ones(len(bags.ids)) if bags.weights is None else bags.weights
    pairs = list(zip(bags.ids.tolist(), np.round(weights.astype(float), 4).tolist(), strict=True))
    return [pairs[start:stop] for start, stop in zip(bags.offsets[:-1], bags.offsets[1:], strict=True)]


def ids_of(schema, name, values):
    return [bag[0][0] for bag in bags_of(schema, name, **{name: values})]


def stored(dataset, split, *columns):
    """Encoded columns of a whole split, in storage order."""
    return pa.concat_tables(dataset.splits[split].read(dataset.folder, columns))


def table(name, rows, *fields, width=16):
    return EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=width, feature_names=list(fields or [name]))


def shell(*words, check=True, cwd=ROOT, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=400, cwd=cwd, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def scores_in(path):
    return pq.read_table(path)["score"].to_numpy()


def splits_of(folder):
    return [f"data.{split}={folder / split}.parquet" for split in ("train", "valid", "test")]


def assert_all_end(processes):
    _, alive = psutil.wait_procs(processes, 0.1)
    deadline = time.monotonic() + 20
    while alive := [process for process in alive if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


def wait_for(condition, job):
    """Until the condition holds, while the job still runs."""
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def weights_of(model):
    """Each file's tensors, with those of a table that is split by rows put together."""
    parts = defaultdict(list)
    for path in model.rglob("*.safetensors"):
        stem = str(path.relative_to(model).with_suffix(""))
        file, first_row, columns = re.fullmatch(r"(.*?)(?:@(\d+)(-\d+))?", stem).groups("0")
        for name, tensor in safetensors.numpy.load_file(path).items():
            parts[f"{file}{columns}/{name}"].append((int(first_row), np.atleast_1d(tensor)))
    return {name: np.concatenate([tensor for _, tensor in sorted(of_rows)]) for name, of_rows in parts.items()}


def model_id(run_folder):
    """Equal only for models whose files are equal byte for byte."""
    return json.loads((run_folder / "model/model.json").read_text())["id"]


def total_rows(dataset):
    return sum(split.rows for split in dataset.splits.values())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
