"""Several labels: clicks, and conversions that only clicked rows have."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fieldcut import FieldcutError
from fieldcut.pipeline.serving.scorer import Scorer
from tests.helpers import QUICK, write

ROWS, LABELS = 24_000, "data.label=[click,conversion]"


@pytest.fixture(scope="module")
def rows():
    """`ad`, `site` and `hour` decide a click. Only `brand` decides a conversion."""
    random, effects = np.random.default_rng(0), np.linspace(-1, 1, 20)
    ids = {name: random.integers(20, size=ROWS) for name in ("ad", "site", "hour", "brand", "browser", "font")}
    click = random.random(ROWS) < expit(1.5 * effects[ids["ad"]] + effects[ids["site"]] + effects[ids["hour"]] / 4 - 1)
    conversion = random.random(ROWS) < expit(1.5 * effects[ids["brand"]] - 3)
    columns = {name: np.char.add("v", own.astype(str)) for name, own in ids.items()}
    return pa.table(columns | {"click": click, "conversion": pa.array(conversion, mask=~click)})


@pytest.fixture(scope="module")
def keys(rows, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("tasks") / "rows.parquet", rows)
    return [f"data.path={path}", LABELS, "train.epochs=3", "train.tensorboard=false"]


@pytest.fixture(scope="module")
def selected(run, keys, tmp_path_factory):
    out = tmp_path_factory.mktemp("selected")
    return out, run("select", *keys, "model=mmoe", "model.hidden=[16]", "budget.fields=3", "verdict.seeds=2", out=out)


def test_a_field_that_only_the_rare_task_needs_stays(selected):
    out, result = selected
    assert result["kept"] == ["ad", "site", "brand"]
    assert result["pruned"]["tasks"]["click"]["auc"] > 0.72 and result["pruned"]["tasks"]["conversion"]["auc"] > 0.66
    assert result["verdict"]["tasks"]["conversion"]["rows"] < result["verdict"]["tasks"]["click"]["rows"] / 2
    assert "conversion" in (out / "report.html").read_text()


@pytest.mark.slow
def test_a_cut_that_harms_only_the_second_task_is_worse(run, keys, tmp_path):
    limits = ["budget.fields=3", "budget.keep=[ad,site,hour]", "budget.tolerance=0.03", "selection.epochs=0.2"]
    verdict = run("select", *keys, "model.hidden=[16]", *limits, out=tmp_path)["verdict"]
    assert {label: each["outcome"] for label, each in verdict["tasks"].items()} == {
        "click": "safe",
        "conversion": "worse",
    }
    assert (verdict["outcome"], verdict["task"]) == ("worse", "conversion")


@pytest.mark.slow
def test_every_way_of_scoring_gives_a_score_for_each_task(run, selected, rows, tmp_path):
    model, given = selected[0] / "model", write(tmp_path / "rows.parquet", rows[:3000])
    run("predict", model_dir=model, input=given, output=tmp_path / "scores.parquet")
    written, scorer = pq.read_table(tmp_path / "scores.parquet"), Scorer(model)
    assert scorer.labels == ["click", "conversion"] and written.column_names == ["score_click", "score_conversion"]
    np.testing.assert_allclose(scorer.score(rows[:3000]), np.column_stack(written.columns), atol=1e-6)
    assert roc_auc_score(rows["click"][:3000], written["score_click"]) > 0.72

    run("export", "formats=[int8,onnx]", model_dir=model, input=given, output=tmp_path / "export")
    checks = json.loads((tmp_path / "export/export.json").read_text())["checks"]
    assert checks["onnx"]["largest_gap"] < 1e-5 and checks["int8"]["tasks"]["conversion"]["auc"] > 0.66


@pytest.mark.parametrize("model", ["mlp", "deepfm", "dcn"])
@pytest.mark.slow
def test_each_task_is_calibrated_when_negatives_are_downsampled(run, keys, rows, tmp_path, model):
    clicked = rows["click"].to_numpy()
    thinned = write(tmp_path / "rows.parquet", rows.filter(clicked | (np.arange(ROWS) % 10 < 3)))
    keys = [f"data.path={thinned}", *keys[1:], f"model={model}", "model.hidden=[16]", "data.negative_rate=0.3"]
    run("train", *keys, out=tmp_path / "run")
    scores = Scorer(tmp_path / "run/model").score(rows)
    assert scores[:, 0].mean() == pytest.approx(clicked.mean(), rel=0.08)
    assert scores[clicked, 1].mean() == pytest.approx(np.mean(rows["conversion"].drop_null().to_numpy()), rel=0.2)


def test_an_empty_cell_is_a_missing_label(prepared, keys, rows, tmp_path):
    pyarrow.csv.write_csv(rows, tmp_path / "rows.csv")
    for dataset in (prepared(tmp_path / "rows.csv", LABELS), prepared(None, *keys[:2])):
        known = [sum(split.tasks[task].rows for split in dataset.splits.values()) for task in (0, 1)]
        assert known == [ROWS, ROWS - rows["conversion"].null_count] and "conversion" not in dataset.schema.fields


def test_mistakes_are_named(run, keys, rows, tmp_path):
    with pytest.raises(FieldcutError, match="convertion"):
        run("train", keys[0], "data.label=[click,convertion]", *QUICK, out=tmp_path / "typo")
    never = write(tmp_path / "rows.parquet", rows.drop("conversion").append_column("conversion", [[0] * ROWS]))
    with pytest.raises(FieldcutError, match="'conversion'"):
        run("train", f"data.path={never}", LABELS, *QUICK, out=tmp_path / "never")
    with pytest.raises(FieldcutError, match="fm"):
        run("train", *keys, "model=fm", out=tmp_path / "fm")
