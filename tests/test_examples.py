"""The examples, run as their first lines say."""

import ast
import json
import os
import socket

import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.serving.scorer import Scorer
from tests.helpers import ROOT, result_of, scores_in, shell


def on_two_ranks(*script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return shell(*launch, *script, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).stdout


@pytest.mark.slow
def test_a_ranker_in_the_train_pipeline_keeps_exactly_its_planted_fields():
    assert ast.literal_eval(on_two_ranks("examples/ranker.py").splitlines()[-1]) == {
        "plain": ["t_user", "t_item", "t_brand"],
        "weighted": ["t_tags"],
        "sequences": ["s_item", "s_history"],
        "bottom": ["price"],
    }


@pytest.mark.slow
def test_torchrecs_dlrm_is_cut_in_its_own_loop_on_two_ranks_and_judged(run, tmp_path):
    printed = on_two_ranks("examples/own_loop.py", tmp_path)
    assert [line.split(":")[0] for line in printed.splitlines() if line.startswith(("= ", "- "))] == [
        *("= t_ad", "= t_site", "= t_hour"),
        *("- t_session", "- t_browser", "- t_ip"),
    ]
    sides = {side: f"{tmp_path}/{side}-0,{tmp_path}/{side}-1" for side in ("full", "pruned")}
    result = run("verify", **sides, out=tmp_path / "verdict")
    assert result["verdict"]["auc_delta"] > 0 and result["pruned"]["auc"] > 0.8
    assert (tmp_path / "verdict/report.html").exists()


@pytest.mark.slow
def test_a_users_model_and_config_folder_plug_in_and_load_only_when_allowed(clicks, tmp_path):
    home, model = ROOT / "examples/own_model", tmp_path / "run/model"
    keys = [f"data.path={clicks}", "budget.fields=6", "verdict.seeds=1", "train.epochs=3", "model.options.hidden=24"]
    shell("fieldcut", "select", "--config-dir", "configs", "model=gated_mlp", *keys, f"out={tmp_path}/run", cwd=home)
    assert "ad" in result_of(tmp_path / "run")["kept"]
    assert json.loads((model / "model.json").read_text())["model"]["options"] == {"hidden": 24}
    with pytest.raises(FieldcutError, match=r"allow_model=gated_mlp\.GatedMLP"):
        Scorer(model)
    keys = [f"model_dir={model}", f"input={clicks}", f"output={tmp_path}/s", "allow_model=gated_mlp.GatedMLP"]
    shell("fieldcut", "predict", *keys, cwd=home)
    assert len(scores_in(tmp_path / "s")) == 12_000


@pytest.mark.slow
def test_multirun_checks_every_run_first_and_numbers_their_folders(clicks, tmp_path):
    keys = [f"data.path={clicks}", "train.epochs=1", f"out={tmp_path}/sweep"]
    assert "model.dropout=2" in shell("fieldcut", "train", "-m", *keys, "model.dropout=0.1,2", check=False).stderr
    assert not (tmp_path / "sweep").exists()
    shell("fieldcut", "train", "--multirun", *keys, "model.hidden=[8,4],[16]")
    stored = [json.loads((tmp_path / f"sweep/{number}/model/model.json").read_text()) for number in (0, 1)]
    assert [each["model"]["hidden"] for each in stored] == [[8, 4], [16]]
