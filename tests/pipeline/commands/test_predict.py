import csv
import datetime
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.serving.scorer import Scorer
from tests.helpers import QUICK, model_id, scores_in, shell, slow, write


@pytest.fixture(scope="module")
def model(run, clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run("train", f"data.path={clicks}", *QUICK, out=folder)
    return folder / "model"


def test_scores_keep_the_input_order_in_any_format(run, model, clicks, tmp_path):
    rows = pq.read_table(clicks)
    order = np.random.default_rng(0).permutation(len(rows))
    write(tmp_path / "parts/2.parquet", rows.take(order[:5000]), row_group_size=999)
    pyarrow.csv.write_csv(rows.take(order[5000:]), tmp_path / "parts/10.csv")
    run("predict", model_dir=model, input=clicks, output=tmp_path / "plain.parquet")
    run("predict", model_dir=model, input=tmp_path / "parts", output=tmp_path / "mixed.parquet", keep="ad,position")
    assert scores_in(tmp_path / "mixed.parquet") == pytest.approx(
        scores_in(tmp_path / "plain.parquet")[order], abs=1e-6
    )
    assert pq.read_table(tmp_path / "mixed.parquet", columns=["ad", "position"]) == rows.select(
        ["ad", "position"]
    ).take(order)


def test_no_rows_give_no_scores(run, model, clicks, tmp_path):
    run(
        "predict",
        model_dir=model,
        input=write(tmp_path / "none.parquet", pq.read_table(clicks)[:0]),
        output=tmp_path / "s",
    )
    assert len(scores_in(tmp_path / "s")) == 0


def test_a_failure_names_its_cause_and_keeps_the_earlier_scores(run, model, clicks, tmp_path):
    rows, output = pq.read_table(clicks), tmp_path / "out/scores.parquet"
    run("predict", model_dir=model, input=clicks, output=output)
    lacking = rows.drop_columns("price")
    for bad, message in ((lacking, "no column 'price'"), (lacking.append_column("price", rows["ad"]), "not a number")):
        with pytest.raises(FieldcutError, match=message):
            run("predict", model_dir=model, input=write(tmp_path / "bad.parquet", bad), output=output)
    assert list(output.parent.iterdir()) == [output] and len(scores_in(output)) == len(rows)


def test_a_users_file_is_never_replaced(run, model, clicks, tmp_path):
    own = write(tmp_path / "folder/own.parquet", {"score": [1.0]})
    for output, message in ((clicks, "both the input"), (own, "is in the way"), (own.parent, "is in the way")):
        with pytest.raises(FieldcutError, match=message):
            run("predict", model_dir=model, input=clicks, output=output)
    assert [path.name for path in tmp_path.rglob("*")] == ["folder", "own.parquet"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dense.safetensors", b"cut", "Copy the model folder again"),
        ("model.json", b'{"format_version": 99}', "Upgrade fieldcut"),
        ("vocabularies/t_ad.parquet", b"", "Cannot read the vocabulary"),
    ],
)
def test_a_damaged_model_is_named(run, model, clicks, tmp_path, file, content, message):
    (shutil.copytree(model, tmp_path / "model") / file).write_bytes(content)
    with pytest.raises(FieldcutError, match=message):
        run("predict", model_dir=tmp_path / "model", input=clicks, output=tmp_path / "scores.parquet")


@pytest.fixture
def days(clicks, tmp_path):
    """Partitions with parts of unequal size. The last day's rows are sound, but their ads are new."""
    rows = pq.read_table(clicks)
    for name, start, stop in (("1/a", 0, 7), ("1/b", 7, 6000), ("2/a", 6000, 9000)):
        write(tmp_path / f"in/day={name}.parquet", rows[start:stop])
    write(tmp_path / "in/day=3/a.parquet", rows[9000:].set_column(1, "ad", [["new"] * 3000]))
    return tmp_path / "in"


def test_output_keeps_partitions_names_its_model_and_reports_drift(run, model, days, tmp_path, capsys):
    for _ in range(2):
        run("predict", model_dir=model, input=days, output=tmp_path / "scores", keep="day,ad")
    scored, summary = pq.read_table(tmp_path / "scores"), json.loads((tmp_path / "scores/_SUCCESS").read_text())
    assert scored.select(["day", "ad"]) == pq.read_table(days, columns=["day", "ad"])
    stored = pq.read_schema(tmp_path / "scores" / summary["parts"][0]).metadata[b"fieldcut.model"].decode()
    assert stored == summary["model"] == model_id(model.parent)
    assert summary["drift"] == [{"field": "ad", "kind": "unseen", "expected": 0, "found": 0.25}]
    assert "25% of 'ad' is unseen" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "scores"]


def test_a_jump_in_nulls_is_reported(run, model, clicks, tmp_path, capsys):
    rows = pq.read_table(clicks)
    rows = rows.set_column(6, "price", [[None if row % 2 else 3.0 for row in range(len(rows))]])
    run("predict", model_dir=model, input=write(tmp_path / "rows.parquet", rows), output=tmp_path / "s.parquet")
    assert [line for line in capsys.readouterr().out.splitlines() if "Warning" in line] == [
        "Warning: 50% of 'price' is null, against 0% in training."
    ]


def test_a_corrupt_part_leaves_no_output_and_the_finished_parts_are_kept(run, model, days, tmp_path, capsys):
    keys, damaged = {"model_dir": model, "input": days, "output": tmp_path / "scores"}, days / "day=2/a.parquet"
    sound = damaged.read_bytes()
    damaged.write_bytes(sound[:4] + bytes(2000) + sound[2004:])
    with pytest.raises(FieldcutError, match=r"Cannot read .*day=2/a\.parquet"):
        run("predict", **keys)
    assert not (tmp_path / "scores").exists()
    damaged.write_bytes(sound)
    run("predict", **keys)
    assert "Kept 1 finished parts of 3" in capsys.readouterr().out and len(scores_in(tmp_path / "scores")) == 12_000


