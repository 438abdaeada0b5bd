"""No command removes or replaces a file that the same job did not write."""

import contextlib
import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.base import ownership
from fieldcut.pipeline.runtime import stopping
from tests.helpers import QUICK, ROOT, SMALL_SEQUENCE, contents, labelled, scores_in, write

NAMES = [
    "a.parquet",
    "_SUCCESS",
    ".hidden",
    "day=1/x.parquet",
    "day=9/notes.txt",
    "json/tables.json",
    "json/mine",
    "columns.txt",
    "export.json",
    "part-000000-0123456789ab.parquet",
    "../.out.unfinished/parts/mine.txt",
]


@pytest.fixture(scope="module")
def made(run, log, tmp_path_factory):
    """Two click models, a next-item model, and two days of rows."""
    folder = tmp_path_factory.mktemp("made")
    for day in (1, 2):
        write(folder / f"days/day={day}/rows.parquet", labelled(300, day))
        run("train", f"data.path={folder}/days/day={day}", *QUICK, out=folder / f"run{day}")
    run("manas", f"data.path={log}", *SMALL_SEQUENCE, "train.epochs=1", "model=and_chain", out=folder / "next")
    return folder


@pytest.fixture
def jobs(run, made, log):
    def predict(output, rows="days", model=1):
        run("predict", model_dir=made / f"run{model}/model", input=made / rows, output=output)

    return {
        "predict": predict,
        "predict one day": lambda output: predict(output, "days/day=1"),
        "recommend": lambda output: run("recommend", model_dir=made / "next/model", input=log, output=output, k=1),
        "export": lambda output, model=1, formats="json,columns": run(
            "export", model_dir=made / f"run{model}/model", output=output, formats=formats
        ),
    }


@pytest.mark.parametrize("seed", range(25))
def test_any_output_path_leaves_foreign_files_alone(jobs, tmp_path, seed):
    random, output = np.random.default_rng(seed), tmp_path / ("out.parquet" if seed % 5 == 0 else "out")
    job = jobs[random.choice(list(jobs))]
    if seed % 2:
        job(output)
    own = [path for path in tmp_path.rglob("*") if path.is_file()]
    places = [output / name for name in random.choice(NAMES, 2)] + (
        [own[random.integers(len(own))]] if own else [output]
    )
    foreign = {}
    for place in random.permutation(places)[: random.integers(1, 3)]:
        with contextlib.suppress(OSError):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(content := random.bytes(20))
            foreign[place] = content
    with contextlib.suppress(FieldcutError):
        job(output)
    assert {place: place.read_bytes() for place in foreign} == foreign


@pytest.mark.parametrize("name", ["out", "out.parquet"])
@pytest.mark.parametrize("command", ["predict", "predict one day", "recommend", "export"])
def test_a_job_replaces_its_own_output_and_no_other_commands(jobs, tmp_path, command, name):
    for _ in range(2):
        jobs[command](tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(FieldcutError, match="Choose a"):
        jobs["recommend" if command != "recommend" else "predict"](tmp_path / name)
    assert contents(tmp_path) == before and [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.append_column("notes", rows["score"]),
        lambda rows: rows.set_column(0, "score", [rows["score"].to_numpy() / 2]),
        lambda rows: rows[:10],
    ],
)
def test_scores_that_a_user_changed_or_copied_are_theirs(jobs, tmp_path, change):
    jobs["predict one day"](path := tmp_path / "scores.parquet")
    shutil.copy(path, tmp_path / "backup.parquet")
    pq.write_table(change(pq.read_table(path)), path)
    for output in (path, tmp_path / "backup.parquet", tmp_path):
        with pytest.raises(FieldcutError, match="is in the way"):
            jobs["predict one day"](output)


def test_a_new_partition_is_added_beside_the_old_ones(jobs, tmp_path):
    output = tmp_path / "daily"
    jobs["predict"](output, "days/day=1*")
    first = contents(output / "day=1")
    for model in (1, 2):
        jobs["predict"](output, "days/day=2*", model)
    assert contents(output / "day=1") == first and len(scores_in(output)) == 600
    assert sorted(json.loads((output / "_SUCCESS").read_text())["parts"]) == sorted(
        set(contents(output)) - {"_SUCCESS"}
    )
    jobs["predict"](output, "days", 2)
    assert contents(output / "day=1") != first and len(scores_in(output)) == 600


