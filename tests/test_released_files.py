"""What commit 2cd4770 stored still opens, scores alike and resumes. `released/write_files.py` made the archive."""

import json
import re
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from fieldcut.pipeline.commands.cli import job_for
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.training.checkpoints import Checkpoints
from fieldcut.selection.tables import load_tables
from tests.helpers import QUICK, ROOT, contents, result_of, scores_in


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Unpacks the files here. The inputs pass for the very files that the release read."""
    with tarfile.open(ROOT / "tests/released/2cd4770.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    about, identity = json.loads(Path("about.json").read_text()), InputFile.identity.fget
    monkeypatch.setattr(
        InputFile, "identity", property(lambda file: about["stamps"].get(file.location.name) or identity(file))
    )
    return about["commands"]


@pytest.mark.parametrize(
    ("model", "scores"), [("trained/model", "trained"), ("selected/model", "selected"), ("export/int8", "int8")]
)
def test_click_models_give_their_scores(run, commands, model, scores):
    run("predict", model_dir=model, input="clicks.parquet", output="now.parquet")
    assert scores_in("now.parquet") == pytest.approx(scores_in(f"{scores}.parquet"), abs=1e-6)


def test_a_next_item_model_gives_its_recommendations(run, commands):
    run("recommend", model_dir="manas/model", input="log.parquet", output="now.parquet", k=3)
    assert pq.read_table("now.parquet").drop_columns(["score", "because"]) == pq.read_table("top.parquet").drop_columns(
        "score"
    )
    assert scores_in("now.parquet") == pytest.approx(scores_in("top.parquet"), abs=1e-5)


@pytest.mark.parametrize("tables", ["selected/pruned.yaml", "trained/model/schema.yaml", "export/json/tables.json"])
def test_table_configs_train(run, commands, tables):
    fields = {name for table in load_tables(tables) for name in table.feature_names}
    assert set(run("train", "data.path=clicks.parquet", *QUICK, tables=tables, out="now")["fields"]) == fields


def test_a_model_is_a_warm_start(run, commands):
    result = run(
        *commands["trained"], "data.path=clicks.parquet", "train.epochs=2", warm_start="trained/model", out="now"
    )
    assert result["valid"]["auc"] > result_of(Path("trained"))["valid"]["auc"] - 0.02


@pytest.mark.parametrize("out", ["prepared", "selected", "trained", "manas"])
def test_a_finished_run_is_found_as_it_was(run, commands, out):
    before = contents(Path(out))
    run(*commands[out], out=out)
    assert {name for name, content in contents(Path(out)).items() if before.get(name) != content} <= {"config.yaml"}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("stopped", "whole"), [("stopped-train", "trained"), ("stopped-select", "selected"), ("stopped-manas", "manas")]
)
def test_a_stopped_run_goes_on_from_its_checkpoint(run, commands, stopped, whole, large, as_if_large, monkeypatch):
    if large:
        as_if_large()
    (live,) = Path(stopped).glob("checkpoints/*/step-*/live")
    dcp_to_torch_save(live, "live.pt")
    stored, restore, resumed = torch.load("live.pt", weights_only=False), Checkpoints.restore, []

    def watched(checkpoints, learner, *others):
        if (progress := restore(checkpoints, learner, *others)) is not None:
            network, tables = learner.network, learner.network.tables
            found = {f"dense/{name}": tensor for name, tensor in network.model.state_dict().items()}
            found |= {f"table/{shard.table}": shard.weights for shard in tables.shards}
            found |= {f"adagrad/{name}": state for name, (state,) in tables.summed_squares().items()}
            resumed.append(
                found.keys() == stored.keys() - {"rest"} and all(torch.equal(found[k], stored[k]) for k in found)
            )
            resumed.append(live.parent.name == f"step-{learner.step:012}")
        return progress

    monkeypatch.setattr(Checkpoints, "restore", watched)
    result, expected = run(*commands[stopped], out=stopped), result_of(Path(whole))
    assert resumed == [True, True]
    # The rest of the epoch comes in another order now, and these few rows make the figures noisy.
    part, metric = {"trained": ("test", "auc"), "selected": ("pruned", "auc"), "manas": ("valid", "full/ndcg@10")}[
        whole
    ]
    assert result[part][metric] == pytest.approx(expected[part][metric], abs=0.05)


def test_a_search_and_its_full_models_are_reused(run, commands, capsys):
    result = run("select", "budget.fields=2", from_run="selected", out="now")
    printed = capsys.readouterr().out
    assert "Searched" not in printed and "Trained the full model" not in printed
    assert result["full"]["auc"] == pytest.approx(result_of(Path("selected"))["full"]["auc"])


def test_a_run_of_one_epoch_keeps_the_rates_that_it_began_with(commands):
    rates = [job_for("train", ["train.epochs=1", f"out={out}"]).train.table_learning_rate for out in ("trained", "new")]
    assert rates == [0.8, 0.08]


def test_a_run_keeps_the_three_seeds_that_it_began_with(commands):
    config = Path("selected/config.yaml")
    config.write_text(re.sub(r"seeds: \d", "seeds: 3", config.read_text()))
    assert [job_for("select", [f"out={out}"]).verdict.seeds for out in ("selected", "new")] == [3, None]
