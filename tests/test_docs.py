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
from fieldcut.configs.sequence_settings import SEQUENCE_MODEL_SETTINGS
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.commands.cli import job_for
from fieldcut.pipeline.sequences.demo import demo_log
from tests.helpers import ROOT, slow_but, write

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_PAGES = [ROOT / "README.md", ROOT / "docs/manas.md"]


def keys_of(settings, prefix=""):
    hints = typing.get_type_hints(settings)
    for name in (key.name for key in dataclasses.fields(settings)):
        if dataclasses.is_dataclass(hints[name]):
            yield from keys_of(hints[name], f"{prefix}{name}.")
        elif name not in ("defaults", "name"):
            yield prefix + name


def blocks(page, *languages):
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page.read_text(), re.DOTALL)


def commands(block):
    """Each as fieldcut's command and its keys. A component stands for the command that it runs."""
    for line in block.replace("\\\n", "").splitlines():
        if component := re.search(r"torchx_components/(\w+)\.py(.*)", line):
            yield [component[1].replace("autofield", "select"), *shlex.split(component[2])]
        elif line.startswith("fieldcut "):
            yield shlex.split(line, comments=True)[1:]


def test_every_key_is_documented():
    roots = [(root, "") for root in (*JOBS.values(), FieldSettings)]
    roots += [(root, "model.") for root in (*MODEL_SETTINGS, *SEQUENCE_MODEL_SETTINGS.values())]
    roots += [(root, "selection.") for root in SELECTION_SETTINGS]
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/keys.md").read_text()))
    assert {key for root in roots for key in keys_of(*root)} <= documented


@pytest.mark.parametrize(
    "page", slow_but(QUICK_PAGES, [page for page in PAGES if blocks(page, "sh")]), ids=lambda page: page.name
)
def test_the_commands_on_a_page_run_as_typed(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write(tmp_path / "clicks.parquet", demo_rows(1500).rename_columns({"label": "click"}))
    write(tmp_path / "log.parquet", demo_log(40))
    scored = simulate(0, rows=500, loss=0, seed_deviation=0)
    for name, seeds in (("full", scored.full), ("cut", scored.pruned)):
        for seed, scores in enumerate(seeds):
            write(tmp_path / f"{name}-{seed}.parquet", {"label": scored.labels, "score": scores})
    for language, block in blocks(page, "sh", "python"):
        if language == "python":
            exec(block, {})
        for words in commands(block):
            run(*words)
    assert (tmp_path / "runs").exists()


def test_the_commands_that_need_a_cluster_or_the_full_data_have_valid_keys():
    found = [words for page in PAGES for _, block in blocks(page, "console") for words in commands(block)]
    assert len(found) >= 4
    for command, *keys in found:
        job_for(command, [key for key in keys if not key.startswith("out=")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
