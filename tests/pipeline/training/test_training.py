import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fieldcut import FieldcutError
from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.clicks.holdout import Holdout
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.search import start_search
from fieldcut.pipeline.data.fields.encode import Bags
from fieldcut.pipeline.data.stream.batches import Loader
from fieldcut.pipeline.runtime.memory import Needs
from fieldcut.pipeline.serving.features import jagged
from fieldcut.pipeline.training.loop import checked
from tests.helpers import QUICK, cycle, labelled, scores_in, splits_of, write


@pytest.fixture
def learner_for(world):
    def learner_for(dataset, *overrides):
        return ClickLearner(
            dataset,
            dataset.lanes("train", world, 0),
            dataset.schema,
            compose_job("train", overrides),
            0,
            world,
            Needs(),
        )

    return learner_for


def whole_state(learner):
    network = learner.network
    tensors = [shard.weights for shard in network.tables.shards]
    tensors += learner.accumulators()
    tensors += [*network.model.state_dict().values(), *(parameter.grad for parameter in network.model.parameters())]
    return [
        tensor.clone()
        for tensor in tensors + [t for state in learner.optimisers[0].state.values() for t in state.values()]
    ]


@pytest.mark.parametrize("name", ["autofield", "elimination"])
def test_a_controller_step_leaves_the_model_bit_for_bit(name, prepared, clicks, learner_for, world):
    dataset = prepared(clicks)
    job = compose_job("select", ["budget.memory=20%", f"selection={name}"])
    _, costs, budget = plan_budget(dataset, job.budget, job.model)
    learner = learner_for(dataset, "model.batch_norm=true")
    search = start_search(learner, Holdout(dataset, "valid", world, 0), costs, budget, 12, job.selection)
    untouched = search.selector.keep_probabilities()
    assert any("running_mean" in key for key in learner.network.model.state_dict())
    for _ in learner.steps(12):
        before = whole_state(learner)
        search.step(learner.last_batch)
        assert all(map(torch.equal, before, whole_state(learner)))
    assert not torch.equal(search.selector.keep_probabilities(), untouched)


def test_one_update_has_the_configured_size_in_every_table(prepared, tmp_path, learner_for):
    columns = labelled(flag=cycle([True]), amount=cycle([0.5, 1.5]), many=(np.arange(2000) % 150).astype(str))
    dataset = prepared(write(tmp_path / "rows.parquet", columns))
    learner = learner_for(dataset, "train.table_learning_rate=0.3", "train.table_damping=1e-9")
    before = [shard.weights.clone() for shard in learner.network.tables.shards]
    list(learner.steps(1))
    assert len(before) == 4
    for shard, old in zip(learner.network.tables.shards, before, strict=True):
        # Row-wise Adagrad's first step moves a row by the learning rate, as a root mean square.
        moves = (shard.weights - old).square().mean(dim=1).sqrt()
        assert moves[moves > 0].median().item() == pytest.approx(0.3, rel=0.01)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_a_field_that_is_empty_for_a_whole_batch_pools_to_zeros(pooling, prepared, tmp_path, learner_for, world):
    path = write(tmp_path / "rows.parquet", labelled(tags=cycle([["a", "b"]])))
    dataset = prepared(path, f"data.fields.tags.pooling={pooling}")
    bags = {"site": Bags(np.array([2, 3]), None, np.arange(3)), "tags": Bags(np.empty(0, int), None, np.zeros(3, int))}
    pooled = learner_for(dataset).network.tables(jagged(bags, 0, 2, 2, dataset.schema.weighted, world.device), 2)
    assert pooled["tags"].eq(0).all() and pooled["site"].ne(0).all()
    pooled.values().sum().backward()


def test_a_non_finite_loss_names_its_step():
    with pytest.raises(FieldcutError, match="not finite at step 21"):
        list(checked(torch.tensor([1.0] * 20 + [math.inf] * 40)))


def test_a_diverging_run_writes_no_result(run, clicks, tmp_path):
    with pytest.raises(FieldcutError, match="not finite"):
        run("train", f"data.path={clicks}", *QUICK, "train.learning_rate=1e30", out=tmp_path)
    assert not (tmp_path / "result.json").exists()


