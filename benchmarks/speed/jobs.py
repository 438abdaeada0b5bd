"""Each job takes a folder to work in, and gives one pass of its rows. What is not timed is done once."""

import os
import shutil
from functools import cache
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.speed.data import write_ids, write_raw
from benchmarks.speed.runs import fieldcut, peer, reading
from benchmarks.speed.table import Comparison, Figure

BATCH, LARGE, SMALL = 2048, "[400,400,400]", "[16,8]"
EPOCH = ("train.epochs=1", "model.dropout=0.2")
ROWS = (100_000, 1_000_000)
MODELS = ("fm", "deepfm", "xdeepfm", "ipnn", "wide_deep", "dcn", "dcn_v2")
SASREC = ("data.order=position", "model=sasrec", "model.width=64", "model.dropout=0.3", "model.counts=false")
SASREC += ("train.ensemble=1", "train.refit=false")


def large(work):
    for rows in ROWS:
        runs = _train_mlp(work, rows, LARGE), peer("stock_torchrec", _ids(work, rows)[0], LARGE, BATCH)
        yield Comparison(f"MLP {LARGE}", rows, "stock TorchRec", runs)


def small(work):
    for rows in ROWS:
        folder, ours = _ids(work, rows)[0], _train_mlp(work, rows, SMALL)
        yield Comparison(f"MLP {SMALL}", rows, "stock TorchRec", (ours, peer("stock_torchrec", folder, SMALL, BATCH)))
        if rows == ROWS[0]:
            yield Comparison(f"MLP {SMALL}", rows, "dense Adam", (ours, peer("dense_adam", folder, SMALL, BATCH)))


def models(work):
    for name, rows in [*((name, 100_000) for name in MODELS), ("dcn", 20_000)]:
        folder, data = _ids(work, rows)
        ours = fieldcut("train", folder, data, f"model={name}", *EPOCH, f"train.batch_size={BATCH}")[0]
        yield Comparison(name, rows, "DeepCTR-Torch", (ours, peer("deepctr", folder, name, BATCH)))


def raw(work):
    for rows in (50_000, 500_000):
        folder = work / f"raw-{rows}"
        ours, prepared, _ = fieldcut("prepare", folder, *_once(write_raw, folder, rows))
        shutil.rmtree(folder / "fuxi", ignore_errors=True)
        yield Comparison("prepare", rows, "FuxiCTR", (ours, peer("fuxi", "prepare", folder)))
        ours, out, _ = fieldcut("train", folder, f"data.path={prepared}", *_mlp(LARGE, BATCH))
        yield Comparison("train", rows, "FuxiCTR", (ours, peer("fuxi", "train", folder, LARGE, BATCH)))
        ours = fieldcut("predict", folder, f"model_dir={out}/model", f"input={folder}/train.parquet")[0]
        yield Comparison("predict", rows, "FuxiCTR", (ours, peer("fuxi", "predict", folder, LARGE, BATCH)))


def sasrec(work):
    """fieldcut gets the fewest epochs that reach the NDCG@10 of RecTools' eight."""
    for stride in (20, 5):
        log, rows = _once(_write_log, folder := work / f"log-{stride}", stride)
        theirs = peer("rectools_sasrec", "train", log, folder)
        for epochs in (1, 2, 3, 4, 6, 8):
            ours, out, _ = fieldcut("manas", folder, f"data.path={log}", *SASREC, f"train.epochs={epochs}")
            if ours.quality >= theirs.quality:
                break
        yield Comparison("SASRec", rows, "RecTools", (ours, theirs))
        ours = fieldcut("recommend", folder, f"model_dir={out}/model", f"input={log}")[0]
        runs = ours, peer("rectools_sasrec", "recommend", log, folder)
        yield Comparison("top 10 for all users", rows, "RecTools", runs)


def search(work, rows=100_000):
    """A search and a training take the same steps."""
    folder, data = _ids(work, rows)
    keys = *_mlp(LARGE, BATCH), "selection.epochs=1", "verdict.seeds=0", "budget.fields=8"
    found = fieldcut("select", folder, data, *keys)[2]["search"]
    yield Figure(f"A search step over a training step, {rows:,} rows", found["step_time_ratio"])
    yield Figure("The whole search, with its rounds on validation rows", found["seconds"] / found["training_seconds"])


def fields(work, rows=50_000):
    narrow, wide = (_train_mlp(work, rows, "[256,128]", fields=count) for count in (40, 1000))
    yield Figure("Time per field, 1,000 fields over 40", narrow.rows_per_second * 40 / (wide.rows_per_second * 1000))


def read(work, rows=1_000_000):
    def seconds_and_rate(rows, files):
        folder = work / f"read-{rows}-{files}"
        run, out, _ = fieldcut("prepare", folder, *_once(write_ids, folder, rows, 100, files))
        return run.seconds, reading(out, BATCH)

    few, one, many = (seconds_and_rate(*own) for own in ((100_000, 1), (rows, 1), (rows, 1000)))
    yield Figure(f"Rows of 100 fields read per second, of {rows:,}", one[1], "{:,.0f}")
    yield Figure("That rate, over the rate with 100,000 rows", one[1] / few[1])
    yield Figure("The rate of reading from 1,000 files, over one file", many[1] / one[1])
    yield Figure("The rate of preparing 1,000 files, over one file", one[0] / many[0])


def gpu(work, rows=6_000_000):
    folder, data = _ids(work, rows)
    for batch in (4096, 65_536):
        ours = _train_mlp(work, rows, LARGE, "device=cuda", "workers=1", batch=batch)
        runs = ours, peer("stock_torchrec", folder, LARGE, batch)
        yield Comparison(f"GPU, batch {batch:,}", rows, "stock TorchRec, pipelined", runs)
    yield Figure("Rows read per second for one GPU", reading(data.removeprefix("data.path="), 4096), "{:,.0f}")


@cache
def _once(function, *arguments):
    return function(*arguments)


def _ids(work, rows, fields=39):
    """The folder of the raw splits, and the key for the same rows once fieldcut has prepared them."""
    folder = work / f"ids-{rows}-{fields}"
    keys = _once(write_ids, folder, rows, fields)
    return folder, f"data.path={_once(fieldcut, 'prepare', folder, *keys)[1]}"


def _mlp(hidden, batch):
    return *EPOCH, f"model.hidden={hidden}", "model.input_dropout=false", f"train.batch_size={batch}"


def _train_mlp(work, rows, hidden, *keys, batch=BATCH, fields=39):
    return fieldcut("train", *_ids(work, rows, fields), *_mlp(hidden, batch), *keys)[0]


def _write_log(folder, stride):
    """Every so many of Beauty's users: the file, and its rows."""
    beauty = pq.read_table(Path(os.environ["FIELDCUT_DATA"], "amazon-beauty/interactions.parquet"))
    rows = beauty.filter(pc.is_in(beauty["user_id"], beauty["user_id"].unique()[::stride]))
    folder.mkdir()
    pq.write_table(rows, folder / "log.parquet")
    return folder / "log.parquet", len(rows)
