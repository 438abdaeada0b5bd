"""The real `torchx` command."""

import ipaddress
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from fieldcut.pipeline.clicks.demo import REDUNDANT, USEFUL
from tests.helpers import QUICK, ROOT, assert_all_end, result_of, scores_in, shell, slow, wait_for

TORCHX = ("torchx", "run", "-s", "local_cuda")


@pytest.mark.slow
def test_with_no_arguments_the_demo_recovers_its_fields_and_ends_safe(tmp_path):
    for own in ("models", "configs", "pipeline", "random"):
        (tmp_path / f"{own}.py").write_text("raise ImportError('the user owns this file')")
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    job = subprocess.Popen([*TORCHX, "torchx_components/autofield.py"], stdout=terminal, cwd=tmp_path, env=environment)
    os.close(terminal)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(controller, 4096):
            screen += chunk
    assert job.wait(60) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    result = result_of(folder)
    # Either copy of the site will do.
    assert sorted(name.replace("site_domain", REDUNDANT["site_domain"]) for name in result["kept"]) == sorted(USEFUL)
    assert result["verdict"]["outcome"] == "safe"
    assert all(text in screen.decode() for text in ("Searching", "━", "Kept: ", "Dropped, no signal: ", "Safe: "))


@pytest.mark.slow
def test_train_and_predict_components_take_awkward_paths(clicks, tmp_path):
    folder = tmp_path / "year=2019/$$ ${app_id}, é"
    shell(*TORCHX, "torchx_components/train.py", f"data.path={clicks}", *QUICK, f"out={folder}")
    shell(*TORCHX, "torchx_components/predict.py", f"model_dir={folder}/model", f"input={clicks}", f"output={folder}/s")
    assert len(scores_in(folder / "s")) == 12_000


@pytest.mark.parametrize("mistake", ["budget.field=3", "data.label=nope", slow("data.path=nowhere.parquet")])
def test_a_failure_gives_one_message_and_a_non_zero_exit(clicks, tmp_path, mistake):
    keys = [f"data.path={clicks}", f"out={tmp_path}", mistake]
    keys += [] if mistake.startswith("budget") else ["workers=2", "device=cpu"]
    done = shell(*TORCHX, "torchx_components/autofield.py", *keys, check=False)
    (message,) = [line for line in done.stderr.splitlines() if not line.startswith("torchx ")]
    assert done.returncode and message.startswith("fieldcut: ")


def test_torchx_keeps_its_own_schedulers_and_components(tmp_path):
    shell("torchx", "run", "-s", "local_cwd", "utils.touch", "--file", tmp_path / "touched")
    assert (tmp_path / "touched").exists()


def test_components_import_no_torch():
    modules = ", ".join(f"fieldcut.torchx_components.{name}" for name in ("autofield", "local_cuda"))
    assert shell(sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)").stdout == "False\n"


@contextmanager
def training(clicks, folder):
    """A two-worker job that is in its training loop, with every process under it."""
    keys = [f"data.path={clicks}", "train.epochs=9999", "train.patience=9999", "device=cpu", f"out={folder}"]
    command = [*TORCHX, "torchx_components/train.py", *keys, "workers=2"]
    job = psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        wait_for((folder / "tensorboard").exists, job)
        yield job, job.children(recursive=True), keys
    finally:
        job.kill() if job.poll() is None else None


@pytest.mark.slow
def test_a_job_listens_on_loopback_holds_its_folder_and_ends_on_ctrl_c(clicks, tmp_path):
    with training(clicks, tmp_path) as (job, processes, keys):
        addresses = [connection.laddr.ip for process in processes for connection in process.net_connections()]
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
        assert "Another job is writing" in shell("fieldcut", "train", *keys, check=False).stderr
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(30) and "Traceback" not in job.stderr.read()
        assert_all_end(processes)


@pytest.mark.parametrize("victim", [slow("scheduler"), slow("agent"), "worker"])
@pytest.mark.slow
def test_killing_any_process_ends_them_all(clicks, tmp_path, victim):
    with training(clicks, tmp_path) as (job, processes, _):
        {"scheduler": job, "agent": processes[0], "worker": processes[-1]}[victim].kill()
        assert job.wait(30)
        assert_all_end(processes)
        assert victim != "worker" or "killed by SIGKILL" in job.stderr.read()
    assert not (tmp_path / "result.json").exists()
