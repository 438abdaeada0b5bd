"""Stopping and going on, and starting from another model."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import yaml
from sklearn.metrics import roc_auc_score

from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.runtime import stopping
from tests.helpers import QUICK, SMALL_SEQUENCE, model_id, scores_in, slow, write


@pytest.fixture
def stopped_run(run, monkeypatch):
    """Runs a command, with a stop at every `every`-th chance. Returns how many stops that took."""

    def stopped_run(every, *words, most=99, **keys):
        chances = itertools.count(1)
        with monkeypatch.context() as patch:
            patch.setattr(stopping, "requested", lambda: next(chances) % every == 0)
            for stops in range(most):
                try:
                    run(*words, **keys)
                    return stops
                except stopping.Stopped:
                    continue

    return stopped_run


@pytest.mark.parametrize(
    "keys",
    [
        slow(["train", "model=deepfm", "sharding.column_wise=[ad]", "sharding.data_parallel=[site]"]),
        ["train", "model.batch_norm=true", "train.batch_size=100"],
        ["select", "budget.memory=20%", "selection.epochs=2", "selection.pace=0.4"],
        slow(["select", "budget.fields=4", "selection=variational_dropout", "selection.epochs=2"]),
        slow(["select", "budget.fields=4", "selection=lasso", "selection.epochs=2"]),
    ],
    ids=" ".join,
)
def test_a_click_job_that_is_stopped_again_and_again_gives_the_same_model(run, stopped_run, clicks, tmp_path, keys):
    keys = [*keys, f"data.path={clicks}", *QUICK[:2], "model.hidden=[16]", *["verdict.seeds=1"] * (keys[0] == "select")]
    unbroken = run(*keys, out=tmp_path / "unbroken")
    assert stopped_run(7, *keys, out=tmp_path / "stopped") >= 2
    assert model_id(tmp_path / "stopped") == model_id(tmp_path / "unbroken")
    assert json.loads((tmp_path / "stopped/result.json").read_text()).get("curve") == unbroken.get("curve")
    assert not (tmp_path / "stopped/checkpoints").exists()


@pytest.mark.parametrize("epochs", [1, slow(3)])
def test_large_tables_resume_exactly_and_score_as_small_ones(run, stopped_run, as_if_large, clicks, tmp_path, epochs):
    keys = ["train", f"data.path={clicks}", *QUICK, f"train.epochs={epochs}"]
    small = run(*keys, out=tmp_path / "small")
    as_if_large()
    large = run(*keys, out=tmp_path / "large")
    assert large["valid"]["auc"] == pytest.approx(small["valid"]["auc"], abs=5e-3) and large["valid"] != small["valid"]
    assert stopped_run(3 * epochs, *keys, out=tmp_path / "stopped") >= 2
    assert model_id(tmp_path / "stopped") == model_id(tmp_path / "large")
    run("predict", model_dir=tmp_path / "large/model", input=clicks, output=tmp_path / "scores")
    assert roc_auc_score(pq.read_table(clicks)["label"], scores_in(tmp_path / "scores")) > 0.8


@pytest.mark.parametrize("model", ["manas", slow("manas_paper")])
def test_manas_that_is_stopped_again_and_again_gives_the_same_model(run, stopped_run, log, tmp_path, model):
    keys = ["manas", f"data.path={log}", f"model={model}", *SMALL_SEQUENCE, "train.epochs=3", "train.batch_size=256"]
    run(*keys, out=tmp_path / "unbroken")
    assert stopped_run(4, *keys, out=tmp_path / "stopped") >= 2
    assert model_id(tmp_path / "stopped") == model_id(tmp_path / "unbroken")


@pytest.mark.parametrize("damage", ["live/__0_0.distcp", "best/.metadata", "checkpoint.json"])
@pytest.mark.slow
def test_a_cut_off_checkpoint_is_not_used(run, stopped_run, clicks, tmp_path, damage, capsys):
    keys = ["train", f"data.path={clicks}", *QUICK]
    stopped_run(5, *keys, most=2, out=tmp_path / "stopped")
    (checkpoint,) = (tmp_path / "stopped/checkpoints").glob("*/step-*")
    assert checkpoint.name.endswith("040")
    (checkpoint / damage).write_bytes((checkpoint / damage).read_bytes()[:-40])
    for folder in ("stopped", "unbroken"):
        run(*keys, out=tmp_path / folder)
    assert "is damaged" in capsys.readouterr().out
    assert model_id(tmp_path / "stopped") == model_id(tmp_path / "unbroken")


def test_a_checkpoint_is_not_resumed_on_other_data(run, stopped_run, tmp_path):
    keys = ["train", f"data.path={write(tmp_path / 'rows.parquet', demo_rows(5000))}", *QUICK]
    stopped_run(2, *keys, most=1, out=tmp_path / "run")
    write(tmp_path / "rows.parquet", demo_rows(5000, seed=1))
    with pytest.raises(FieldcutError, match="input has changed"):
        run(*keys, out=tmp_path / "run")


def rows_by_value(model, table):
    weights = safetensors.numpy.load_file(model / f"tables/{table}@0-0.safetensors")["weight"]
    return pq.read_table(model / f"vocabularies/{table}.parquet")["value"].to_pylist(), weights


@pytest.fixture(scope="module")
def days(run, tmp_path_factory):
    """Yesterday's run, and today's rows, which are few and in which the ad numbered 0 has a new name."""
    folder, rows = tmp_path_factory.mktemp("days"), demo_rows(44_000)
    run("train", f"data.path={write(folder / 'yesterday.parquet', rows[:40_000])}", *QUICK, out=folder / "run")
    today = rows[40_000:]
    ads = pa.array(["new" if ad == "ad-0" else ad for ad in today["ad"].to_pylist()])
    return folder / "run/model", write(folder / "today.parquet", today.set_column(1, "ad", ads))


def test_a_warm_start_keeps_each_ids_row_and_beats_a_cold_one(run, days, tmp_path):
    model, today = days
    warm = run("train", f"data.path={today}", *QUICK, warm_start=model, out=tmp_path / "warm")
    cold = run("train", f"data.path={today}", *QUICK, out=tmp_path / "cold")
    assert warm["test"]["logloss"] < cold["test"]["logloss"] - 0.03
    (before, old), (after, new) = (rows_by_value(each, "t_ad") for each in (model, tmp_path / "warm/model"))
    assert after == [*before, "new"]
    gone = before.index("ad-0") + 2
    np.testing.assert_allclose(new[gone], old[gone], rtol=1e-5)
    assert np.corrcoef(new[: len(old)].ravel(), old.ravel())[0, 1] > 0.95


@pytest.mark.slow
def test_a_warm_start_finds_its_rows_in_a_model_of_many_files(run, as_if_large, clicks, tmp_path):
    keys = ["train", f"data.path={clicks}", *QUICK, "data.fields.site.buckets=500"]
    as_if_large()
    first = run(*keys, out=tmp_path / "first")
    still = ["train.epochs=1", "train.learning_rate=1e-9", "train.table_learning_rate=1e-9"]
    second = run(*keys, *still, warm_start=tmp_path / "first/model", out=tmp_path / "second")
    assert all(len(list(tmp_path.glob(f"first/model/tables/t_{name}@*"))) > 3 for name in ("ad", "site"))
    assert second["test"] == pytest.approx(first["test"], abs=1e-4)


def test_a_pruned_model_starts_from_the_full_one(run, days, tmp_path, capsys):
    model, today = days
    schema = (model / "schema.yaml").read_text()
    document = yaml.safe_load(schema)
    document["tables"] = [table for table in document["tables"] if table["name"] not in ("t_browser", "t_latency")]
    (model / "cut.yaml").write_text(json.dumps(document))
    keys = [
        f"data.path={today}",
        *QUICK,
        "train.epochs=1",
        "train.learning_rate=1e-9",
        "train.table_learning_rate=1e-9",
    ]
    full = run("train", *keys, warm_start=model, out=tmp_path / "full")
    pruned = run("train", *keys, warm_start=model, tables=model / "cut.yaml", out=tmp_path / "pruned")
    assert len(pruned["fields"]) == 10 and "but for" not in capsys.readouterr().out
    assert pruned["test"]["auc"] == pytest.approx(full["test"]["auc"], abs=0.01) and pruned["test"]["auc"] > 0.8
    with pytest.raises(FieldcutError, match="a run with model=dcn"):
        run("train", f"data.path={today}", "model=dcn", warm_start=model, out=tmp_path / "other")
