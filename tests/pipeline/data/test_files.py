"""Every file of an input is read, or is named."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.data.sources import part
from tests.helpers import QUICK, ids_of, labelled, total_rows, write


def test_a_file_is_read_whatever_its_name(prepared, tmp_path):
    names = ["a.csv.1", "clicks.2024-01-02", "000000_0", "licence_plates.csv", "readme_clicks.tsv", "x.inter"]
    for seed, name in enumerate(names):
        pyarrow.csv.write_csv(pa.table(labelled(200, seed)), tmp_path / name)
    write(tmp_path / "data.bin", labelled(200, 9))
    assert total_rows(prepared(tmp_path)) == 1400


def test_files_that_are_not_read_are_named(prepared, tmp_path, capsys):
    write(tmp_path / "a.parquet", labelled())
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "part-1.csv").touch()
    assert total_rows(prepared(tmp_path)) == 2000
    printed = capsys.readouterr().out
    assert "README.md" in printed and "part-1.csv" in printed


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("b.parquet", lambda path: path.touch()),
        ("notes.txt", lambda path: path.write_text("to do\nmore\n")),
        ("b.orc", lambda path: path.write_bytes(b"ORC\xff\x00\x81")),
        ("gone.parquet", lambda path: path.symlink_to("nowhere")),
    ],
)
def test_any_other_file_is_refused_by_name_and_a_pattern_leaves_it_out(prepared, tmp_path, name, make):
    write(tmp_path / "a.parquet", labelled())
    make(tmp_path / name)
    with pytest.raises(FieldcutError, match=name):
        prepared(tmp_path)
    assert total_rows(prepared(tmp_path, "data.pattern=a.*")) == 2000


def test_a_pattern_picks_any_file_and_must_match(prepared, tmp_path):
    for name, rows in (("_hidden.x", 300), ("deep/er/b.y", 500), ("c.y", 700)):
        write(tmp_path / name, labelled(rows, rows))
    found = [total_rows(prepared(tmp_path, f"data.pattern={each}")) for each in ("_*", "deep/*", "*.y", "no*|c*|*")]
    assert found == [300, 500, 1200, 700]
    with pytest.raises(FieldcutError, match=r"no file that data.pattern=\*.z matches"):
        prepared(tmp_path, "data.pattern=*.z")


def test_run_folders_and_the_cache_within_the_input_are_not_input(run, tmp_path):
    write(tmp_path / "rows.parquet", labelled())
    keys = [f"data.path={tmp_path}", f"cache={tmp_path}/cache", *QUICK]
    results = [run("train", *keys, out=tmp_path / "runs" / name) for name in ("a", "a", "b")]
    results.append(run("train", *keys, f"data.path={tmp_path}/runs/../**/*.parquet", out=tmp_path / "runs/c"))
    assert [sum(result["data"]["rows"].values()) for result in results] == [2000] * 4


def test_a_run_knows_its_input_by_the_rows(run, tmp_path):
    path, keys = (
        write(tmp_path / "rows.parquet", labelled()),
        {"data.path": tmp_path / "rows.parquet", "out": tmp_path / "run"},
    )
    first = run("train", *QUICK, **keys)
    path.chmod(0o600)
    os.utime(path)
    assert run("train", *QUICK, **keys) == first
    changed, before = labelled(), path.stat()
    changed["label"][[0, 5]] = changed["label"][[5, 0]]
    assert not np.array_equal(changed["label"], labelled()["label"])
    os.utime(write(path, changed), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(FieldcutError, match="The input has changed"):
        run("train", *QUICK, **keys)


def test_a_file_that_is_replaced_while_it_is_read_stops_the_job(prepared, tmp_path, monkeypatch):
    path, read = write(tmp_path / "rows.parquet", labelled()), part.Part.read

    def replacing(*arguments):
        write(tmp_path / ".new", labelled(2001, 1)).replace(path)
        return read(*arguments)

    monkeypatch.setattr(part.Part, "read", replacing)
    with pytest.raises(FieldcutError, match=r"rows\.parquet changed while the job read it"):
        prepared(path)


@pytest.mark.parametrize(
    ("side", "join", "message"),
    [
        ("site,cat\na,1\n", "{file: sitez.csv, key: site}", "sitez.csv, which does not exist"),
        ("Site,cat\na,1\n", "{file: sites.csv, key: Site}", "no column 'Site'.*Did you mean 'site'"),
        ("site,cat\nx,1\n", "{file: sites.csv, key: site}", "No 'site' of the data is in"),
        ("site,cat\na,1\nB,2\n", "{file: sites.csv, key: site}", "'b' of 'site' differs .* only in case"),
        ("site,label\na,1\n", "{file: sites.csv, key: site}", "'label' is a column of both"),
    ],
)
def test_a_join_that_would_do_nothing_or_nearly_matches_is_refused(prepared, tmp_path, side, join, message):
    (tmp_path / "sites.csv").write_text(side)
    with pytest.raises(FieldcutError, match=message):
        prepared(write(tmp_path / "rows.parquet", labelled()), f"data.joins=[{join}]")


def test_a_side_table_in_the_input_folder_joins_on_a_partition(prepared, tmp_path):
    for seed, shop in enumerate("xyz"):
        write(tmp_path / f"shop={shop}/rows.parquet", labelled(500, seed))
    (tmp_path / "shops.csv").write_text("shop,city\nx,Rome\ny,Oslo\n")
    dataset = prepared(tmp_path, "data.joins=[{file: shops.csv, key: shop}]")
    assert sorted(ids_of(dataset.schema, "city", ["Rome", "Oslo"])) == [2, 3]
    assert (total_rows(dataset), dataset.profile["city"].null_share) == (1500, pytest.approx(1 / 3, abs=0.05))
