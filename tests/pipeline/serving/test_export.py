import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.models.registry import MODELS
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.serving.scorer import Scorer
from tests.helpers import scores_in, shell, slow_but, write

# Encodes one row by docs/formats.md alone, and scores it with no fieldcut, torch or TorchRec.
PLAIN_ONNX = """
import json, sys, numpy as np, onnxruntime, pyarrow.parquet as pq
folder, row, inputs = sys.argv[1], json.loads(sys.argv[2]), {}
encoding = json.load(open(f"{folder}/encoding.json"))
for table in (table for table in encoding["tables"] if "follows" not in table):
    for name in table["feature_names"]:
        if table["ids"] == "vocabulary":
            values = pq.read_table(f"{folder}/{table['vocabulary']}")["value"].to_pylist()
            items = row[name] if isinstance(row[name], list) else [row[name]]
            ids, weights = [2 + values.index(i) if i in values else 1 for i in items], [1 / len(items)] * len(items)
        else:
            knots = np.arcsinh(encoding["fields"][name]["knots"])
            place = np.interp(np.arcsinh(row[name]), knots, 1 + np.arange(len(knots)))
            ids, weights = [int(place), int(place) + 1], [1 - place % 1, place % 1]
        inputs |= {f"{name}.ids": np.array([ids]), f"{name}.weights": np.array([weights], np.float32)}
print(onnxruntime.InferenceSession(f"{folder}/model.onnx").run(None, inputs)[0][0])
assert "torch" not in sys.modules
"""
ROW = {"ad": "ad-3", "price": 17.5, "tags": ["site-1", "never seen"]}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    rows = demo_rows(12_000)
    tags = [[site] * (number % 3) for number, site in enumerate(rows["site"].to_pylist())]
    return write(
        tmp_path_factory.mktemp("rows") / "rows.parquet",
        rows.select(["label", "ad", "price"]).append_column("tags", [tags]),
    )


@pytest.fixture(scope="module")
def exported(run, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    run(
        "train",
        f"data.path={rows}",
        "model=deepfm",
        "model.hidden=[8]",
        "train.epochs=3",
        "data.width=64",
        out=folder / "run",
    )
    run("export", model_dir=folder / "run/model", input=rows, output=folder / "export")
    return folder / "run/model", folder / "export"


def test_int8_is_smaller_costs_little_and_predicts(run, exported, rows, tmp_path):
    model, export = exported
    checks = json.loads((export / "export.json").read_text())["checks"]
    assert abs(checks["int8"]["auc_change"]) < 0.0005 and checks["int8"]["bytes"] < 0.4 * checks["original"]["bytes"]
    run("predict", model_dir=export / "int8", input=rows, output=tmp_path / "s.parquet")
    gap = np.abs(scores_in(tmp_path / "s.parquet") - Scorer(model).score(pq.read_table(rows))).max()
    assert 0 < gap == pytest.approx(checks["int8"]["largest_gap"], abs=1e-6)


def test_onnx_gives_the_models_score_from_the_documented_encoding(exported):
    model, export = exported
    printed = shell(sys.executable, "-c", PLAIN_ONNX, export / "onnx", json.dumps(ROW)).stdout
    assert float(printed) == pytest.approx(Scorer(model).score([ROW])[0], abs=1e-5)


@pytest.mark.parametrize("model", slow_but(["ipnn"], sorted(MODELS.keys() - {"deepfm", "fm", "wide_deep", "mlp"})))
def test_every_kind_of_interaction_exports_to_onnx(run, rows, model, tmp_path):
    run(
        "train", f"data.path={rows}", f"model={model}", "train.epochs=1", "data.fields.ad.width=4", out=tmp_path / "run"
    )
    run("export", model_dir=tmp_path / "run/model", input=rows, output=tmp_path / "export", formats="onnx")
    assert json.loads((tmp_path / "export/export.json").read_text())["checks"]["onnx"]["largest_gap"] < 1e-5


def test_the_config_exports_as_columns_and_as_json_that_trains(run, exported, rows, tmp_path):
    export = exported[1]
    assert (export / "columns.txt").read_text().split() == ["ad", "price", "tags"]
    result = run("train", f"data.path={rows}", "train.epochs=1", tables=export / "json/tables.json", out=tmp_path)
    assert result["fields"] == ["ad", "price", "tags"]


def test_an_export_replaces_only_an_export(run, exported, rows):
    with pytest.raises(FieldcutError, match="holds other files"):
        run("export", model_dir=exported[0], output=exported[0], formats="columns")
    with pytest.raises(FieldcutError, match="Add input="):
        run("export", model_dir=exported[0], output=exported[1])


def test_dicts_and_tables_score_alike_and_a_missing_column_is_named(exported):
    scorer = Scorer(exported[0])
    dicts = [{"ad": "ad-3"}, ROW]
    table = pa.table({"tags": [None, ROW["tags"]], "price": [None, 17.5], "ad": ["ad-3"] * 2, "other": [1, 2]})
    assert scorer.score(dicts).tolist() == scorer.score(table).tolist() and len(scorer.score([])) == 0
    with pytest.raises(FieldcutError, match=r"no column 'price'.*Did you mean 'Price'"):
        scorer.score([{"ad": "ad-3", "Price": 1, "tags": []}])


def test_loading_needs_no_process_group_and_unpickles_nothing(exported):
    script = (
        "import sys, torch; from fieldcut.pipeline.serving.scorer import Scorer; events = []; "
        "sys.addaudithook(lambda name, _: events.append(name)); "
        f"Scorer(sys.argv[1]).score([{ROW}]); print(torch.distributed.is_initialized(), 'pickle.find_class' in events)"
    )
    done = subprocess.run([sys.executable, "-c", script, exported[0]], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False False\n", "")
    assert {path.suffix for path in exported[0].rglob("*.*")} == {".json", ".yaml", ".parquet", ".safetensors"}