def test_training_stops_early_and_restores_the_best_weights(run, clicks, tmp_path):
    overfitting = ["data.min_count=1", "train.rare_id_dropout=0", "model.dropout=0", "train.table_damping=0.001"]
    result = run("train", f"data.path={clicks}", *overfitting, out=tmp_path)
    (board,) = (tmp_path / "tensorboard").iterdir()
    events = EventAccumulator(str(board), {"tensors": 0}).Reload().Tensors("valid/logloss")
    losses = {event.step: event.tensor_proto.float_val[0] for event in events}
    assert result["training"]["best_step"] == min(losses, key=losses.get) < max(losses)
    assert result["training"]["epochs"] < 20
    assert result["valid"]["logloss"] == pytest.approx(min(losses.values()), abs=1e-6)


def test_the_same_seed_gives_the_same_model_and_another_does_not(run, clicks, tmp_path):
    first, again, other = (
        run("train", f"data.path={clicks}", *QUICK, seed=seed, out=tmp_path / name)["test"]
        for name, seed in (("first", 3), ("again", 3), ("other", 4))
    )
    assert first == again != other


def test_a_model_that_learns_nothing_gets_a_warning(run, tmp_path):
    path = write(tmp_path / "rows.parquet", {"label": cycle([0, 1]), "same": cycle(["x"])})
    warnings = run("train", f"data.path={path}", *QUICK, out=tmp_path / "run")["warnings"]
    assert any("same score" in warning for warning in warnings)


def test_test_rows_of_one_class_report_no_auc(run, tmp_path):
    for split in ("train", "valid", "test"):
        write(tmp_path / f"{split}.parquet", labelled(**{"label": cycle([0])} if split == "test" else {}))
    assert run("train", *splits_of(tmp_path), *QUICK, out=tmp_path / "run")["test"]["auc"] is None


@pytest.mark.parametrize("batch_size", [1, 63, 100_000])
def test_evaluation_counts_every_row_once(prepared, tmp_path, world, batch_size):
    dataset = prepared(write(tmp_path / "rows.parquet", labelled()))
    batches = Loader(dataset.lanes("test", world, 0), dataset.schema, False).batches(batch_size)
    assert sorted(torch.cat([batch.row_keys for batch in batches]).tolist()) == list(range(dataset.splits["test"].rows))


def test_row_weights_reach_training_and_the_metrics(run, tmp_path):
    # By count a site's clicks are even. By weight, 90% of a's rows are clicks and 10% of b's.
    columns = {"label": cycle([1, 0, 1, 0], 8000), "site": cycle(list("aabb"), 8000), "w": cycle([9, 1, 1, 9], 8000)}
    for split in ("train", "valid", "test"):
        write(tmp_path / f"{split}.parquet", columns)
    result = run("train", *splits_of(tmp_path), "data.weight=w", "train.tensorboard=false", out=tmp_path / "run")
    run("predict", model_dir=tmp_path / "run/model", input=tmp_path / "test.parquet", output=tmp_path / "s.parquet")
    scores = scores_in(tmp_path / "s.parquet")
    assert scores[:4].tolist() == pytest.approx([0.9, 0.9, 0.1, 0.1], abs=0.02)
    assert result["test"]["auc"] == pytest.approx(roc_auc_score(columns["label"], scores, sample_weight=columns["w"]))


def test_scores_from_downsampled_negatives_are_true_rates(run, tmp_path):
    rows = demo_rows(40_000)
    labels = rows["label"].to_numpy()
    sampled = write(tmp_path / "sampled.parquet", rows.filter((labels == 1) | (np.arange(len(rows)) % 4 == 0)))
    result = run("train", f"data.path={sampled}", "data.negative_rate=0.25", *QUICK, out=tmp_path / "run")
    run(
        "predict",
        model_dir=tmp_path / "run/model",
        input=write(tmp_path / "all.parquet", rows),
        output=tmp_path / "s.parquet",
    )
    assert scores_in(tmp_path / "s.parquet").mean() == pytest.approx(labels.mean(), rel=0.1)
    assert result["test"]["click_ratio"] == pytest.approx(1, abs=0.1)
