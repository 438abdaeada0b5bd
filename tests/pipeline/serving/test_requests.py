"""One request, and the ONNX model that takes raw columns: each against `predict`, on every kind of field."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.data.fields.encode import encode_field
from fieldcut.pipeline.data.fields.schema import Field, Schema, Table
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, Vocabulary, plain_spelling
from fieldcut.pipeline.data.sources.values import as_text, python_column
from fieldcut.pipeline.serving import known_ids, onnx_model, scorer
from fieldcut.pipeline.serving.scorer import Scorer
from tests.helpers import QUICK, scores_in, shell, write

WORDS = ["a", "b", "007", "12", "true", "x y", "é", "3f2504e0-4f89-11d3-9a0c-0305e82c3301", "NA"]
ODD = [
    None,
    "",
    " a",
    "7",
    "12.0",
    "TRUE",
    "1",
    "\\N",
    "null",
    "None",
    "?",
    "new",
    "É",
    "3F2504E04F8911D39A0C0305E82C3301",
    "0012",
    "nan",
]
ALONE = """
import json, sys, numpy as np, onnxruntime
session, row = onnxruntime.InferenceSession(sys.argv[1]), json.loads(sys.argv[2])
kinds = {"tensor(string)": object, "tensor(double)": np.float64}
print(session.run(None, {own.name: np.array([row[own.name]], kinds[own.type]) for own in session.get_inputs()})[0][0])
assert not {"torch", "fieldcut"} & sys.modules.keys()
"""


def rows_of(count, seed, odd=0.0):
    """That share of the values is null, unseen, or spelled otherwise."""
    random = np.random.default_rng(seed)

    def mixed(usual, others):
        return [others[random.integers(len(others))] if random.random() < odd else value for value in usual]

    def ids(size):
        return (size * random.random(count) ** 2).astype(int).tolist()

    tags = [[WORDS[item] for item in random.integers(9, size=random.integers(6))] for _ in range(count)]
    columns = {
        "word": mixed([WORDS[own] for own in ids(9)], ODD),
        "item_id": mixed(ids(40), [None, 10**15, -3]),
        "views": mixed(ids(400), [None, 401, -5, 2**60]),
        "floor": mixed([str(own) if own else "ground" for own in ids(300)], [None, "roof", "301", "2.5", "n/a"]),
        "price": mixed(random.lognormal(2, 2, count).tolist(), [None, np.nan, -1e9, 1e300, np.inf, 0.0]),
        "seen_at": mixed(random.integers(10**9, 2 * 10**9, count).tolist(), [None]),
        "tags": mixed(tags, [None, ["new", "a"], ["a", None]]),
        "taste": mixed([{f"k{own}": 0.5 + own, "z": 0.25} for own in ids(9)], [{"new": 2.5}]),
        "place": mixed(random.normal(size=(count, 2)).tolist(), [None, [1e6, np.nan]]),
    }
    columns["taste"] = pa.array([list(own.items()) for own in columns["taste"]], pa.map_(pa.string(), pa.float64()))
    return pa.table(columns | {"label": random.integers(2, size=count)})


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    keys = [
        f"data.path={write(folder / 'rows.parquet', rows_of(3000, 0))}",
        "data.split=random",
        "data.fields.tags.max_length=3",
    ]
    result = run("train", *keys, *QUICK, "train.epochs=1", out=folder / "run")
    assert {own["kind"] for own in result["data"]["fields"].values()} == {
        "categorical",
        "numeric",
        "time",
        "multi",
        "vector",
    }
    assert all(Scorer(folder / "run/model").schema.table_of[name].knots for name in ("views", "floor"))
    return folder / "run/model"


@pytest.fixture(scope="module")
def odd(run, model):
    """Odd rows, and the scores of `predict`."""
    path = write(model.parent.parent / "odd.parquet", rows_of(300, 1, odd=0.4))
    run("predict", model_dir=model, input=path, output=path.with_name("scores.parquet"))
    return path, scores_in(path.with_name("scores.parquet"))


@pytest.mark.parametrize("remembered", [3, 2**17])
def test_requests_get_the_scores_of_predict_from_many_threads(model, odd, monkeypatch, remembered):
    monkeypatch.setattr(known_ids, "_LOADED", remembered)
    monkeypatch.setattr(known_ids, "_REMEMBERED", remembered)
    rows, own = pq.read_table(odd[0]), Scorer(model)
    with ThreadPoolExecutor(4) as pool:
        singly = np.concatenate(list(pool.map(own.score, ([row] for row in rows[:120].to_pylist()))))
    assert singly == pytest.approx(odd[1][:120], abs=1e-6)
    assert own.score(rows) == pytest.approx(odd[1], abs=1e-6)
    assert own.score(rows.to_pylist()) == pytest.approx(odd[1], abs=1e-6)


def test_values_of_other_python_types_score_as_they_do_in_bulk(model, odd, monkeypatch):
    usual, own = pq.read_table(odd[0])[:1].to_pylist()[0], Scorer(model)
    values = [1, True, 1.0, "1", 12, 12.0, 12.5, np.int64(7), np.float32(3), np.nan, b"a", 2**63, "1e3"]
    rows = [usual | {name: value} for name in ("word", "item_id", "floor") for value in values]
    rows += [usual | {name: value} for name in ("views", "price") for value in values if type(value) is not bytes]
    quick = [own.score([row])[0] for row in rows]
    monkeypatch.setattr(scorer, "_REQUEST_ROWS", 0)
    assert quick == pytest.approx([own.score([row])[0] for row in rows], abs=1e-6)


def test_pandas_categories_and_nulls_score_as_plain_columns_do(model, odd):
    rows, own = pq.read_table(odd[0]), Scorer(model)
    encoded = rows.set_column(0, "word", rows["word"].dictionary_encode())
    assert own.score(encoded) == pytest.approx(odd[1], abs=1e-6)
    usual = rows[:1].to_pylist()[0]
    nulls = [own.score([usual | {"word": null}])[0] for null in (None, np.nan, pd.NA, pd.NaT)]
    assert nulls == [nulls[0]] * 4


@pytest.mark.parametrize("loaded", [5, 2**17])
@pytest.mark.parametrize("ids", ["vocabulary", "hash"])
def test_a_value_gets_the_row_of_predict_whatever_came_before_it(monkeypatch, loaded, ids):
    monkeypatch.setattr(known_ids, "_LOADED", loaded)
    random = np.random.default_rng(0)
    parts = [
        "",
        "",
        "0",
        "00",
        "1",
        "7",
        ".0",
        ".5",
        '"',
        " ",
        "\u00a0",
        "\n",
        "é",
        "\u0667",
        "true",
        "False",
        "NA",
        "e5",
    ]
    parts += [WORDS[7], WORDS[7].upper(), WORDS[7].replace("-", ""), "2024-01-02T03:04:05", "2024-01-02 03:04:05", "Z"]
    texts = ["".join(random.choice(parts, random.integers(1, 4))) for _ in range(1500)]
    seen = as_text(pa.array([*texts[:300], "1", "true", "0.50"])).drop_null().unique()
    vocabulary = Vocabulary(pa.table({"value": seen, "count": np.ones(len(seen), np.int64)}))
    table = Table("t", FIRST_ID + len(seen), 4, ["word"], ids=ids)
    schema = Schema({"word": Field("categorical")}, [table], {"t": vocabulary} if ids == "vocabulary" else {})
    known = known_ids.KnownIds("word", schema)

    def in_bulk(values):
        return encode_field("word", schema, pa.table({"word": python_column(values)})).to_pylist()

    def in_requests(values):
        return [known.settle([value])[0] if known[value] == known_ids.PENDING else known[value] for value in values]

    plain = [text for text in texts if plain_spelling(text)]
    assert known.settle(plain) == in_bulk(plain)
    known.clear()
    assert in_requests(texts[::5]) == in_bulk(texts[::5])
    for value in (1, True, 1.0, 0, False, 0.5, Decimal("0.50"), 7, 7.0, None, float("nan")):
        assert in_requests([value]) == in_bulk([value])


def test_raw_onnx_stands_alone_and_gives_the_scores_of_predict(run, model, odd, tmp_path):
    rows = pq.read_table(odd[0])
    alike = write(tmp_path / "rows.parquet", rows.filter(~np.isin(rows["word"].to_pylist(), ["0012", ODD[-3]])))
    run("export", model_dir=model, input=alike, output=tmp_path / "export", formats="onnx_raw")
    assert json.loads((tmp_path / "export/export.json").read_text())["checks"]["onnx_raw"]["largest_gap"] < 1e-5
    row = {
        "word": "new",
        "item_id": "3",
        "views": np.nan,
        "floor": "17",
        "price": 4.5,
        "seen_at": 1.7e9,
        "place": [0.5, 1],
    }
    padded = {"tags": ["a", "new", "b", "12", ""], "taste": ["k1", ""], "taste.weights": [2.5, 0]}
    printed = shell(
        sys.executable, "-c", ALONE, tmp_path / "export/onnx_raw/model.onnx", json.dumps(row | padded)
    ).stdout
    expected = Scorer(model).score([row | {"tags": padded["tags"][:4], "taste": {"k1": 2.5}}])
    assert float(printed) == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.slow
def test_tables_too_large_for_one_file_lie_beside_both_forms(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_model, "_INLINE_BYTES", 0)
    rows = write(tmp_path / "rows.parquet", rows_of(50, 2))
    run("export", model_dir=model, input=rows, output=tmp_path / "export", formats="[onnx,onnx_raw]")
    checks = json.loads((tmp_path / "export/export.json").read_text())["checks"]
    for form in ("onnx", "onnx_raw"):
        assert (tmp_path / "export" / form / "model.onnx.data").stat().st_size > 0
        assert checks[form]["largest_gap"] < 1e-5


def test_a_hashed_field_is_refused_by_name(run, clicks, tmp_path):
    run("train", f"data.path={clicks}", *QUICK, "train.epochs=1", "data.fields.ad.buckets=50", out=tmp_path / "run")
    with pytest.raises(FieldcutError, match="'ad' is hashed"):
        run("export", model_dir=tmp_path / "run/model", input=clicks, output=tmp_path / "export", formats="onnx_raw")


@pytest.mark.slow
def test_an_export_that_scores_otherwise_is_not_written(run, model, odd, tmp_path):
    with pytest.raises(FieldcutError, match="spell its ids as training did"):
        run("export", model_dir=model, input=odd[0], output=tmp_path / "export", formats="onnx_raw")
    assert not (tmp_path / "export").exists()
