"""Every model's and selector's step can be captured, and its replay trains as the eager step does.

On a CPU a tape stands in for the CUDA graph.
"""

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F

from fieldcut.configs.compose import compose_job
from fieldcut.models import layers
from fieldcut.models.mlp import MLP
from fieldcut.models.registry import MODELS
from fieldcut.pipeline.base.console import say_once
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.clicks.holdout import Holdout
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.search import start_search
from fieldcut.pipeline.runtime.memory import Needs
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.learner import SequenceLearner
from fieldcut.pipeline.sequences.trials import load_log
from fieldcut.pipeline.training import replay
from fieldcut.selection.registry import SELECTORS
from tests.helpers import SMALL_SEQUENCE, slow_but, write
from tests.tape import Tape

STEPS = 16


@pytest.fixture(scope="module")
def dataset(prepared, tmp_path_factory):
    """Ids, both views, blended numbers, times with gaps, and ragged weighted bags."""
    random, rows = np.random.default_rng(0), demo_rows(3000).select(["label", "ad", "site", "price"])
    extra = {
        "count": (900 * random.random(3000) ** 3).astype(int),
        "seen": pa.array(random.integers(10**9, size=3000), pa.timestamp("s"), mask=random.random(3000) < 0.1),
        "tags": [random.integers(30, size=random.integers(5)).tolist() for _ in range(3000)],
    }
    path = write(tmp_path_factory.mktemp("kinds") / "rows.parquet", rows.to_pydict() | extra)
    return prepared(path, "data.split=random", "data.test_share=0.05", "data.valid_share=0.5")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(replay, "Graphs", Tape)
        # These take the way that they take on a GPU.
        monkeypatch.setattr(layers.Dropout, "forward", lambda self, x: F.dropout(x, self.rate, self.training))
        monkeypatch.setattr(layers, "linear", F.linear)
    say_once.cache_clear()
    return torch.device(request.param, 0) if request.param == "cuda" else "cpu"


@pytest.fixture
def trained(device, dataset, monkeypatch):
    """Trains eagerly or by replay. Returns the weights, the validation scores and the number of replayed steps."""
    world = World.alone(device)
    monkeypatch.setattr("fieldcut.pipeline.clicks.network.ClickNetwork.scoring_rows", 128)

    def trained(*keys, replayed=True):
        job = compose_job("select", ["train.batch_size=128", "train.precision=fp32", *keys])
        schema, costs, budget = plan_budget(dataset, job.budget, job.model)
        with monkeypatch.context() as patch:
            patch.setattr(replay, "is_available", lambda device: replayed)
            learner = ClickLearner(dataset, dataset.lanes("train", world, 2**26), schema, job, 0, world, Needs())
            valid, search = Holdout(dataset, "valid", world, 2**26), None
            if any(key.startswith("selection=") for key in keys):
                search = start_search(learner, valid, costs, budget, STEPS, job.selection)
            for _ in learner.steps(STEPS):
                if search:
                    search.step(learner.last_batch)
            weights = [tile.open() for tile in learner.network.weights()]
            weights += [search.selector.keep_probabilities()] if search else []
            scores = valid.scorer(learner.network)()
        return torch.cat([each.flatten() for each in weights]).cpu().numpy(), scores, learner.replayed_steps

    return trained


CASES = [[f"model={name}"] for name in MODELS] + [[f"selection={name}"] for name in SELECTORS]
CASES += [
    ["model.batch_norm=true"],
    ["train.precision=bf16"],
    ["selection=elimination", "budget.memory=20%", "model=deepfm", "selection.pace=0.4"],
]


@pytest.mark.parametrize("keys", slow_but([["model=mlp"], ["selection=autofield"], *CASES[-3:]], CASES), ids=" ".join)
def test_a_replayed_step_gives_the_eager_steps_weights(trained, keys, capsys):
    (weights, scores, replays), (eager_weights, eager_scores, none) = trained(*keys), trained(*keys, replayed=False)
    assert "without a CUDA graph" not in capsys.readouterr().out
    assert replays >= STEPS // 2 and none == 0
    assert np.abs(weights - eager_weights).max() < 2e-3 and np.abs(scores - eager_scores).max() < 1e-3


@pytest.mark.parametrize(("fault", "reason"), [("counts", "gave another result"), ("reads", "cannot be captured")])
def test_a_step_that_does_not_replay_falls_back_and_says_so_once(trained, monkeypatch, capsys, fault, reason):
    forward, calls = MLP.forward, [0]

    def faulty(model, pooled):
        logits = forward(model, pooled)
        calls[0] += model.training and fault == "counts"
        return logits + (calls[0] if fault == "counts" else 0 * float(logits.detach().sum()))

    monkeypatch.setattr(MLP, "forward", faulty)
    weights, _, replays = trained()
    assert (
        capsys.readouterr().out.count(
            f"Training runs without a CUDA graph, since it{'s replay' * (fault == 'counts')} {reason}"
        )
        == 1
    )
    assert replays <= 1 and np.isfinite(weights).all()
    if fault == "reads":
        assert np.abs(weights - trained(replayed=False)[0]).max() < 2e-3


def test_a_model_of_ones_own_runs_eagerly(trained, monkeypatch, capsys):
    monkeypatch.syspath_prepend("examples/own_model")
    assert trained("model=own", "model.target=gated_mlp.GatedMLP", "model.options.hidden=8")[2] == 0
    assert capsys.readouterr().out.count("without a CUDA graph, since a model of your own") == 1


@pytest.mark.parametrize(
    "keys", [["model.clauses=similarity"], ["model.clauses=learned"], ["model=sasrec"]], ids=" ".join
)
def test_a_next_item_step_is_replayed_too(device, log, monkeypatch, capsys, keys):
    job = compose_job(
        "manas", [f"data.path={log}", *SMALL_SEQUENCE, "train.precision=fp32", "train.negatives=64", *keys]
    )
    alone = World.alone(device)

    def trained(replayed):
        # The eager steps must keep their fixed shapes, or they would draw other dropout masks.
        monkeypatch.setattr(replay, "_WARM_UP", 3 if replayed else STEPS)
        learner = SequenceLearner(load_log(job, alone), job, 0, alone)
        list(learner.steps(STEPS))
        return torch.cat([tile.open().flatten() for tile in learner.network.weights()]), learner.replayed_steps

    (weights, replays), (eager_weights, _) = trained(True), trained(False)
    assert "without a CUDA graph" not in capsys.readouterr().out
    assert replays >= STEPS // 2 and (weights - eager_weights).abs().max() < 2e-3
