"""What TorchX asks a cluster's scheduler for."""

import os
import subprocess

import psutil
import pytest
import yaml

from tests.helpers import QUICK, model_id, shell, wait_for


def request_for(scheduler, *keys, options=(), component="autofield"):
    command = ["torchx", "run", "-s", scheduler, "--dryrun", "--workspace=", *options]
    return shell(*command, f"torchx_components/{component}.py", *keys).stdout.partition("=== SCHEDULER REQUEST ===")[2]


def kubernetes_job(*keys):
    job = yaml.safe_load(request_for("kubernetes", *keys, options=["-cfg", "queue=default"]))["spec"]
    return job, [task["template"]["spec"]["containers"][0] for task in job["tasks"]]


def test_the_kubernetes_request_has_a_pod_per_machine():
    keys = ["nodes=2", "resources.gpus=8", "resources.memory=64GiB", "resources.image=registry.example/fieldcut:1"]
    keys += ["resources.retries=5", "resources.mounts=[type=volume src=shared dst=/shared]", "data.path=/shared/a b"]
    job, containers = kubernetes_job(*keys, "resources.devices=[rdma/hca=4]")
    assert job["maxRetry"] == 5 and len(containers) == 2
    for node, container in enumerate(containers):
        limits = container["resources"]["limits"]
        assert container["image"] == "registry.example/fieldcut:1"
        assert (limits["nvidia.com/gpu"], limits["rdma/hca"]) == ("8", "4")
        assert container["command"][:2] == ["fieldcut", "select"] and f"node={node}" in container["command"]
        assert {"/shared", "/dev/shm"} <= {mount["mountPath"] for mount in container["volumeMounts"]}
    assert "leader=env:VC_SELECT_0_HOSTS" in container["command"]


@pytest.mark.slow
def test_a_request_has_a_gpu_unless_the_job_is_for_cpus():
    gpus = [kubernetes_job(*keys)[1][0]["resources"]["limits"].get("nvidia.com/gpu") for keys in ([], ["device=cpu"])]
    assert gpus == ["1", None]


@pytest.mark.slow
def test_slurms_script_asks_for_a_retry_when_a_worker_dies_and_the_retry_resumes(run, clicks, tmp_path):
    """TorchX's own batch script runs, with stand-ins for Slurm's two commands."""
    keys = [f"data.path={clicks}", *QUICK, "train.epochs=20", "train.patience=99", "device=cpu"]
    request = request_for("slurm", *keys, "checkpoint_seconds=0.2", f"out={tmp_path}/run", component="train")
    (script := tmp_path / "job.sh").write_text(request[request.index("#!/bin/bash") :])
    stand_ins = {"srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"', "scontrol": 'echo "$@" >> asked'}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def attempt(restarts):
        slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return psutil.Popen(["bash", script], cwd=tmp_path, env=os.environ | slurm, **pipes)

    job = attempt(0)
    wait_for(lambda: list(tmp_path.glob("run/checkpoints/*/*/checkpoint.json")), job)
    job.children(recursive=True)[-1].kill()
    assert "killed by SIGKILL" in job.communicate(timeout=60)[0] and job.returncode
    assert (tmp_path / "asked").read_text() == "requeue 7\n"

    job = attempt(1)
    assert "Resumed" in job.communicate(timeout=120)[0] and job.returncode == 0
    run("train", *keys, out=tmp_path / "unbroken")
    assert model_id(tmp_path / "run") == model_id(tmp_path / "unbroken")
