import gc
import importlib
import json
import os
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.clicks.preparation import prepare
from fieldcut.pipeline.commands.cli import job_for
from fieldcut.pipeline.runtime import memory
from fieldcut.pipeline.runtime.worker import quiet_libraries
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.demo import demo_log
from fieldcut.pipeline.training import tiles
from tests.helpers import write

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Before a test imports it.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    os.environ["FIELDCUT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    quiet_libraries()
    gc.freeze()  # Or each full collection would spend a second on the libraries' objects.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]


@pytest.fixture(scope="session")
def world(environment):
    """One real CPU rank in the test process."""
    return World.join(0, 1, "cpu", torch.distributed.HashStore())


@pytest.fixture(scope="session")
def shared():
    if "FIELDCUT_DATA" not in os.environ:
        pytest.skip("set FIELDCUT_DATA to the folder of public samples")
    return Path(os.environ["FIELDCUT_DATA"])


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clicks") / "clicks.parquet", demo_rows(12_000))


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "log.parquet", demo_log(800))


@pytest.fixture(scope="session")
def run_and_render(world):
    """Run a command in this process. Returns its result.json, if it wrote one."""

    def run(command, *overrides, **keys):
        job = job_for(command, [*overrides, *(f"{key}={value}" for key, value in keys.items())])
        importlib.import_module(f"fieldcut.pipeline.commands.{command}").run(job, world)
        result = Path(str(keys.get("out")), "result.json")
        return json.loads(result.read_text()) if result.exists() else None

    return run


@pytest.fixture(scope="session")
def run(run_and_render):
    """The same, but matplotlib does not render the charts that we build. That would be a third of a small job."""

    def run(*overrides, **keys):
        with mock.patch("matplotlib.figure.Figure.savefig", lambda _, text, **__: text.write("<svg></svg>")):
            return run_and_render(*overrides, **keys)

    return run


@pytest.fixture(scope="session")
def prepared(world):
    """Prepare a data set in this process."""

    def prepared(path, *overrides):
        job = compose_job("prepare", [f"data.path={path}"] * bool(path) + list(overrides))
        return prepare(job.data, job.tables, Cache(job.cache), world)

    return prepared


@pytest.fixture
def as_if_large(monkeypatch):
    """From the call on, any tables count as large ones: in many pieces, and with few frequent rows."""

    def as_if_large():
        monkeypatch.setattr(memory, "_SMALL_TABLES", 0)
        monkeypatch.setattr(memory, "_FEW_ROWS", 20)
        monkeypatch.setattr(tiles, "PIECE_BYTES", 2048)

    return as_if_large