def test_the_scores_of_another_input_stay(jobs, tmp_path):
    jobs["predict"](tmp_path / "out", "days/day=1")
    for rows in ("days/day=2", "days"):
        with pytest.raises(FieldcutError, match="the results for another input"):
            jobs["predict"](tmp_path / "out", rows)


def test_a_file_that_appears_while_the_job_runs_stays(jobs, tmp_path, monkeypatch):
    sealed, output = ownership.sealed_parquet, tmp_path / "scores.parquet"
    monkeypatch.setattr(
        ownership, "sealed_parquet", lambda *arguments: (output.write_text("mine"), sealed(*arguments))[1]
    )
    with pytest.raises(FieldcutError, match="is in the way"):
        jobs["predict one day"](output)
    assert output.read_text() == "mine"


def test_an_export_keeps_other_formats_and_the_users_files(jobs, tmp_path):
    jobs["export"](tmp_path)
    (tmp_path / "json/notes.txt").write_text("mine")
    before = contents(tmp_path / "json")
    jobs["export"](tmp_path, formats="columns")
    assert contents(tmp_path / "json") == before
    with pytest.raises(FieldcutError, match="is of another model"):
        jobs["export"](tmp_path, 2, "columns")
    jobs["export"](tmp_path, 2)
    assert contents(tmp_path / "json") != before and (tmp_path / "json/notes.txt").read_text() == "mine"


def test_a_run_folder_keeps_what_a_user_put_there(run, made, tmp_path, monkeypatch):
    keys = ["train", f"data.path={made}/days", *QUICK]
    with monkeypatch.context() as patch, pytest.raises(stopping.Stopped):
        patch.setattr(stopping, "requested", lambda: True)
        run(*keys, out=tmp_path)
    (stage,) = (tmp_path / "checkpoints").iterdir()
    mine = [tmp_path / "checkpoints/best.pt", stage / "notes.txt", tmp_path / "fields.yaml"]
    for path in mine:
        path.write_text("mine")
    run(*keys, out=tmp_path)
    assert [path.read_text() for path in mine] == ["mine"] * 3 and len(contents(tmp_path / "checkpoints")) == 2


def test_only_the_owner_module_deletes():
    deleting = {
        path.name
        for path in (ROOT / "pipeline").rglob("*.py")
        if re.search(r"\.delete\b|rmtree|unlink", path.read_text())
    }
    assert deleting == {"ownership.py", "storage.py", "locks.py", "cache.py"}


@pytest.mark.parametrize(
    ("command", "name"), [("predict one day", "out.parquet"), ("predict", "out"), ("export", "out")]
)
def test_a_backup_under_the_same_name_is_the_users(jobs, tmp_path, command, name):
    jobs[command](tmp_path / "live" / name)
    shutil.copytree(tmp_path / "live", tmp_path / "backup")
    with pytest.raises(FieldcutError, match="is in the way"):
        jobs[command](tmp_path / "backup" / name)


def test_scores_go_through_a_link(jobs, tmp_path):
    (tmp_path / "latest.parquet").symlink_to("real.parquet")
    jobs["predict one day"](tmp_path / "latest.parquet")
    assert (tmp_path / "latest.parquet").is_symlink() and len(scores_in(tmp_path / "real.parquet")) == 300


def test_a_partition_that_was_emptied_loses_its_scores(jobs, made, tmp_path):
    days = shutil.copytree(made / "days", tmp_path / "days")
    jobs["predict"](tmp_path / "out", days)
    write(days / "day=2/rows.parquet", pq.read_table(days / "day=1/rows.parquet", partitioning=None)[:0])
    jobs["predict"](tmp_path / "out", days)
    assert len(scores_in(tmp_path / "out")) == 300


def test_earlier_scores_among_the_input_are_not_scored(jobs, made, tmp_path):
    rows = shutil.copytree(made / "days/day=1", tmp_path / "rows")
    jobs["predict"](rows / "first.parquet", rows)
    with pytest.raises(FieldcutError, match=r"first\.parquet is an earlier output"):
        jobs["predict"](rows / "second.parquet", rows)
