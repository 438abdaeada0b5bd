"""fieldcut and its peers, side by side. Usage: python -m benchmarks.speed [JOB ...]; `gpu` runs only if named."""

import itertools
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.speed.data import write_ids, write_raw
from benchmarks.speed.runs import fieldcut, peer, reading

BATCH, LARGE, SMALL = 2048, "[400,400,400]", "[16,8]"
EPOCH = ("train.epochs=1", "model.dropout=0.2")
ROWS = (100_000, 1_000_000)
WORK = Path()


def show(job, rows, rival, ours, theirs):
    def pair(key, form):
        return " / ".join(
            "-" if (value := getattr(run, key)) is None else format(value, form) for run in (ours, theirs)
        )

    steps = f"{ours.rows_per_second / theirs.rows_per_second:.1f}x" if theirs.rows_per_second else "-"
    cells = [job, f"{rows:,}", rival, pair("seconds", ".1f"), f"{theirs.seconds / ours.seconds:.1f}x"]
    cells += [pair("rows_per_second", ",.0f"), steps, pair("peak", ",.0f"), pair("quality", ".4f")]
    print(f"| {' | '.join(cells)} |", flush=True)


def ids(rows, fields=39):
    """The folder of the raw splits, and the key for the same rows once fieldcut has prepared them."""
    return _ids(rows, fields)


@cache
def _ids(rows, fields):
    folder = WORK / f"ids-{rows}-{fields}"
    return folder, f"data.path={fieldcut('prepare', folder, *write_ids(folder, rows, fields))[1]}"


def train_mlp(rows, hidden, *keys, batch=BATCH, fields=39):
    folder, data = ids(rows, fields)
    shape = [f"model.hidden={hidden}", "model.input_dropout=false", f"train.batch_size={batch}"]
    return fieldcut("train", folder, data, *EPOCH, *shape, *keys)[0]


def large():
    for rows in ROWS:
        folder, ours = ids(rows)[0], train_mlp(rows, LARGE)
        show(f"MLP {LARGE}", rows, "stock TorchRec", ours, stock := peer("stock_torchrec", folder, LARGE, BATCH))
        show(f"MLP {LARGE}, fp32", rows, "stock TorchRec", train_mlp(rows, LARGE, "train.precision=fp32"), stock)
        peer("fuxi", "prepare", folder)
        show(f"MLP {LARGE}", rows, "FuxiCTR", ours, peer("fuxi", "train", folder, LARGE, BATCH))


def small():
    for rows in ROWS:
        ours = train_mlp(rows, SMALL)
        for rival, script in (("stock TorchRec", "stock_torchrec"), ("dense Adam", "dense_adam")):
            show(f"MLP {SMALL}", rows, rival, ours, peer(script, ids(rows)[0], SMALL, BATCH))


def models(names=("fm", "deepfm", "xdeepfm", "ipnn", "wide_deep", "dcn", "dcn_v2")):
    for name, rows in itertools.product(names, (20_000, 200_000)):
        folder, data = ids(rows)
        ours = fieldcut("train", folder, data, f"model={name}", *EPOCH, f"train.batch_size={BATCH}")[0]
        show(name, rows, "DeepCTR-Torch", ours, peer("deepctr", folder, name, BATCH))


def raw():
    for rows in ROWS:
        folder = WORK / f"raw-{rows}"
        ours, prepared, _ = fieldcut("prepare", folder, *write_raw(folder, rows))
        show("prepare", rows, "FuxiCTR", ours, peer("fuxi", "prepare", folder))
        model = fieldcut("train", folder, f"data.path={prepared}", *EPOCH, f"model.hidden={LARGE}")[1] / "model"
        ours = fieldcut("predict", folder, f"model_dir={model}", f"input={folder}/train.parquet")[0]
        show("predict", rows, "FuxiCTR", ours, peer("fuxi", "predict", folder, LARGE, BATCH))


