"""Input, run folders and output on a local S3 server."""

import json
import socket

import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from fieldcut import FieldcutError
from fieldcut.pipeline.base import locks, storage
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.runtime import stopping
from tests.helpers import QUICK, model_id

ROWS = demo_rows(3000).select(["label", "ad", "price", "browser"])


@pytest.fixture(scope="module")
def s3():
    """A function from a path to its URL, and the store, which holds two days of clicks."""
    server_module = pytest.importorskip("moto.server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = server_module.ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"

    def url(path):
        return f"s3://key:hidden-secret@bucket/{path}?{options}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setattr(locks, "BEAT_SECONDS", 0.1)
        store, _ = fs.FileSystem.from_uri(url(""))
        store.create_dir("bucket")
        pq.write_table(ROWS[:700], "bucket/clicks/shop=a/rows.parquet", filesystem=store)
        pq.write_table(ROWS[700:], "bucket/clicks/shop=b/rows.parquet", filesystem=store)
        yield url, store
    server.stop()


@pytest.mark.slow
def test_a_whole_job_and_its_scores_keep_no_key(run, s3, capsys):
    url, store = s3
    run("select", f"data.path={url('clicks')}", "train.epochs=1", "budget.fields=2", "verdict.seeds=1", out=url("run"))
    for _ in range(2):
        run("predict", model_dir=url("run/model"), input=url("clicks"), output=url("scores"))
    run("predict", model_dir=url("run/model"), input=url("clicks/shop=a/*.parquet"), output=url("a.parquet"))
    assert len(pq.read_table("bucket/a.parquet", filesystem=store)) == 700
    assert pq.read_table("bucket/scores", filesystem=store)["shop"].to_pylist() == ["a"] * 700 + ["b"] * 2300
    files = {info.path: Location(store, info.path).read_bytes() for info in Location(store, "bucket").files()}
    assert json.loads(files["bucket/scores/_SUCCESS"])["rows"] == 3000 and "bucket/run/report.html" in files
    assert any("tfevents" in path for path in files)
    assert not [path for path, content in files.items() if b"hidden-secret" in content or "/." in path]
    assert "hidden-secret" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_training_resumes_from_a_checkpoint_there(run, s3, tmp_path, monkeypatch, capsys):
    url, _ = s3
    keys = ["train", f"data.path={url('clicks')}", *QUICK]
    with monkeypatch.context() as patch, pytest.raises(stopping.Stopped):
        patch.setattr(stopping, "requested", lambda: True)
        run(*keys, out=url("resumed"))
    for out in (url("resumed"), tmp_path):
        run(*keys, out=out)
    assert "Resumed at step 4" in capsys.readouterr().out
    assert json.loads(Location.of(url("resumed/model/model.json")).read_bytes())["id"] == model_id(tmp_path)


def test_a_live_lease_refuses_and_a_dead_one_is_taken_over(s3, world):
    folder = Location.of(s3[0]("leased"))
    with locks.locked(folder, world, "taken"), pytest.raises(FieldcutError, match="taken"):  # noqa: SIM117
        with locks.locked(folder, world, "taken"):
            pass
    (folder / locks.LOCK).write_bytes(b"a job that was killed")
    with locks.locked(folder, world, "taken"):
        assert b"killed" not in (folder / locks.LOCK).read_bytes()


def test_scores_there_join_other_partitions_and_spare_other_files(run, s3, tmp_path):
    url, store = s3
    run("train", f"data.path={url('clicks')}", *QUICK, out=tmp_path)
    for shop in "ab":
        run("predict", model_dir=tmp_path / "model", input=url(f"clicks/shop={shop}*"), output=url("daily"))
    assert len(pq.read_table("bucket/daily", filesystem=store)) == 3000
    pq.write_table(
        pq.read_table("bucket/daily/shop=a", filesystem=store), "bucket/daily/shop=a/mine.parquet", filesystem=store
    )
    for command, keys in (("predict", {"input": url("clicks")}), ("export", {"formats": "columns"})):
        with pytest.raises(FieldcutError, match=r"is in the way|holds other files"):
            run(command, model_dir=tmp_path / "model", output=url("daily"), **keys)
    assert len(pq.read_table("bucket/daily", filesystem=store)) == 3700


def test_a_large_file_is_published_without_a_copy_request(s3, monkeypatch):
    from moto.s3.models import S3Backend

    monkeypatch.setattr(storage, "_MAX_COPY_BYTES", 100)
    monkeypatch.delattr(S3Backend, "copy_object")
    (large := Location.of(s3[0]("large/file"))).write_bytes(bytes(101))
    assert large.read_bytes() == bytes(101) and len(large.parent.files()) == 1
