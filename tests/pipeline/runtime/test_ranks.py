"""Real worker processes, on CPU and on GPUs."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from fieldcut.configs.cluster_settings import SHARDING_TYPES
from fieldcut.pipeline.clicks.demo import demo_rows
from tests.helpers import (
    EXACT,
    QUICK,
    SMALL_SEQUENCE,
    model_id,
    result_of,
    scores_in,
    shell,
    slow,
    splits_of,
    weights_of,
    write,
)

GPU = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Parts of unequal size, and test rows sorted by label so that a rank's share can hold one class."""
    folder, rows = tmp_path_factory.mktemp("uneven"), demo_rows(14_004)
    for start, stop in ((0, 7), (7, 9000), (9000, 10_241)):
        write(folder / f"train.parquet/{start}.parquet", rows[start:stop])
    write(folder / "valid.parquet", rows[10_241:13_001])
    write(folder / "test.parquet", rows[13_001:].sort_by("label"))
    return folder


@pytest.mark.slow
def test_one_two_and_three_ranks_train_the_same_model(data, tmp_path):
    for workers in (1, 2, 3):
        keys = [
            *splits_of(data),
            *QUICK,
            *EXACT,
            "train.epochs=1",
            "train.batch_size=512",
            f"cache={tmp_path}/cache{workers}",
        ]
        shell("fieldcut", "train", *keys, "device=cpu", f"workers={workers}", f"out={tmp_path}/{workers}")
    alone = weights_of(tmp_path / "1/model")
    for workers in ("2", "3"):
        assert result_of(tmp_path / workers)["test"] == pytest.approx(result_of(tmp_path / "1")["test"], abs=1e-4)
        for name, tensor in weights_of(tmp_path / workers / "model").items():
            np.testing.assert_allclose(tensor, alone[name], atol=2e-4, rtol=1e-3, err_msg=name)

    test = pq.read_table(data / "test.parquet")
    shell(
        "fieldcut",
        "predict",
        f"model_dir={tmp_path}/3/model",
        f"input={data}/test.parquet",
        f"output={tmp_path}/s",
        "workers=2",
        "device=cpu",
    )
    assert roc_auc_score(test["label"], scores_in(tmp_path / "s")) == pytest.approx(
        result_of(tmp_path / "3")["test"]["auc"], abs=1e-6
    )


@pytest.mark.parametrize("selector", ["elimination", slow("autofield")])
def test_one_and_two_ranks_choose_the_same_cut(run, data, tmp_path, selector):
    keys = [
        *splits_of(data),
        *QUICK,
        *EXACT,
        f"selection={selector}",
        "budget.fields=3",
        "verdict.seeds=1",
        "device=cpu",
    ]
    shell("fieldcut", "select", *keys, "workers=2", f"out={tmp_path}/2")
    one, two = run("select", *keys, out=tmp_path / "1"), result_of(tmp_path / "2")
    assert one["kept"] == two["kept"]
    assert one["pruned"]["auc"] == pytest.approx(two["pruned"]["auc"], abs=1e-4)


@pytest.mark.slow
def test_with_batch_norm_the_saved_model_is_the_one_that_every_rank_judged(run, data, tmp_path):
    keys = [*splits_of(data), *QUICK, "model.batch_norm=true", "device=cpu", "workers=2", f"out={tmp_path}/run"]
    shell("fieldcut", "train", *keys)
    run("predict", model_dir=tmp_path / "run/model", input=data / "test.parquet", output=tmp_path / "s")
    saved = log_loss(pq.read_table(data / "test.parquet")["label"], scores_in(tmp_path / "s"))
    assert saved == pytest.approx(result_of(tmp_path / "run")["test"]["logloss"], abs=1e-6)


@pytest.mark.slow
def test_a_rank_may_hold_no_table_and_get_no_row(data, tmp_path):
    keys = [
        *splits_of(data),
        *QUICK,
        "model.batch_norm=true",
        "budget.fields=1",
        "budget.memory=4KiB",
        "verdict.seeds=1",
    ]
    shell("fieldcut", "select", *keys, "train.batch_size=1024", "device=cpu", "workers=2", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert len(result_of(folder)["kept"]) == 1
    one_row = write(tmp_path / "one.parquet", demo_rows(100)[:1])
    shell(
        "fieldcut",
        "predict",
        f"model_dir={folder}/model",
        "sharded=true",
        f"input={one_row}",
        f"output={tmp_path}/s",
        "workers=2",
        "device=cpu",
    )
    assert len(scores_in(tmp_path / "s")) == 1


@GPU
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=two_gpus)])
def test_gpus_train_the_model_that_a_cpu_does(data, tmp_path, workers):
    keys = [*splits_of(data), *QUICK, *EXACT]
    shell("fieldcut", "train", *keys, "device=cpu", f"out={tmp_path}/cpu")
    assert "NCCL" in shell("fieldcut", "train", *keys, f"workers={workers}", f"out={tmp_path}/gpu").stdout
    on_gpu = result_of(tmp_path / "gpu")["test"]["auc"]
    assert on_gpu == pytest.approx(result_of(tmp_path / "cpu")["test"]["auc"], abs=2e-3)
    for device in ("cpu", "cuda"):
        shell(
            "fieldcut",
            "predict",
            f"model_dir={tmp_path}/gpu/model",
            f"input={data}/test.parquet",
            f"output={tmp_path}/s",
            f"device={device}",
        )
        labels = pq.read_table(data / "test.parquet")["label"]
        assert roc_auc_score(labels, scores_in(tmp_path / "s")) == pytest.approx(on_gpu, abs=1e-4)