def sasrec():
    """fieldcut gets the fewest epochs that reach the NDCG@10 of RecTools' eight."""
    beauty = pq.read_table(Path(os.environ["FIELDCUT_DATA"], "amazon-beauty/interactions.parquet"))
    for stride in (10, 1):
        (folder := WORK / f"log-{stride}").mkdir()
        rows = beauty.filter(pc.is_in(beauty["user_id"], beauty["user_id"].unique()[::stride]))
        pq.write_table(rows, log := folder / "log.parquet")
        theirs = peer("rectools_sasrec", "train", log, folder)
        keys = [f"data.path={log}", "data.order=position", "model=sasrec", "model.width=64", "train.ensemble=1"]
        keys += ["model.counts=false", "train.refit=false"]
        for epochs in (1, 2, 3, 4, 6, 8):
            ours, out, _ = fieldcut("manas", folder / str(epochs), *keys, "model.dropout=0.3", f"train.epochs={epochs}")
            if ours.quality >= theirs.quality:
                break
        show(f"SASRec, {epochs} epochs", len(rows), "RecTools", ours, theirs)
        ours = fieldcut("recommend", folder, f"model_dir={out}/model", f"input={log}")[0]
        show("top 10 for all users", len(rows), "RecTools", ours, peer("rectools_sasrec", "recommend", log, folder))


def search():
    """Both sides take the same steps. The first ratio includes the work on validation rows, and the second does not."""
    for rows in ROWS:
        folder, data = ids(rows)
        keys = [*EPOCH, f"model.hidden={LARGE}", f"train.batch_size={BATCH}", "selection.epochs=1", "verdict.seeds=0"]
        result = fieldcut("select", folder, data, *keys, "budget.fields=8")[2]
        whole, step = (
            result["search"]["seconds"] / result["search"]["training_seconds"],
            result["search"]["step_time_ratio"],
        )
        print(f"| Search over training, in time | {rows:,} | | | {whole:.2f}x | | {step:.2f}x | | |", flush=True)


def fields():
    narrow, wide = (train_mlp(100_000, "[256,128]", fields=count) for count in (40, 1000))
    ratio = narrow.rows_per_second * 40 / (wide.rows_per_second * 1000)
    print(f"| Time per field, 1,000 over 40 | 100,000 | | | | | {ratio:.2f}x | {wide.peak:,.0f} | |", flush=True)


def read():
    def prepared(rows, files):
        folder = WORK / f"read-{rows}-{files}"
        run, out, _ = fieldcut("prepare", folder, *write_ids(folder, rows, 100, files))
        return reading(out, BATCH), run.seconds

    (small, _), (one, one_seconds), (many, many_seconds) = (
        prepared(100_000, 1),
        prepared(4_000_000, 1),
        prepared(4_000_000, 2000),
    )
    print(f"| Reading 100 fields, over 100,000 rows | 4,000,000 | | | | {one:,.0f} / {small:,.0f} | {one / small:.2f}x")
    cells = f"{many_seconds:.1f} / {one_seconds:.1f} | {one_seconds / many_seconds:.2f}x | {many:,.0f} / {one:,.0f}"
    print(f"| Preparing and reading 2,000 files, over one | 4,000,000 | | {cells} | {many / one:.2f}x", flush=True)


def gpu(rows=6_000_000):
    folder, data = ids(rows)
    for batch in (4096, 65_536):
        ours = train_mlp(rows, LARGE, "device=cuda", "workers=1", batch=batch)
        show(
            f"GPU, batch {batch:,}",
            rows,
            "stock TorchRec, pipelined",
            ours,
            peer("stock_torchrec", folder, LARGE, batch),
        )
        if batch == 4096:
            rate = reading(data.removeprefix("data.path="), batch)
            print(f"| Reading for one GPU | {rows:,} | | | | {rate:,.0f} | | | |", flush=True)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (large, small, models, raw, sasrec, search, fields, read, gpu)}
    print("| Job | Rows | Peer | Seconds | Ratio | Training rows/s | Ratio | Peak MiB | Quality |\n" + "|---" * 9 + "|")
    with tempfile.TemporaryDirectory(dir=os.environ.get("FIELDCUT_BENCH")) as temporary:
        WORK = Path(temporary)
        for name in sys.argv[1:] or list(jobs)[:-1]:
            jobs[name]()
