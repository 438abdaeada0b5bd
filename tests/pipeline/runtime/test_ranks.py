"""Real worker processes, on CPU and on GPUs."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from sklearn.metrics import roc_auc_score

from fieldcut.pipeline.data.demo import demo_rows
from tests.helpers import EXACT, QUICK, result_of, scores_in, shell, splits_of, write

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


def weights_of(model):
    return {
        f"{path.name}/{name}": tensor
        for path in model.rglob("*.safetensors")
        for name, tensor in safetensors.numpy.load_file(path).items()
    }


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
            np.testing.assert_allclose(tensor, alone[name], atol=2e-4, err_msg=name)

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


@pytest.mark.parametrize("selector", ["elimination", "autofield"])
def test_one_and_two_ranks_choose_the_same_cut(data, tmp_path, selector):
    keys = [
        *splits_of(data),
        *QUICK,
        *EXACT,
        f"selection={selector}",
        "budget.fields=3",
        "verdict.seeds=1",
        "device=cpu",
    ]
    for workers in (1, 2):
        shell("fieldcut", "select", *keys, f"workers={workers}", f"out={tmp_path}/{workers}")
    one, two = result_of(tmp_path / "1"), result_of(tmp_path / "2")
    assert one["kept"] == two["kept"]
    assert one["pruned"]["auc"] == pytest.approx(two["pruned"]["auc"], abs=1e-4)


def test_a_rank_may_hold_no_table_and_get_no_row(data, tmp_path):
    keys = [
        *splits_of(data),
        *QUICK,
        "model.batch_norm=true",
        "budget.fields=1",
        "budget.memory=4KiB",
        "verdict.seeds=1",
    ]
    shell("fieldcut", "select", *keys, "train.batch_size=1024", "device=cpu", "workers=2", f"out={tmp_path}/run")
    assert len(result_of(tmp_path / "run")["kept"]) == 1
    one_row = write(tmp_path / "one.parquet", demo_rows(100)[:1])
    shell(
        "fieldcut",
        "predict",
        f"model_dir={tmp_path}/run/model",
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