@GPU
@pytest.mark.parametrize("keys", [["selection=autofield", "budget.fields=8"], ["budget.memory=5%"]])
def test_the_main_job_runs_on_gpus(tmp_path, keys):
    command = ["torchx", "run", "-s", "local_cuda", "torchx_components/autofield.py", "train.tensorboard=false"]
    assert "NCCL" in shell(*command, *keys, f"out={tmp_path}").stdout
    assert {"ad", "position", "price"} <= set(result_of(tmp_path)["kept"])


def test_every_sharding_type_trains_the_same_model_on_two_ranks(run, data, tmp_path):
    keys = [*splits_of(data), *QUICK, *EXACT, "train.epochs=1", "model=wide_deep", "device=cpu"]
    split = ["sharding.column_wise=[t_ad,t_price]"]
    run("train", *keys, *split, out=tmp_path / "one")
    split += ["sharding.row_wise=[site,latency]", "sharding.table_wise=[position]", "sharding.data_parallel=[*]"]
    shell("fieldcut", "train", *keys, *split, "workers=2", f"out={tmp_path}/two")
    assert {place["sharding"] for place in result_of(tmp_path / "two")["plan"]} == set(SHARDING_TYPES)
    fused = weights_of(tmp_path / "one/model")
    for name, tensor in weights_of(tmp_path / "two/model").items():
        np.testing.assert_allclose(tensor, fused[name], atol=2e-4, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("model", [slow("sasrec"), "manas", slow("manas_paper")])
@pytest.mark.slow
def test_next_item_models_train_on_two_ranks_through_their_components(run, log, tmp_path, model):
    keys = [f"data.path={log}", f"model={model}", *SMALL_SEQUENCE, *EXACT, "device=cpu", "train.batch_size=513"]
    one = run("manas", *keys, out=tmp_path / "one")
    torchx = ["torchx", "run", "-s", "local_cuda"]
    shell(*torchx, "torchx_components/manas.py", *keys, "workers=2", f"out={tmp_path}/two", f"cache={tmp_path}/cache")
    # Each rank samples its own architectures.
    noise = 1e-4 if model == "sasrec" else 0.05
    assert result_of(tmp_path / "two")["test"]["sampled"] == pytest.approx(one["test"]["sampled"], abs=noise)
    if model == "manas":
        keys = [f"model_dir={tmp_path}/two/model", f"input={log}", "device=cpu", "sharded=true"]
        run("recommend", *keys, output=tmp_path / "1.parquet")
        shell(*torchx, "torchx_components/recommend.py", *keys, "workers=2", f"output={tmp_path}/2.parquet")
        assert (
            len({str(pq.read_table(tmp_path / f"{n}.parquet").drop_columns("score").to_pydict()) for n in (1, 2)}) == 1
        )


@GPU
@pytest.mark.parametrize("model", ["manas", "manas_paper", "sasrec"])
def test_next_item_models_run_on_gpus(log, tmp_path, model):
    keys = [f"data.path={log}", f"model={model}", "train.epochs=20", "checkpoint_seconds=1", f"out={tmp_path}/run"]
    assert "NCCL" in shell("fieldcut", "manas", *keys).stdout
    assert result_of(tmp_path / "run")["test"]["sampled"]["hr@10"] > (0.08 if model == "manas_paper" else 0.6)
    shell("fieldcut", "recommend", f"model_dir={tmp_path}/run/model", f"input={log}", f"output={tmp_path}/top.parquet")
    assert len(pq.read_table(tmp_path / "top.parquet")) == 8000


@GPU
@pytest.mark.parametrize("model", ["deepfm", "xdeepfm", "ipnn", "dcn", "dcn_v2", "dlrm"])
def test_click_models_train_on_gpus_with_an_offloaded_table(clicks, tmp_path, model):
    shell("fieldcut", "train", f"data.path={clicks}", f"model={model}", "sharding.offload=[ad]", f"out={tmp_path}")
    assert result_of(tmp_path)["test"]["auc"] > 0.78


@GPU
def test_a_cached_offloaded_table_trains_and_is_saved_as_one_on_the_gpu(clicks, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, *EXACT, "data.fields.ad.buckets=100000", "sharding.table_wise=[*]"]
    shell("fieldcut", "train", *keys, "workers=1", f"out={tmp_path}/plain")
    shell("fieldcut", "train", *keys, "workers=1", "sharding.offload=[ad]", f"out={tmp_path}/cached")
    assert [place["table"] for place in result_of(tmp_path / "cached")["plan"] if place["cached"]] == ["t_ad"]
    plain = weights_of(tmp_path / "plain/model")
    for name, tensor in weights_of(tmp_path / "cached/model").items():
        np.testing.assert_allclose(tensor, plain[name], atol=2e-4, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[GPU, two_gpus])])
