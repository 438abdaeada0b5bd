"""Reasons, refits, pair counts, attributes, dislikes, and what may be recommended."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.reasons import ranks_after_removing
from fieldcut import FieldcutError
from fieldcut.pipeline.sequences import pair_counts
from fieldcut.pipeline.sequences.demo import demo_log
from fieldcut.pipeline.sequences.pair_counts import PairCounts
from fieldcut.pipeline.serving.recommender import Recommender
from tests.helpers import SMALL_SEQUENCE, slow, write

KEYS = (*SMALL_SEQUENCE, "train.table_learning_rate=0.1")


@pytest.fixture(scope="module")
def trained(run, tmp_path_factory):
    """One user ends on two items that nobody else has."""
    folder = tmp_path_factory.mktemp("clauses")
    late = {"user_id": [-1] * 4, "item_id": ["tea-1", "tea-2", "rare", "rarer"], "timestamp": [1, 2, 3, 4]}
    path = write(folder / "log.parquet", pa.concat_tables([demo_log(800), pa.table(late)]))
    keys = [*KEYS, "train.epochs=4", "train.refit=true"]
    return folder / "run/model", run("manas", f"data.path={path}", *keys, out=folder / "run")


def test_the_served_model_has_learned_each_users_last_items_and_the_judged_ones_have_not(trained):
    model, result = trained
    assert "rarer" in Recommender(model).recommend([["rare"]], k=30)[0].items
    steps = [
        each["steps"] / each["epochs"]
        for each in (result["training"], result["refit"]["training"], result["refit"]["served"])
    ]
    assert steps == sorted(set(steps)) and result["count_weight"] > 0
    assert result["test"]["full"]["ndcg@10"] < result["refit"]["test"]["full"]["ndcg@10"] < 0.6


def test_the_reason_is_a_clause_whose_removal_costs_the_item_its_rank(trained):
    recommender = Recommender(trained[0])
    histories = [[f"tea-{n}", f"toys-{n}", f"tea-{n + 2}", f"toys-{n + 2}"] for n in range(40)]
    for found in recommender.recommend(histories):
        assert all(" and ".join(clause) in found.expression for clause in found.because)
    without_clause, without_others = ranks_after_removing(recommender, histories, deepest=300)
    assert np.median(without_clause) > 5 * np.median(without_others)


def test_pair_counts_are_those_of_a_plain_loop_and_bounded(monkeypatch):
    random = np.random.default_rng(0)
    history, targets, counts = random.integers(2, 9, (300, 3)), random.integers(2, 9, 300), Counter()
    history[:100, 0] = 0
    for items, target in zip(history.tolist(), targets.tolist(), strict=True):
        for distance, item in enumerate(reversed(items), 1):
            counts[item, target] += distance**-0.5 * bool(item)
    rows = pa.table({"history": pa.FixedSizeListArray.from_arrays(history.ravel(), 3), "target": targets})
    monkeypatch.setattr(pair_counts, "_PENDING_PAIRS", 50)
    found, ids = PairCounts.of([rows[:120], rows[120:]], "cpu"), torch.tensor([[0, 4, -5]])
    expected = [0.4 * (np.log1p(counts[5, item]) + 0.6 * np.log1p(counts[4, item])) for item in range(10)]
    pairs, gains = found.followers(ids)
    assert found.toward(ids, torch.arange(10)[None]).sum(1)[0].tolist() == pytest.approx(expected)
    assert torch.zeros(10).index_add(0, pairs.items, gains).tolist() == pytest.approx(expected)
    monkeypatch.setattr(pair_counts, "MOST_FOLLOWERS", 2)
    kept = PairCounts.of([rows], "cpu").followers(torch.tensor([[5]]))[0].items.tolist()
    assert kept == sorted(sorted(range(10), key=lambda item: -counts[5, item])[:2])


def test_the_counting_model_follows_the_generated_log(run, log, tmp_path):
    result = run("manas", f"data.path={log}", "model=counts", "train.refit=false", out=tmp_path)
    assert result["test"]["full"]["hr@10"] > 0.4 > 0.1 > result["training"]["history"][0]["full/hr@10"]
    assert Recommender(tmp_path / "model").recommend([["tea-1"]], k=1)[0].because == [None]


def test_candidates_and_exclusions_keep_the_order_and_the_scores(trained):
    recommender, histories = Recommender(trained[0]), [["tea-1", "toys-4"], ["unknown"]]
    whole = recommender.recommend(histories, k=1000)
    candidates = [*whole[0].items[::7], "tea-1", "unknown"]
    limited = recommender.recommend(histories, k=1000, candidates=candidates, exclude=candidates[:2])
    for every, own in zip(whole, limited, strict=True):
        kept = [place for place, item in enumerate(every.items) if item in candidates[2:]]
        assert own.items == [every.items[place] for place in kept] and own.because == [every.because[n] for n in kept]
        assert own.scores == pytest.approx([every.scores[place] for place in kept], abs=1e-4)
    assert [own.items for own in recommender.recommend(histories, candidates=[])] == [[], []]


def test_lists_of_items_hold_for_everyone_or_for_the_users_beside_them(run, trained, tmp_path):
    rows = {"user_id": ["a", "b", "c"], "item_id": ["tea-1", "toys-1", "new"], "timestamp": [1, 1, 1]}
    keys = {"model_dir": trained[0], "input": write(tmp_path / "log.parquet", rows), "output": tmp_path / "top.parquet"}

    def recommended(**lists):
        for name, columns in lists.items():
            pa.csv.write_csv(pa.table(columns), tmp_path / f"{name}.csv")
        run("recommend", **keys, **{name: tmp_path / f"{name}.csv" for name in lists})
        top = pq.read_table(tmp_path / "top.parquet").to_pydict()
        return sorted(map(":".join, zip(top["user_id"], top["item_id"], strict=True)))

    stock, own = {"item_id": ["tea-1", "tea-2"]}, {"user_id": ["b", "c"], "item_id": ["tea-2", "tea-1"]}
    assert recommended(candidates=stock, exclude=own) == ["a:tea-2", "b:tea-1", "c:tea-2"]
    assert recommended(candidates=own) == ["b:tea-2", "c:tea-1"]
    assert recommended(candidates=own, exclude={"item_id": ["tea-1", "gone"]}) == ["b:tea-2"]
    for columns, message in (({"sku": ["tea-1"]}, "item_id"), ({"item_id": ["TEA-1"]}, "none of the items")):
        for key in ("candidates", "exclude"):
            with pytest.raises(FieldcutError, match=message):
                recommended(**{key: columns})


def topics(names):
    of_items = [name.split("-")[0] for name in names]
    return {
        "item_id": names,
        "topic": of_items,
        "tags": [f"all|{own[0]}" for own in of_items],
        "price": np.arange(len(names)) % 7 + 0.5,
    }


@pytest.mark.parametrize("model", ["manas", slow("sasrec")])
def test_attributes_let_a_new_item_be_recommended_to_those_who_like_its_kind(run, log, tmp_path, model):
    names = [*pq.read_table(log)["item_id"].unique().to_pylist(), "tea-new", "toys-new"]
    pa.csv.write_csv(pa.table(topics(names)), tmp_path / "items.csv")
    run("manas", f"data.path={log}", f"data.items={tmp_path}/items.csv", f"model={model}", *KEYS, out=tmp_path / "run")
    tea, toys = Recommender(tmp_path / "run/model").recommend([["tea-1", "tea-3"], ["toys-new"]], k=1000)
    assert tea.items.index("tea-new") < min(100, tea.items.index("toys-new"))
    assert sum(item.startswith("toys") for item in toys.items[:20]) > 15


@pytest.mark.parametrize(
    ("columns", "message"),
    [(topics(["a-1", "a-2"]), "is in the log"), ({"item_id": ["tea-1", "tea-2"], "name": ["x", "y"]}, "No two items")],
)
def test_a_table_of_items_that_tells_nothing_is_refused(run, log, tmp_path, columns, message):
    with pytest.raises(FieldcutError, match=message):
        run(
            "manas",
            f"data.path={log}",
            f"data.items={write(tmp_path / 'items.parquet', columns)}",
            out=tmp_path / "run",
        )


def test_a_dislike_is_no_target_and_turns_the_recommendation(run, tmp_path):
    """Who likes a probe goes on to its left neighbour, and who dislikes it to its right one."""
    random, rows = np.random.default_rng(0), []
    for user in range(400):
        for step, probe in enumerate(random.permutation(8)[:4].tolist()):
            likes = bool(random.integers(2))
            rows += [
                (user, f"probe-{probe}", 2 * step, 5 if likes else 1),
                (user, f"{'left' if likes else 'right'}-{probe}", 2 * step + 1, None),
            ]
    columns = dict(zip(("user_id", "item_id", "timestamp", "stars"), map(list, zip(*rows, strict=True)), strict=True))
    keys = [
        f"data.path={write(tmp_path / 'log.parquet', columns)}",
        *KEYS,
        "train.epochs=8",
        "train.patience=8",
        "model.dropout=0",
        "train.learning_rate=0.02",
    ]
    result = run("manas", *keys, "data.rating=stars", "data.like_above=3", out=tmp_path / "run")
    assert result["data"]["dislikes"] == columns["stars"].count(1) and result["data"]["rows"]["test"] == 400
    histories = [[f"probe-{probe}"] for probe in range(8)]
    recommender = Recommender(tmp_path / "run/model")
    liked, disliked = (recommender.recommend(histories, k=1, dislikes=own) for own in (None, histories))
    assert [(own.items, other.items) for own, other in zip(liked, disliked, strict=True)] == [
        ([f"left-{n}"], [f"right-{n}"]) for n in range(8)
    ]
    assert disliked[0].expression == "not probe-0"
    with pytest.raises(FieldcutError, match="go together"):
        run("manas", *keys, "data.rating=stars")
