"""Two network namespaces as two machines."""

import os
import shutil
import subprocess

import numpy as np
import psutil
import pyarrow.csv
import pytest

from fieldcut.pipeline.clicks.demo import demo_rows
from tests.helpers import (
    EXACT,
    QUICK,
    assert_all_end,
    contents,
    result_of,
    scores_in,
    shell,
    wait_for,
    weights_of,
)


@pytest.fixture
def machines(tmp_path):
    """`start(node, ...)` runs fieldcut on one of them, with a cache of its own."""
    names, jobs = [f"fieldcut-{os.getpid()}-{node}" for node in range(2)], []
    if not shutil.which("ip") or shell("ip", "netns", "add", names[0], check=False).returncode:
        pytest.skip("needs iproute2 and the right to add network namespaces")
    shell("ip", "netns", "add", names[1])
    shell("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
    for node, name in enumerate(names):
        shell("ip", "-n", name, "address", "add", f"10.9.0.{node + 1}/24", "dev", "wire")
        for device in ("wire", "lo"):
            shell("ip", "-n", name, "link", "set", device, "up")

    def start(node, *words):
        place = ["nodes=2", f"node={node}", "leader=10.9.0.1", "device=cpu", f"cache={tmp_path}/cache{node}"]
        command = ["ip", "netns", "exec", names[node], "fieldcut", *map(str, words), *place]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
        jobs.append(psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return jobs[-1]

    start.names = names
    yield start
    for job in jobs:
        job.kill() if job.poll() is None else None
    for name in names:
        shell("ip", "netns", "delete", name)


def finish(jobs):
    return [(job.communicate(timeout=200)[0], job.returncode) for job in jobs]


@pytest.mark.slow
def test_two_machines_select_and_score_as_one_does(machines, run, clicks, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, *EXACT, "train.epochs=1", "budget.fields=3", "verdict.seeds=1"]
    keys += ["selection.epochs=1", "selection.pace=0.5"]
    (leader, status), (other, other_status) = finish(
        [machines(node, "select", *keys, f"out={tmp_path}/two") for node in (0, 1)]
    )
    assert (status, other_status, other) == (0, 0, "") and "2 workers over 2 machines" in leader, leader
    assert result_of(tmp_path / "two")["kept"] == run("select", *keys, out=tmp_path / "one")["kept"]
    alone = weights_of(tmp_path / "one/model")
    for name, tensor in weights_of(tmp_path / "two/model").items():
        np.testing.assert_allclose(tensor, alone[name], atol=2e-4, rtol=1e-3, err_msg=name)

    keys = ["predict", f"model_dir={tmp_path}/two/model", f"input={clicks}", "sharded=true"]
    assert [status for _, status in finish([machines(node, *keys, f"output={tmp_path}/s2") for node in (0, 1)])] == [
        0,
        0,
    ]
    run(*keys, output=tmp_path / "s1")
    assert scores_in(tmp_path / "s2") == pytest.approx(scores_in(tmp_path / "s1"), abs=1e-6)


@pytest.mark.slow
def test_a_machine_that_vanishes_without_a_word_ends_the_job(machines, clicks, tmp_path):
    keys = ["train", f"data.path={clicks}", "train.epochs=9999", "train.patience=9999", f"out={tmp_path}/run"]
    jobs = [machines(node, *keys) for node in (0, 1)]
    wait_for((tmp_path / "run/tensorboard").exists, jobs[0])
    processes = [child for job in jobs for child in job.children(recursive=True)]
    shell("ip", "-n", machines.names[1], "link", "set", "wire", "down")
    for (printed, status), other in zip(finish(jobs), (1, 0), strict=True):
        assert status == 1 and f"Machine {other} is gone or cannot be reached" in printed
    assert_all_end(processes)


@pytest.mark.slow
def test_machines_with_different_settings_are_refused(machines, clicks):
    for printed, status in finish([machines(node, "train", f"data.path={clicks}", f"seed={node}") for node in (0, 1)]):
        assert status == 1 and "other settings" in printed


@pytest.mark.slow
def test_machines_share_the_encoding_of_text_and_each_gets_all_of_it(machines, run, tmp_path):
    rows = demo_rows(12_000)
    (folder := tmp_path / "rows").mkdir()
    for part in range(4):
        pyarrow.csv.write_csv(rows[3000 * part :][:3000], folder / f"{part}.csv")
    keys = ["train", f"data.path={folder}", *QUICK, *EXACT, "train.epochs=1"]
    (leader, status), other = finish([machines(node, *keys, f"out={tmp_path}/two") for node in (0, 1)])
    assert (status, other) == (0, ("", 0)), leader
    assert result_of(tmp_path / "two")["test"] == pytest.approx(run(*keys, out=tmp_path / "one")["test"], abs=1e-4)
    first, second = (
        {name: data for name, data in contents(tmp_path / f"cache{node}").items() if name.endswith(".parquet")}
        for node in (0, 1)
    )
    assert first and first == second