@pytest.mark.slow
def test_trainings_spread_over_the_ranks_are_those_of_one_rank(run, data, tmp_path, device):
    keys = [*splits_of(data), *QUICK, *EXACT, "budget.fields=4", "selection=cheapest", "selection.epochs=0.2"]
    printed = shell(
        "fieldcut", "select", *keys, "workers=2", "spread=true", f"device={device}", f"out={tmp_path}/two"
    ).stdout
    one, two = run("select", *keys, out=tmp_path / "one"), result_of(tmp_path / "two")
    assert printed.count("Training 3 models, each on a worker of its own") == 2
    for side in ("full", "pruned"):
        assert [seed["auc"] for seed in two[side]["seeds"]] == pytest.approx(
            [seed["auc"] for seed in one[side]["seeds"]], abs=1e-3
        )


def test_a_lone_ranks_tables_train_as_torchrecs_sharded_ones(run, data, tmp_path):
    for name, keys in (("whole", []), ("sharded", ["sharding.table_wise=[*]"])):
        run("train", *splits_of(data), *QUICK, "model=deepfm", *keys, out=tmp_path / name)
    assert model_id(tmp_path / "whole") == model_id(tmp_path / "sharded")


@pytest.mark.slow
def test_two_ranks_judge_over_the_folds_that_one_does(run, tmp_path):
    rows = demo_rows(12_000).select(["label", "ad", "site", "position", "price", "browser", "session"])
    keys = [f"data.path={write(tmp_path / 'rows.parquet', rows)}", *QUICK, *EXACT, "budget.fields=4"]
    keys += ["data.group=session", "data.fields.session.kind=ignore", "data.split=random", "budget.tolerance=0.01"]
    one = run("select", *keys, out=tmp_path / "one")["verdict"]
    shell("fieldcut", "select", *keys, "workers=2", "device=cpu", f"out={tmp_path / 'two'}")
    two = result_of(tmp_path / "two")["verdict"]
    assert one["folds"] == two["folds"] == 5 and two["interval"] == pytest.approx(one["interval"], abs=2e-4)


@pytest.mark.slow
def test_two_ranks_search_within_groups_as_one_does(run, tmp_path):
    rows = demo_rows(12_000).select(["label", "ad", "site", "site_domain", "position", "price", "browser"])
    keys = [f"data.path={write(tmp_path / 'rows.parquet', rows)}", *QUICK, *EXACT, "budget.fields=3", "verdict.seeds=0"]
    keys += ["data.group=site", "data.split=random", "budget.metric=gauc"]
    one = run("select", *keys, out=tmp_path / "one")
    shell("fieldcut", "select", *keys, "workers=2", "device=cpu", f"out={tmp_path / 'two'}")
    assert one["kept"] == result_of(tmp_path / "two")["kept"] == ["ad", "position", "price"]


@pytest.mark.slow
def test_two_ranks_refit_clauses_with_attributes_and_share_their_tables_to_recommend(run, log, tmp_path):
    names = pq.read_table(log)["item_id"].unique().to_pylist()
    items = write(tmp_path / "items.parquet", {"item_id": names, "topic": [name[:3] for name in names]})
    keys = [f"data.path={log}", f"data.items={items}", *SMALL_SEQUENCE, "train.refit=true", "model.clauses=learned"]
    shell("fieldcut", "manas", *keys, "workers=2", "device=cpu", f"out={tmp_path / 'run'}")
    keys = [
        f"model_dir={tmp_path}/run/model",
        f"input={log}",
        f"exclude={write(tmp_path / 'out.parquet', {'item_id': names[:50]})}",
    ]
    shell("fieldcut", "recommend", *keys, "workers=2", "device=cpu", "sharded=true", f"output={tmp_path}/two.parquet")
    run("recommend", *keys, output=tmp_path / "one.parquet")
    one, two = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("one", "two"))
    assert np.mean(np.equal(one["item_id"], two["item_id"])) > 0.99 and two["because"].null_count == 0
