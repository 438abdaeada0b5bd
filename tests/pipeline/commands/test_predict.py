import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from tests.helpers import QUICK, scores_in, write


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


def test_a_users_file_is_never_replaced(run, model, clicks):
    with pytest.raises(FieldcutError, match="does not hold fieldcut scores"):
        run("predict", model_dir=model, input=clicks, output=clicks)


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
