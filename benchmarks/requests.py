"""The time that `Scorer.score` takes for one request, on one thread. Usage: python -m benchmarks.requests

The model is the default one, on Criteo's 39 fields and nine of Census's. Every request has other test rows, and each
of three passes has a new scorer.
"""

import statistics
import time

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import fieldcut
from benchmarks.harness import WORK, split_path
from fieldcut.pipeline.serving.scorer import Scorer

_REQUESTS, _CANDIDATES = 2000, 500


def rows_of(split):
    clicks, people = (pq.read_table(split_path(name, split)) for name in ("criteo", "census"))
    added = people.drop_columns("label").select(range(9))
    return pa.table(clicks[: len(added)].columns + added.columns, clicks.column_names + added.column_names)


def median_milliseconds(model, requests):
    scorer, seconds = Scorer(model), []
    for rows in requests:
        started = time.perf_counter()
        scorer.score(rows)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = fieldcut.train(rows_of("train"), {"train.epochs": 1}, out=WORK / "requests").folder / "model"
    rows = rows_of("test").to_pylist()
    of_user = [{name: row[name] for name in list(row)[1::2]} for row in rows[:16]]
    pages = [
        [row | user for row in rows[_REQUESTS + n * _CANDIDATES :][:_CANDIDATES]] for n, user in enumerate(of_user)
    ]
    for title, requests in (("One row", [[row] for row in rows[:_REQUESTS]]), ("One user and 500 candidates", pages)):
        as_tables = [pa.Table.from_pylist(each) for each in requests]
        figures = (
            statistics.median(median_milliseconds(model, each) for _ in range(3)) for each in (requests, as_tables)
        )
        print("{}: {:.2f} ms as dicts, {:.2f} ms as an Arrow table".format(title, *figures))
