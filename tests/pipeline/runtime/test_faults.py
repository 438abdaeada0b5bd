"""Real signals, real processes and a real full disk."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from tests.helpers import EXACT, QUICK, assert_all_end, model_id, result_of, shell, wait_for, weights_of, write

KILLS = int(os.environ.get("FIELDCUT_KILLS", 3))
LONG = ("train.epochs=12", "train.patience=99", "device=cpu")


def start(*words):
    return psutil.Popen(["fieldcut", *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_sigkill_at_random_moments_ends_in_the_unbroken_model(clicks, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, *LONG, f"train.epochs={3 * KILLS}", "budget.fields=4", "verdict.seeds=2"]
    shell("fieldcut", "select", *keys, f"out={tmp_path}/unbroken")
    folder, moments, resumed = tmp_path / "killed", random.Random(0), 0
    keys += [f"out={folder}", f"cache={tmp_path}/cache", "checkpoint_seconds=0.05"]
    for _ in range(KILLS):
        job = start("select", *keys)
        printed = job.stdout.readline()
        time.sleep(moments.uniform(0.1, 2))
        processes = [job, *job.children(recursive=True)]
        assert job.poll() is None and not (folder / "result.json").exists()
        moments.choice(processes).kill()
        printed += job.communicate(timeout=30)[0]
        assert job.returncode and "Traceback" not in printed
        assert_all_end(processes)
        resumed += "Resumed" in printed
    resumed += "Resumed" in shell("fieldcut", "select", *keys).stdout
    assert resumed and model_id(folder) == model_id(tmp_path / "unbroken")
    assert not list(folder.rglob("*.partial"))


@pytest.mark.slow
def test_sigterm_saves_and_the_checkpoint_goes_from_two_ranks_to_one_and_back(run, clicks, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, *EXACT, *LONG, "sharding.column_wise=[ad]", "sharding.data_parallel=[site]"]
    keys += ["sharding.row_wise=[session,position]"]
    keys += ["train.tensorboard=true", "train.learning_rate=0.0003", "train.table_learning_rate=0.1", "train.epochs=10"]
    run("train", *keys, out=tmp_path / "unbroken")
    folder, steps = tmp_path / "stopped", [""]
    for boards, workers in enumerate((2, 1), 1):
        job = start("train", *keys, f"out={folder}", f"workers={workers}")
        wait_for(
            lambda boards=boards: sum(file.stat().st_size > 200 for file in folder.rglob("events.*")) == boards, job
        )
        job.send_signal(signal.SIGTERM)
        printed = job.communicate(timeout=60)[0]
        assert job.returncode == 143 and "Stopped" in printed and ("Resumed" in printed) == (workers == 1)
        (checkpoint,) = folder.glob("checkpoints/*/step-*")
        steps.append(checkpoint.name)
    assert steps[2] > steps[1]
    assert "Resumed" in shell("fieldcut", "train", *keys, f"out={folder}", "workers=2").stdout
    assert result_of(folder)["test"] == pytest.approx(result_of(tmp_path / "unbroken")["test"], abs=1e-3)
    unbroken = weights_of(tmp_path / "unbroken/model")
    for name, tensor in weights_of(folder / "model").items():
        np.testing.assert_allclose(tensor, unbroken[name], atol=5e-3, rtol=0.02, err_msg=name)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if shell("mount", "-t", "tmpfs", "-o", "size=200k", "none", disk, check=False).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    shell("umount", "--lazy", disk)


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_job_goes_on_once_there_is_room(run, clicks, small_disk, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, "train.epochs=4", "checkpoint_seconds=0.01", "device=cpu"]
    failed = shell("fieldcut", "train", *keys, f"out={small_disk}/run", check=False)
    assert failed.returncode == 1 and "Free some space" in failed.stderr and "Traceback" not in failed.stderr
    assert not (small_disk / "run/result.json").exists() and not (small_disk / "run/model").exists()
    shell("mount", "-o", "remount,size=20m", small_disk)
    for folder in (small_disk / "run", tmp_path / "unbroken"):
        run("train", *keys, out=folder)
    assert model_id(small_disk / "run") == model_id(tmp_path / "unbroken")


def test_a_damaged_encoded_file_is_named_and_never_trained_on(run, tmp_path):
    keys = [f"data.path={write(tmp_path / 'rows.parquet', demo_rows(5000))}", f"cache={tmp_path}/cache"]
    run("prepare", *keys, out=tmp_path / "prepared")
    file = max(Path(tmp_path, "cache").rglob("0.parquet"), key=lambda path: path.stat().st_size)
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(b"\1" * 8)
    with pytest.raises(FieldcutError, match=r"Cannot read the encoded file.*cache clear"):
        run("train", *keys, *QUICK, out=tmp_path / "run")