@pytest.mark.parametrize("sharded", ["true", slow("false")])
@pytest.mark.slow
def test_three_workers_give_the_scores_of_one(run, model, days, tmp_path, sharded):
    keys = [f"model_dir={model}", f"input={days}", f"sharded={sharded}", "device=cpu"]
    run("predict", *keys, output=tmp_path / "one")
    shell("fieldcut", "predict", *keys, "workers=3", f"output={tmp_path}/three")
    assert scores_in(tmp_path / "three") == pytest.approx(scores_in(tmp_path / "one"), abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_same_rows_get_the_same_scores_from_every_format_and_from_python(run, tmp_path, seed):
    random = np.random.default_rng(seed)
    kinds = {
        "code": ["007", "7", "1e3", "A5", " x", "10-01-02", "550E8400-E29B-41D4-A716-446655440000", 'a,"b"\nc'],
        "big_id": [2**63 - 1, 2**63 - 2, 5],
        "flag": [True, False],
        "count": list(range(0, 4000, 7)),
        "price": [0.1, 2.5, 1e-7, 3e12],
        "tags": [["a b", "c,d"], [], ["it's"], ["c,d"]],
        "vector": [[0.5, -1.25], [2.0, 0.125]],
        "seen": [datetime.datetime(2024, 1, 3, 5), datetime.datetime(9999, 12, 31, 23, 59, 59)],
    }
    rows = [
        {"label": int(random.integers(2))}
        | {name: [*values, None][random.integers(len(values) + 1)] for name, values in kinds.items()}
        for _ in range(600)
    ]
    write(tmp_path / "rows.parquet", pa.Table.from_pylist(rows))
    write(
        tmp_path / "spark.parquet", pa.Table.from_pylist(rows), use_deprecated_int96_timestamps=True, store_schema=False
    )
    sparse = [{name: value for name, value in row.items() if value is not None} for row in rows]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in sparse))
    with (tmp_path / "rows.tsv").open("w", newline="") as file:
        cells = (["\\N" if value is None else value for value in row.values()] for row in rows)
        csv.writer(file, delimiter="\t").writerows([rows[0], *cells])
    names = ["rows.parquet", "spark.parquet", "rows.jsonl", "rows.tsv"]
    run("train", f"data.path={tmp_path / names[seed]}", "data.split=random", *QUICK, out=tmp_path / "run")
    scorer = Scorer(tmp_path / "run/model")
    expected = scorer.score(rows)
    assert sorted(scorer.columns) == sorted(kinds) and scorer.score(sparse) == pytest.approx(expected, abs=1e-6)
    for name in names:
        run(
            "predict",
            model_dir=tmp_path / "run/model",
            input=tmp_path / name,
            output=tmp_path / "s.parquet",
            keep="code",
        )
        assert scores_in(tmp_path / "s.parquet") == pytest.approx(expected, abs=1e-6)
        assert [
            code for code in pq.read_table(tmp_path / "s.parquet")["code"].to_pylist() if code not in (None, "\\N")
        ] == [row["code"] for row in sparse if "code" in row]


def test_a_misspelled_key_is_named_in_any_row(model, clicks):
    first, second = pq.read_table(clicks)[:2].to_pylist()
    second["prise"] = second.pop("price")
    with pytest.raises(FieldcutError, match=r"no column 'price'.*Did you mean 'prise'"):
        Scorer(model).score([first, second])
    with pytest.raises(FieldcutError, match="A row has no column"):
        Scorer(model).score([first, {"other": 1}])


def test_any_name_of_a_column_or_a_table_works(run, tmp_path):
    names = ["${oc.env:HOME}", "a.b", "a", "x@items", "${", "a/b é", "label"]
    random = np.random.default_rng(0)
    path = write(tmp_path / "rows.parquet", {name: random.integers(2, size=900) for name in ["${y}", *names]})
    tables = [
        {"name": table, "num_embeddings": 2, "embedding_dim": 4, "feature_names": [name]}
        for table, name in zip(["items", "a.b", "../up", "training", "keys", "é", "7"], names, strict=True)
    ]
    (tmp_path / "tables.json").write_text(json.dumps({"tables": tables}))
    for out, keys in (("own", [f"tables={tmp_path / 'tables.json'}", "model=deepfm"]), ("inferred", [])):
        run(
            "select",
            f"data.path={path}",
            "data.label=${y}",
            "budget.fields=6",
            "budget.keep=[${oc.env:HOME},a]",
            "verdict.seeds=1",
            *QUICK,
            *keys,
            out=tmp_path / out,
        )
        run("export", model_dir=tmp_path / out / "model", input=path, output=tmp_path / f"{out}-export", formats="int8")
        run(
            "predict",
            model_dir=tmp_path / f"{out}-export/int8",
            input=path,
            output=tmp_path / "s.parquet",
            keep="${oc.env:HOME},${",
        )
        assert pq.read_schema(tmp_path / "s.parquet").names == ["${oc.env:HOME}", "${", "score"]


def test_a_kept_column_is_wide_enough_for_every_part(run, model, clicks, tmp_path):
    rows = pq.read_table(clicks)[:1]
    for name, value, kind in (("a", 1, pa.int32()), ("b", 2**40, pa.int64())):
        write(tmp_path / f"in/{name}.parquet", rows.append_column("n", pa.array([value], kind)))
    run("predict", model_dir=model, input=tmp_path / "in", output=tmp_path / "s.parquet", keep="n")
    assert pq.read_table(tmp_path / "s.parquet")["n"].to_pylist() == [1, 2**40]
