"""The Python interface, frames, and tracking in a real MLflow store."""

import os
import signal
import sys
import threading

import mlflow
import nbclient
import nbformat
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import fieldcut
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.sources.frames import cached_file
from fieldcut.pipeline.serving.scorer import Scorer
from tests.helpers import QUICK, ROOT, SMALL_SEQUENCE, model_id, result_of, shell, write

SETTINGS = {"train": {"epochs": 2, "tensorboard": False}, "model.hidden": (32,), "workers": np.int64(1)}


@pytest.fixture(scope="module")
def frame(clicks):
    """Its index is no range, and would be a perfect row id."""
    rows = pq.read_table(clicks).to_pandas()
    return rows.set_axis(rows.index[::-1] ** 2).astype({"site": "category"})


def process_state():
    return dict(os.environ), threading.enumerate(), [signal.getsignal(number) for number in signal.valid_signals()]


def test_a_frame_trains_the_commands_model_and_the_process_stays_as_it_was(run, clicks, frame, tmp_path, capsys):
    before = process_state()
    result = fieldcut.train(frame, SETTINGS, out=tmp_path / "python")
    assert process_state() == before and "Trained the model" in capsys.readouterr().out
    run("train", f"data.path={clicks}", *QUICK, out=tmp_path / "command")
    assert (
        model_id(result.folder) == model_id(tmp_path / "command")
        and result.details["test"] == result_of(result.folder)["test"]
    )
    assert (result.kept, result.dropped, result.verdict) == (list(frame.columns[1:]), [], None)
    assert f"{result.details['test']['auc']:.4f}" in result._repr_html_()
    scorer, polars = Scorer(result.folder / "model"), pl.from_pandas(frame)
    expected = scorer.score(pq.read_table(clicks))
    assert all(
        np.array_equal(scorer.score(rows), expected)
        for rows in (frame, polars, pq.read_table(cached_file(polars, Cache())))
    )
    assert cached_file(frame, Cache()) == cached_file(frame.copy(), Cache()) != cached_file(frame[1:], Cache())


def test_mistakes_raise_the_commands_message(frame, tmp_path):
    with pytest.raises(fieldcut.FieldcutError, match=r"^'budget\.field' is not a key.*budget\.fields"):
        fieldcut.select(frame, {"budget.field": 3}, out=tmp_path)
    with pytest.raises(fieldcut.FieldcutError, match="each have one type"):
        fieldcut.select(frame.assign(ad=["a", 1] * 6000), out=tmp_path)


def test_importing_fieldcut_imports_nothing_heavy():
    script = "import sys, fieldcut; print({'numpy', 'pyarrow', 'torch', 'hydra'} & sys.modules.keys())"
    assert shell(sys.executable, "-c", script).stdout == "set()\n"


@pytest.mark.slow
def test_splits_and_names_reach_compare_as_they_are(frame, tmp_path):
    rows = pl.from_pandas(frame).rename({"browser": 'a, "b" é'})
    splits = {"train": rows[:8000], "valid": rows[8000:9000], "test": rows[9000:]}
    result = fieldcut.compare(splits, SETTINGS | {"drop": ['a, "b" é', "price"], "verdict.seeds": 3}, out=tmp_path)
    assert set(result.dropped) == {'a, "b" é', "price"}
    assert result.verdict.auc_delta < 0 and result.verdict["rows"] == 3000


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_its_report(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    assert "Keeping 6 of 12 fields" in notebook.cells[3].outputs[-1]["data"]["text/html"]
    assert "AUC changes by" in notebook.cells[5].outputs[0]["text"]


@pytest.mark.slow
def test_a_run_is_logged_once_and_its_model_loads(run, clicks, frame, log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    keys = [
        f"data.path={clicks}",
        *QUICK,
        "budget.fields=4",
        "verdict.seeds=2",
        "data.fields.ad.width=8",
        "mlflow=cuts",
    ]
    result, _ = (run("select", *keys, out=tmp_path / "run") for _ in range(2))
    (logged,) = mlflow.search_runs(experiment_names=["cuts"], output_format="list")
    client, number = mlflow.MlflowClient(), logged.info.run_id
    assert (logged.data.params["budget.fields"], logged.data.tags["fieldcut.verdict"]) == (
        "4",
        result["verdict"]["outcome"],
    )
    assert logged.data.metrics["verdict.auc_delta"] == result["verdict"]["auc_delta"]
    assert len(client.get_metric_history(number, "curve.auc_loss")) == len(result["curve"]["points"])
    assert {"report.html", "pruned.yaml", "vocabularies"} <= {each.path for each in client.list_artifacts(number)}
    scores = mlflow.pyfunc.load_model(f"runs:/{number}/model").predict(frame)
    assert np.array_equal(scores, Scorer(tmp_path / "run/model").score(frame))

    run("manas", f"data.path={log}", *SMALL_SEQUENCE, "mlflow=next", out=tmp_path / "next")
    (logged,) = mlflow.search_runs(experiment_names=["next"], output_format="list")
    (found,) = mlflow.pyfunc.load_model(f"runs:/{logged.info.run_id}/model").predict({"history": [["tea-1"]]})
    assert len(found["items"]) == 10 and len(client.get_metric_history(logged.info.run_id, "training.epoch")) == 2


def test_a_file_with_polars_lists_of_text_is_read(prepared, frame, tmp_path):
    rows = pl.from_pandas(frame[:1000]).select("label", tags=pl.concat_list("ad", "device"))
    assert prepared(write(tmp_path / "rows.parquet", rows)).schema.fields["tags"].kind == "multi"
