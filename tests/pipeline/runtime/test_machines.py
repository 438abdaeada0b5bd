"""Two network namespaces as two machines, and plans for clusters that are not here."""

import os
import re
import shutil
import subprocess

import numpy as np
import psutil
import pytest
import yaml

from fieldcut import FieldcutError
from tests.helpers import EXACT, QUICK, ROOT, assert_all_end, result_of, scores_in, shell, wait_for, weights_of

TERABYTE = ROOT / "examples/criteo_terabyte.yaml"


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


def test_a_machine_that_vanishes_without_a_word_ends_the_job(machines, clicks, tmp_path):
    keys = ["train", f"data.path={clicks}", "train.epochs=9999", "train.patience=9999", f"out={tmp_path}/run"]
    jobs = [machines(node, *keys) for node in (0, 1)]
    wait_for((tmp_path / "run/tensorboard").exists, jobs[0])
    processes = [child for job in jobs for child in job.children(recursive=True)]
    shell("ip", "-n", machines.names[1], "link", "set", "wire", "down")
    for (printed, status), other in zip(finish(jobs), (1, 0), strict=True):
        assert status == 1 and f"Machine {other} is gone or cannot be reached" in printed
    assert_all_end(processes)


def test_machines_with_different_settings_are_refused(machines, clicks):
    for printed, status in finish([machines(node, "train", f"data.path={clicks}", f"seed={node}") for node in (0, 1)]):
        assert status == 1 and "other settings" in printed


@pytest.mark.parametrize("nodes", [1, 8])
def test_a_dry_run_places_terabyte_tables_on_gpus_that_are_not_here(run, nodes, capsys):
    run("train", "dry_run=true", "resources.gpus=8", "resources.memory=2TiB", tables=TERABYTE, nodes=nodes)
    printed = capsys.readouterr().out
    assert f"{nodes} machine(s)" in printed and len(re.findall(r"C\d+ +(?:row|table)_wise", printed)) == 26
    per_gpu = re.findall(r"([\d.]+) GiB +([\d.]+) GiB +[\d.]+ GiB", printed.partition("Memory per rank")[2])
    assert per_gpu and all(float(taken) < 80 for _, taken in per_gpu)
    assert max(float(tables) for tables, _ in per_gpu) >= 97.3 / (8 * nodes)


def test_tables_that_do_not_fit_are_refused_unless_offloaded(run, capsys):
    keys = ["train", "dry_run=true", "resources.gpus=2", "resources.memory=2TiB", f"tables={TERABYTE}"]
    with pytest.raises(FieldcutError, match=r"97\.\d GiB of tables do not fit.*sharding.offload=\[C1\]"):
        run(*keys)
    with pytest.raises(FieldcutError, match=r"97\.\d GiB of one machine's own memory"):
        run(*keys, "resources.gpus=8", "resources.memory=64GiB")
    run(*keys, "sharding.offload=[C1,C10,C20]", "sharding.table_wise=[*]")
    assert capsys.readouterr().out.count("in host memory") == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["sharding.row_wise=[ad]"], "'ad' cannot be row_wise on CPUs. Use table_wise, column_wise or data_parallel"),
        (["sharding.column_wise=[add]"], "Did you mean 'ad'"),
        (["sharding.column_wise=[ad]", "sharding.table_wise=[t_ad]"], "in both"),
        ([f"data.fields.{name}.buckets=1000000000" for name in ("ad", "site", "session", "browser")], "do not fit"),
    ],
)
def test_an_impossible_placement_is_refused_before_anything_is_allocated(run, clicks, tmp_path, keys, message):
    with pytest.raises(FieldcutError, match=message):
        run("train", f"data.path={clicks}", *keys, out=tmp_path)


def request_for(scheduler, *options):
    keys = ["nodes=2", "resources.gpus=8", "resources.memory=64GiB", "resources.image=registry.example/fieldcut:1"]
    keys += ["resources.retries=5", "resources.mounts=[type=volume src=shared dst=/shared]", "data.path=/shared/a b"]
    done = shell(
        "torchx", "run", "-s", scheduler, "--dryrun", "--workspace=", *options, "torchx_components/autofield.py", *keys
    )
    return done.stdout.partition("=== SCHEDULER REQUEST ===")[2]


def test_the_kubernetes_request_has_a_pod_per_machine():
    job = yaml.safe_load(request_for("kubernetes", "-cfg", "queue=default"))["spec"]
    assert job["maxRetry"] == 5 and len(job["tasks"]) == 2
    for node, task in enumerate(job["tasks"]):
        (container,) = task["template"]["spec"]["containers"]
        assert (
            container["image"] == "registry.example/fieldcut:1"
            and container["resources"]["limits"]["nvidia.com/gpu"] == "8"
        )
        assert container["command"][:2] == ["fieldcut", "select"] and f"node={node}" in container["command"]
        assert "/shared" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert "leader=env:VC_SELECT_0_HOSTS" in container["command"]
