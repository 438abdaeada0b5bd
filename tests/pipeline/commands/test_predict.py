import json
import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from tests.helpers import QUICK, model_id, scores_in, shell, write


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
    for output, message in ((clicks, "both the input"), (own, "not hold fieldcut"), (own.parent, "not hold fieldcut")):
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
    assert "Kept 2 finished parts of 4" in capsys.readouterr().out and len(scores_in(tmp_path / "scores")) == 12_000


@pytest.mark.parametrize("sharded", ["true", "false"])
def test_three_workers_give_the_scores_of_one(run, model, days, tmp_path, sharded):
    keys = [f"model_dir={model}", f"input={days}", f"sharded={sharded}", "device=cpu"]
    run("predict", *keys, output=tmp_path / "one")
    shell("fieldcut", "predict", *keys, "workers=3", f"output={tmp_path}/three")
    assert scores_in(tmp_path / "three") == pytest.approx(scores_in(tmp_path / "one"), abs=1e-6)
