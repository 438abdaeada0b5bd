"""Files, folders, partitions and text formats."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from tests.helpers import QUICK, cycle, ids_of, labelled, shell, stored, total_rows, write

ROWS = demo_rows(1500).append_column("user_id", cycle([2**64 - 1, 2**64 - 2, None], 1500, pa.uint64()))


def assert_same(dataset, reference):
    assert dataset.schema.fingerprint == reference.schema.fingerprint
    columns = ["label", *(f"field/{name}" for name in reference.schema.fields)]
    assert stored(dataset, "train", *columns).equals(stored(reference, "train", *columns))


def save_text(path, delimiter=",", before="", after="", encoding="utf-8", change=lambda value: value, **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(before)
        rows = [[change(value) for value in row.values()] for row in ROWS.to_pylist()]
        csv.writer(file, delimiter=delimiter, **dialect).writerows([ROWS.column_names, *rows])
        file.write(after)
    return path


@pytest.fixture(scope="module")
def reference(prepared, tmp_path_factory):
    return prepared(write(tmp_path_factory.mktemp("clean") / "rows.parquet", ROWS))


@pytest.mark.parametrize(
    ("saved", "overrides"),
    [
        ({}, []),
        ({"delimiter": "\t", "lineterminator": "\n"}, []),
        ({"delimiter": ";", "encoding": "utf-8-sig"}, []),
        ({"quoting": csv.QUOTE_ALL}, []),
        ({"before": "Clicks, exported\r\n\r\n"}, []),
        ({"before": "Clicks" + "," * 13 + "\n", "lineterminator": "\r\n"}, []),
        ({"lineterminator": ",\n"}, []),
        ({"after": "," * 13 + "\r\n\r\n"}, []),
        ({"after": "   \r\n"}, []),
        ({"change": lambda value: value if value is None else f" {value} "}, []),
        ({"encoding": "utf-16"}, ["data.text.encoding=utf-16"]),
        ({"delimiter": ";", "change": lambda v: str(v).replace(".", ",") if v else v}, ["data.text.decimal=,"]),
    ],
)
def test_text_as_people_save_it_equals_parquet(prepared, reference, tmp_path, saved, overrides):
    assert_same(prepared(save_text(tmp_path / "rows [1].csv", **saved), *overrides), reference)


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.tsv.bz2", "rows.jsonl", "rows.json.zst"])
def test_compressed_text_and_json_lines_equal_parquet(prepared, reference, tmp_path, name):
    lines = "".join(json.dumps(row) + "\n" for row in ROWS.to_pylist()).encode()
    with pa.output_stream(str(tmp_path / name)) as stream:
        stream.write(lines if ".json" in name else save_text(tmp_path / "plain").read_bytes())
    assert_same(prepared(tmp_path / name), reference)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"delimiter": ";", "change": lambda v: str(v).replace(".", ",") if v else v}, "'price'.*data.text.decimal"),
        ({"encoding": "utf-16"}, "data.text.encoding"),
        ({"after": "1,2\r\n"}, "rows.csv"),
    ],
)
def test_ambiguous_text_is_refused_with_its_cause(prepared, tmp_path, saved, message):
    with pytest.raises(FieldcutError, match=message):
        prepared(save_text(tmp_path / "rows.csv", **saved))


def test_folders_globs_and_partitions(prepared, tmp_path):
    for index, country in enumerate(["de", "new%20zealand", "__HIVE_DEFAULT_PARTITION__"]):
        write(tmp_path / f"country={country}/part-{index}.parquet", labelled(500))
    write(tmp_path / "_temporary/part.parquet", labelled(500))
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README").write_text("about")
    dataset = prepared(tmp_path)
    assert total_rows(dataset) == 1500
    assert sorted(ids_of(dataset.schema, "country", ["de", "new zealand", None])) == [0, 2, 3]
    assert total_rows(prepared(tmp_path / "**/part-[01].parquet")) == 1000
    assert total_rows(prepared(tmp_path / "country=d*")) == 500


def test_drifting_types_are_widened(prepared, tmp_path):
    write(
        tmp_path / "a.parquet",
        labelled(item_id=cycle([1, 2], kind=pa.int8()), amount=cycle([1, 2, 3]), tag=pa.nulls(2000)),
    )
    drifted = labelled(tag=cycle(["x"]), amount=cycle([0.5, 9.5]), item_id=cycle([2, 2**63 + 1], kind=pa.uint64()))
    write(tmp_path / "b.parquet", dict(reversed(drifted.items())))
    schema = prepared(tmp_path).schema
    assert schema.fields["amount"].knots == [0.5, 1, 2, 3, 9.5]
    assert sorted(schema.vocabularies["t_item_id"].entries["value"].to_pylist()) == ["1", "2", str(2**63 + 1)]
    assert ids_of(schema, "tag", ["x"]) == [2]


@pytest.mark.parametrize(
    ("second", "message", "cure"),
    [
        ({}, r"b\.parquet lacks the column 'x'", "data.fields.x.optional=true"),
        (
            {"x": cycle(["one"])},
            r"'x' is int64 in .*a\.parquet but string in .*b\.parquet",
            "data.fields.x.kind=categorical",
        ),
    ],
)
def test_other_drift_names_the_file_the_column_and_the_cure(prepared, tmp_path, second, message, cure):
    write(tmp_path / "a.parquet", labelled(x=cycle([1, 2])))
    write(tmp_path / "b.parquet", labelled(**second))
    with pytest.raises(FieldcutError, match=message):
        prepared(tmp_path)
    assert total_rows(prepared(tmp_path, cure)) == 4000


def test_broken_and_misleading_inputs_are_named(prepared, tmp_path):
    whole = write(tmp_path / "cut/part.parquet", labelled())
    whole.write_bytes(whole.read_bytes()[:-20])
    write(tmp_path / "delta/_delta_log/0.checkpoint.parquet", labelled())
    (tmp_path / "empty").mkdir()
    for name, message in {
        "cut": "Cannot read .*part.parquet",
        "delta": "Delta",
        "empty": "holds no",
        "no": "not exist",
    }.items():
        with pytest.raises(FieldcutError, match=message):
            prepared(tmp_path / name)


@pytest.mark.parametrize(
    ("preset", "path", "rows", "fields", "split"),
    [
        ("criteo", "criteo/train.txt", 500, 39, "at random"),
        ("criteo", "criteo/train_with_header.csv", 300, 39, "at random"),
        ("avazu", "avazu/train.csv", 500, 22, ""),
        ("movielens_1m", "ml-1m", 452, 8, "by time (Timestamp)"),
        ("amazon", "amazon/ratings_Beauty.csv", 399, 3, "by time (unixReviewTime)"),
        ("amazon", "amazon/reviews_Beauty_5.json", 399, 3, "by time (unixReviewTime)"),
    ],
)
def test_publishers_files(prepared, shared, preset, path, rows, fields, split):
    dataset = prepared(shared / "raw-samples" / path, f"data={preset}")
    assert (total_rows(dataset), len(dataset.schema.fields)) == (rows, fields)
    assert dataset.split.startswith(split)


def test_a_publishers_test_file_has_no_label_and_is_scored(run, shared, tmp_path):
    folder = shared / "raw-samples/criteo"
    run("train", "data=criteo", f"data.path={folder / 'train.txt'}", *QUICK, out=tmp_path / "run")
    run("predict", model_dir=tmp_path / "run/model", input=folder / "test.txt", output=tmp_path / "scores.parquet")
    assert pq.read_metadata(tmp_path / "scores.parquet").num_rows == 200


@pytest.mark.slow
def test_training_on_prepared_data_needs_neither_the_raw_files_nor_the_cache(run, tmp_path):
    path = save_text(tmp_path / "rows.csv")
    run("prepare", f"data.path={path}", cache=tmp_path / "cache", out=tmp_path / "prepared")
    expected = run("train", f"data.path={path}", *QUICK, out=tmp_path / "raw")
    shell("fieldcut", "cache", "clear", f"cache={tmp_path / 'cache'}")
    path.unlink()
    shell("fieldcut", "train", "data.path=prepared", *QUICK, "device=cpu", "out=run", cwd=tmp_path)
    assert json.loads((tmp_path / "run/result.json").read_text())["test"] == pytest.approx(expected["test"], abs=1e-3)
