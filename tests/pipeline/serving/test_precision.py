"""Tables in FP16 and INT8: chosen under a memory budget, judged as rounded, and stored and held in fewer bytes."""

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score

from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.serving.scorer import Scorer
from fieldcut.selection.tables import embedding_bytes, load_tables
from tests.helpers import QUICK, scores_in, shell, slow, splits_of, weights_of, write


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("splits"), demo_rows(9000)
    for name, part in {"train": rows[:6000], "valid": rows[6000:7500], "test": rows[7500:]}.items():
        write(folder / f"{name}.parquet", part)
    return folder


@pytest.mark.parametrize(
    ("precision", "types"), [slow("fp32", {"FP32"}), slow("fp16", {"FP16"}), ("int8", {"FP16", "INT8"})]
)
def test_what_is_judged_is_what_is_served_within_the_budget(run, splits, tmp_path, precision, types):
    keys = ["budget.memory=5%", f"budget.precision={precision}", "verdict.seeds=1", "selection.pace=0.3"]
    result, model = run("select", *splits_of(splits), *QUICK, *keys, out=tmp_path / "run"), tmp_path / "run/model"
    tables, test = load_tables(tmp_path / "run/pruned.yaml"), pq.read_table(splits / "test.parquet")
    assert {table.data_type.name for table in tables} == types
    assert embedding_bytes(tables) == result["pruned"]["embedding_bytes"] <= result["budget"]["limits"]["memory"]
    assert roc_auc_score(test["label"], Scorer(model).score(test)) == pytest.approx(result["pruned"]["auc"], abs=1e-5)

    run("export", "formats=[int8,onnx]", model_dir=model, input=splits / "test.parquet", output=tmp_path / "export")
    served = weights_of(tmp_path / "export/int8" if precision == "int8" else model)
    assert sum(each.nbytes for name, each in served.items() if name.startswith("tables/")) <= embedding_bytes(tables)
    if precision == "int8":
        assert Scorer(tmp_path / "export/int8").score(test) == pytest.approx(Scorer(model).score(test), abs=2e-3)
    else:
        assert Scorer(model).network.table_bytes == embedding_bytes(tables)


@pytest.mark.slow
def test_tables_of_mixed_types_score_alike_whole_and_sharded_and_start_a_training(run, splits, tmp_path):
    keys = [*splits_of(splits), *QUICK, "model=deepfm"]
    exact, test = run("train", *keys, out=tmp_path / "exact"), splits / "test.parquet"
    config = yaml.safe_load((path := tmp_path / "exact/model/schema.yaml").read_text())
    for table in config["tables"][::2]:
        table["data_type"] = "FP16"
    (path := path.with_name("mixed.yaml")).write_text(yaml.safe_dump(config))
    mixed, model = run("train", *keys, tables=path, out=tmp_path / "mixed"), tmp_path / "mixed/model"
    assert 0 < abs(mixed["test"]["logloss"] - exact["test"]["logloss"]) < 1e-4

    scorer = Scorer(model)
    assert {shard.weights.dtype for shard in scorer.network.tables.shards} == {torch.float32, torch.float16}
    sharded = ["workers=2", "device=cpu", "sharded=true"]
    shell("fieldcut", "predict", f"model_dir={model}", f"input={test}", f"output={tmp_path}/scores", *sharded)
    assert scores_in(tmp_path / "scores") == pytest.approx(scorer.score(pq.read_table(test)), abs=1e-6)
    warm = run("train", *keys, tables=path, warm_start=model, out=tmp_path / "warm")
    assert warm["training"]["history"][0]["auc"] > mixed["training"]["history"][0]["auc"]
