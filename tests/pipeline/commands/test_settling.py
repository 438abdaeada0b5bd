"""Verdicts that go on over folds, and the search and verdict within groups."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.data.sources.hashing import mix, unit_interval
from tests.helpers import QUICK, slow, write

# Its 1,200 test rows hold too few clicks for this tolerance, and five times as many hold enough.
KEYS = (*QUICK, "budget.tolerance=0.01", "train.precision=fp32")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rows = demo_rows(12_000).select(["label", "ad", "site", "position", "price", "browser"])
    return write(tmp_path_factory.mktemp("rows") / "rows.parquet", rows)


@pytest.fixture(scope="module")
def selected(run, path, tmp_path_factory):
    out = tmp_path_factory.mktemp("selected")
    return out, run("select", f"data.path={path}", *KEYS, "budget.fields=4", out=out)


def test_folds_settle_what_the_test_rows_cannot(run, selected, tmp_path):
    out, result = selected
    verdict, rows = result["verdict"], result["data"]["rows"]
    assert (result["dropped"], verdict["outcome"], verdict["folds"]) == (["browser"], "safe", 5)
    assert result["search"]["rows"] + rows["valid"] + verdict["rows"] == 12_000
    assert result["pruned"]["mean"]["auc"] - result["full"]["mean"]["auc"] == pytest.approx(verdict["auc_delta"])
    fixed = run("select", "budget.fields=4", "verdict.seeds=3", from_run=out, out=tmp_path)
    assert [fixed["verdict"][key] for key in ("outcome", "seeds", "rows")] == ["inconclusive", 3, rows["test"]]
    assert fixed["pruned"]["auc"] == result["pruned"]["auc"]


def test_a_clear_case_takes_three_seeds(run, selected, tmp_path, capsys):
    verdict = run("select", "budget.fields=1", from_run=selected[0], out=tmp_path)["verdict"]
    assert (verdict["outcome"], verdict["seeds"], capsys.readouterr().out.count("Trained")) == ("worse", 3, 3)


def test_the_dry_run_states_the_limit_and_spares_the_rows_of_an_earlier_search(run, path, selected, capsys):
    for keys, limit in (
        (["drop=[browser]"], "24 trainings in all (10 folds"),
        ([f"cut={selected[0]}/pruned.yaml"], "22 trainings in all (5 folds"),
        (["drop=[browser]", "verdict.folds=1"], "20 trainings in all (10 seeds"),
    ):
        run("compare", f"data.path={path}", *KEYS, *keys, "dry_run=true")
        printed = " ".join(capsys.readouterr().out.split())
        assert "0 search and 6 trainings" in printed and limit in printed


@pytest.mark.slow
def test_the_labels_of_rows_that_judge_change_no_choice(run, path, tmp_path):
    rows, places = pq.read_table(path), unit_interval(mix(mix(np.arange(12_000))))
    flipped = rows.set_column(0, "label", [rows["label"].to_numpy() ^ ((places < 0.4) | (places >= 0.9))])
    first, second = (
        run("select", f"data.path={own}", *KEYS, "selection.epochs=2", out=tmp_path / name)
        for name, own in (("first", path), ("second", write(tmp_path / "flipped.parquet", flipped)))
    )
    assert (first["kept"], first["attempts"]) == (second["kept"], second["attempts"]) and first["attempts"]
    assert first["full"]["auc"] != second["full"]["auc"]


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    """`mood` is the user's, and decides most. `item` decides the order that each user sees."""
    random, rows = np.random.default_rng(0), 20_000
    user, item, noise = random.integers(200, size=rows), *random.integers(12, size=(2, rows))
    logit = np.linspace(-3, 3, 10)[user % 10] + np.linspace(-0.9, 0.9, 12)[item]
    columns = {"label": random.logistic(size=rows) < logit, "user": user, "mood_id": user % 10}
    path = write(tmp_path_factory.mktemp("users") / "rows.parquet", columns | {"item_id": item, "noise_id": noise})
    return [f"data.path={path}", "data.fields.user.kind=ignore", "data.valid_share=0.2", *QUICK, "budget.fields=1"]


@pytest.mark.parametrize("split", ["random", slow("group")])
def test_gauc_keeps_the_field_that_orders_a_users_rows(run, users, tmp_path, split):
    keys = [*users, "data.group=user", f"data.split={split}"]
    assert run("select", *keys, "verdict.seeds=0", out=tmp_path / "auc")["kept"] == ["mood_id"]
    result = run("select", *keys, "budget.metric=gauc", "verdict.seeds=2", out=tmp_path / "gauc")
    changes, reasons = result["verdict"]["changes"], {field["name"]: field["reason"] for field in result["fields"]}
    assert result["kept"] == ["item_id"] and reasons["mood_id"] == "little help within groups"
    assert changes["auc"]["delta"] < -0.1 and abs(changes["group_auc"]["delta"]) < 0.03
    assert result["verdict"]["outcome"] != "worse" and "AUC per group" in (tmp_path / "gauc/report.html").read_text()
    with pytest.raises(FieldcutError, match=r"another budget\.metric"):
        run("select", "budget.metric=gauc", from_run=tmp_path / "auc", out=tmp_path / "other")


def test_gauc_needs_groups(run, users, tmp_path):
    with pytest.raises(FieldcutError, match=r"Add data\.group"):
        run("select", *users, "budget.metric=gauc", out=tmp_path)
