"""Every model with every selector, on sharded tables."""

import functools

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torchrec import EmbeddingBagCollection

from fieldcut.configs.compose import compose_job
from fieldcut.configs.derived import named_settings
from fieldcut.models.registry import MODELS
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.demo import USELESS, demo_rows
from fieldcut.pipeline.clicks.holdout import Holdout
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.search import run_search, start_search
from fieldcut.pipeline.runtime.memory import Needs
from fieldcut.pipeline.training.checkpoints import Checkpoints
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.tables import load_tables
from tests.helpers import QUICK, scores_in, slow_but, write

SHORT = ("train.epochs=3", "train.tensorboard=false")
EVERY_MODEL = slow_but(["deepfm"], MODELS)


@pytest.mark.parametrize("model", EVERY_MODEL)
def test_a_model_is_searched_pruned_saved_and_used(model, run, clicks, tmp_path):
    keys = ["budget.memory=20%", "budget.fields=8", "verdict.seeds=1", "data.fields.site.width=6", "selection.pace=0.5"]
    result = run("select", f"data.path={clicks}", f"model={model}", *SHORT, *keys, out=tmp_path / "run")
    assert result["pruned"]["embedding_bytes"] <= result["full"]["embedding_bytes"] / 5
    assert result["pruned"]["embedding_bytes"] == result["curve"]["chosen"]["memory"]
    tables = load_tables(tmp_path / "run/pruned.yaml")
    assert sorted(name for table in tables for name in table.feature_names) == sorted(
        result["kept"] * (1 + MODELS[model].wide)
    )
    EmbeddingBagCollection(tables, device=torch.device("meta"))
    rows = demo_rows(12_000)
    run("predict", model_dir=tmp_path / "run/model", input=clicks, output=tmp_path / "scores.parquet")
    assert roc_auc_score(rows["label"], scores_in(tmp_path / "scores.parquet")) > 0.74


@pytest.mark.parametrize("model", EVERY_MODEL)
def test_every_selector_orders_every_field_of_a_model(model, prepared, tmp_path, world):
    dataset = prepared(write(tmp_path / "rows.parquet", demo_rows(600).select(["label", "ad", "price", "device"])))
    job = compose_job("select", [f"model={model}", "budget.fields=1"])
    schema, costs, budget = plan_budget(dataset, job.budget, job.model)
    learner, valid = (
        ClickLearner(dataset, dataset.lanes("train", world, 0), schema, job, 0, world, Needs()),
        Holdout(dataset, "valid", world, 0),
    )
    for name in SELECTORS:
        learner.step, hosted = 0, start_search(learner, valid, costs, budget, 3, settings_of(name))
        search, *_ = run_search(learner, hosted, Checkpoints(Location.of(tmp_path / "none"), 600, world))
        assert sorted(step.move.fields for step in search.steps) == [("ad",), ("device",), ("price",)], name


@functools.cache
def settings_of(name):
    return named_settings("selection", name)


# The controls and PCA are blind to the label's signal, and a model can undo the scale of a noiseless gate.
UNRELIABLE = {"random", "cheapest", "pca", "al2", "al3", "idarts"}


@pytest.mark.parametrize(
    "selector", slow_but(["elimination", "autofield"], sorted(SELECTORS.keys() - UNRELIABLE - {"al1"}))
)
def test_a_selector_keeps_signal_before_noise(selector, run, clicks, tmp_path):
    # AutoField splits the credit between the two copies of the site, which are fourth.
    count = 3 if selector == "autofield" else 4
    keys = [
        f"selection={selector}",
        f"budget.fields={count}",
        "verdict.seeds=0",
        "selection.epochs=4",
        "data.min_count=20",
    ]
    kept = run("select", f"data.path={clicks}", *QUICK, *keys, out=tmp_path)["kept"]
    # In one seed of five, AutoField ranks a field of the pair above the ad.
    assert len(kept) == count and ("ad" in kept or selector == "autofield") and not set(kept) & set(USELESS)


@pytest.mark.slow
def test_a_threshold_decides_the_count_and_a_budget_still_binds(run, clicks, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, "selection=al1", "selection.threshold=0.55", "verdict.seeds=0"]
    keys.append("selection.learning_rate=0.05")
    own = run("select", *keys, out=tmp_path / "own")
    above = {name for name, chances in own["search"]["gates"].items() if chances[-1] > 0.55}
    assert set(own["kept"]) == above and 2 < len(above) < 12 and not own["attempts"]
    for limit in (2, 12):
        result = run("select", f"from_run={tmp_path}/own", *keys, f"budget.fields={limit}", out=tmp_path / str(limit))
        assert set(result["kept"]) <= above and len(result["kept"]) == min(limit, len(above))


def test_cheapest_first_keeps_what_costs_least(run, clicks, tmp_path):
    keys = ["selection=cheapest", "selection.epochs=0.1", "budget.fields=3", "verdict.seeds=0"]
    assert run("select", f"data.path={clicks}", *QUICK, *keys, out=tmp_path)["kept"] == [
        "advertiser",
        "device",
        "ad_format",
    ]


@pytest.mark.slow
def test_a_cheap_model_searches_and_another_is_retrained(run, clicks, tmp_path):
    keys = ["model=deepfm", "selection.model=mlp hidden=[16]", "budget.memory=20%", "verdict.seeds=1"]
    result = run("select", f"data.path={clicks}", *SHORT, *keys, out=tmp_path / "run")
    assert result["pruned"]["embedding_bytes"] <= result["full"]["embedding_bytes"] / 5 and "ad" in result["kept"]
    assert '"name": "deepfm"' in (tmp_path / "run/model/model.json").read_text()
    other = run("train", f"data.path={clicks}", *QUICK, tables=tmp_path / "run/pruned.yaml", out=tmp_path / "mlp")
    assert other["fields"] == result["kept"] and other["embedding_bytes"] < result["pruned"]["embedding_bytes"]
