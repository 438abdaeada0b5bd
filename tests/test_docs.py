import dataclasses
import re
import shlex
import typing

import pytest

from benchmarks.verdict import simulate
from fieldcut.configs.data_settings import FieldSettings
from fieldcut.configs.jobs import JOBS
from fieldcut.configs.model_settings import MODEL_SETTINGS
from fieldcut.configs.selection_settings import SELECTION_SETTINGS
from fieldcut.pipeline.data.demo import demo_rows
from tests.helpers import ROOT, shell, write


def keys_of(settings, prefix=""):
    for name, hint in typing.get_type_hints(settings).items():
        if dataclasses.is_dataclass(hint):
            yield from keys_of(hint, f"{prefix}{name}.")
        elif name not in ("defaults", "name", "free_keys"):
            yield prefix + name


def test_every_key_is_documented():
    roots = [(root, "") for root in (*JOBS.values(), FieldSettings)]
    roots += [(root, "model.") for root in MODEL_SETTINGS] + [(root, "selection.") for root in SELECTION_SETTINGS]
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/keys.md").read_text()))
    assert {key for root in roots for key in keys_of(*root)} <= documented


@pytest.mark.parametrize("page", ["data.md", "selection.md"])
def test_the_commands_on_a_page_run_as_typed(page, tmp_path):
    write(tmp_path / "clicks.parquet", demo_rows(3000).rename_columns({"label": "click"}))
    scored = simulate(0, rows=500, loss=0, seed_deviation=0)
    for name, seeds in (("full", scored.full), ("cut", scored.pruned)):
        for seed, scores in enumerate(seeds):
            write(tmp_path / f"{name}-{seed}.parquet", {"label": scored.labels, "score": scores})
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)).splitlines()
    assert commands
    for command in commands:
        shell(*shlex.split(command), cwd=tmp_path)
