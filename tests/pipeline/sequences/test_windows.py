import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fieldcut import FieldcutError
from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.sequences import raw_log
from fieldcut.pipeline.sequences.demo import demo_log
from fieldcut.pipeline.sequences.trials import load_log
from tests.helpers import stored, write


@pytest.fixture
def windows(world):
    """Each split's rows in the log's own item ids. The two halves of validation are joined."""

    def windows(path, *keys):
        dataset = load_log(compose_job("manas", [f"data.path={path}", "model.history=4", *keys]), world)
        names, found = [None, None, *dataset.vocabulary.entries["value"].to_pylist()], {}
        for split, encoded in dataset.splits.items():
            rows = pa.concat_tables(pq.read_table(dataset.folder.path + "/" + file) for file, _ in encoded.files)
            found.setdefault(split.replace("reward", "valid"), []).extend(
                {key: tuple(names[id] for id in np.atleast_1d(ids) if id) for key, ids in row.items()}
                for row in rows.to_pylist()
            )
        return found

    return windows


def pairs(rows):
    return Counter((row["history"], *row["target"]) for row in rows)


def by_user(log):
    rows = sorted(log.to_pylist(), key=lambda row: (row["user_id"], row["timestamp"]))
    return [list(group) for _, group in itertools.groupby(rows, lambda row: row["user_id"])]


def window(items, place):
    return tuple(items[max(place - 4, 0) : place]), items[place]


@pytest.mark.parametrize("repeats", ["drop", "keep"])
def test_leave_one_out_equals_a_plain_loop_in_many_groups(windows, tmp_path, monkeypatch, repeats):
    monkeypatch.setattr(raw_log, "_GROUP_ROWS", 300)
    random = np.random.default_rng(0)
    log = pa.table({"user_id": random.integers(400, size=2000), "timestamp": random.permutation(2000)})
    log = log.append_column("item_id", [random.zipf(1.3, 2000).clip(max=300).astype(str)])
    expected = {"train": Counter(), "valid": Counter(), "test": Counter()}
    for rows in by_user(log):
        items = [row["item_id"] for row in rows]
        items = list(dict.fromkeys(items)) if repeats == "drop" else items
        for place in range(1, len(items)):
            split = {1: "test", 2: "valid"}.get(len(items) - place, "train") if len(items) > 2 else "train"
            expected[split][window(items, place)] += 1
    expected |= {"valid_targets": expected["valid"], "test_targets": expected["test"]}
    found = windows(write(tmp_path / "log.parquet", log), f"data.repeats={repeats}")
    assert {split: pairs(rows) for split, rows in found.items()} == expected


def test_negatives_are_distinct_untouched_and_the_same_for_every_model(windows, tmp_path):
    path = write(tmp_path / "log.parquet", demo_log(200))
    test = windows(path)["test"]
    for row in test:
        assert len(set(row["negatives"])) == 99
        assert set(row["negatives"]).isdisjoint([*row["seen"], *row["target"]])
        assert row["seen"][-4:] == row["history"]
    other = windows(path, "model=manas_paper", "model.history=2")["test"]
    assert sorted(row["negatives"] for row in other) == sorted(row["negatives"] for row in test)


def test_a_training_negative_avoids_training_items_and_knows_no_held_out_one(windows, tmp_path):
    log = {"user_id": np.repeat(range(20), 6), "item_id": np.arange(120), "timestamp": np.arange(120)}
    for row in windows(write(tmp_path / "log.parquet", log), "model=manas_paper")["train"]:
        first = int(row["target"][0]) // 6 * 6
        assert row["seen"] == tuple(map(str, range(first, first + 4)))


def test_a_cut_in_time_trains_on_nothing_later_than_what_it_tests(windows, tmp_path):
    random = np.random.default_rng(0)
    log = {"user_id": random.integers(50, size=1000), "item_id": np.arange(1000), "timestamp": np.arange(1000)}
    found = windows(write(tmp_path / "log.parquet", log), "data.protocol=time")
    times = {split: [int(row["target"][0]) for row in rows] for split, rows in found.items()}
    assert max(times["train"]) < 800 <= min(times["valid"]) and max(times["valid"]) < 900 <= min(times["test"])
    assert len(times["test"]) == len(set(log["user_id"][900:]))
    assert all(int(item) < int(row["target"][0]) for rows in found.values() for row in rows for item in row["history"])


def test_tied_times_give_the_same_windows_in_any_order_and_format(windows, tmp_path):
    log = demo_log(200)
    days = (log["timestamp"].to_numpy() // (3 * 86_400)).astype("datetime64[D]")
    log = log.set_column(2, "timestamp", [days])
    pyarrow.csv.write_csv(log.take(np.random.default_rng(0).permutation(len(log))), tmp_path / "log.csv")
    plain, shuffled = windows(write(tmp_path / "log.parquet", log)), windows(tmp_path / "log.csv")
    assert all(pairs(plain[split]) == pairs(shuffled[split]) for split in plain)


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({}, ["data.item=item"], "no column 'item'.*Did you mean 'item_id'"),
        ({"timestamp": [None] * 60}, [], "'timestamp': an interaction has no time"),
        ({"timestamp": ["03/04/2020"] * 60}, [], "data.order_format"),
        ({"user_id": range(60)}, [], "leave no train rows"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(windows, tmp_path, change, keys, message):
    log = {"user_id": np.arange(60) // 6, "item_id": np.arange(60), "timestamp": np.arange(60)} | change
    with pytest.raises(FieldcutError, match=message):
        windows(write(tmp_path / "log.parquet", log), *keys)


@pytest.mark.parametrize(("name", "held_out"), [("beauty", (10_980, 15_201)), ("cell-phones", (9937, 15_873))])
def test_the_authors_split_gives_their_training_file(world, shared, name, held_out):
    keys = [f"data.path={shared}/amazon-{name}/interactions.parquet", "data.order=position", "data.protocol=authors"]
    dataset = load_log(compose_job("manas", [*keys, "model.history=4"]), world)
    theirs_of_ours = np.r_[0, 0, np.argsort(np.argsort(dataset.vocabulary.entries["value"].to_pylist())) + 1]
    ours = pq.read_table(f"{dataset.folder.path}/windows/train-0.parquet")
    rows = theirs_of_ours[np.column_stack([ours["history"].to_pylist(), ours["target"]])]
    theirs = pq.read_table(shared / f"amazon-{name}/manas_train.parquet").to_pylist()
    assert Counter(map(tuple, rows.tolist())) == Counter(
        (*map(int, row["sequence"].split(",")), row["iid"]) for row in theirs
    )
    assert (dataset.splits["reward"].rows + dataset.splits["valid"].rows, dataset.splits["test"].rows) == held_out


def test_with_ratings_the_last_two_likes_are_held_out_and_no_dislike_is_a_target(world, tmp_path):
    stars = [5, 1, 4, 5, 2, 5, 1]
    rows = {"user_id": np.repeat(np.arange(20), 7), "item_id": [*range(7)] * 20, "timestamp": [*range(7)] * 20}
    keys = [f"data.path={write(tmp_path / 'log.parquet', rows | {'stars': stars * 20})}", "model.history=3"]
    dataset = load_log(compose_job("manas", [*keys, "data.rating=stars", "data.like_above=3"]), world)
    ids = dataset.vocabulary.ids(pa.array(range(7))) * np.where(np.array(stars) > 3, 1, -1)
    for split, history, target in (("train", [0, *ids[:2]], 2), ("valid", ids[:3], 3), ("test", ids[2:5], 5)):
        found = stored(dataset, split, "history", "target").to_pylist()
        assert {(*row["history"], row["target"]) for row in found} == {(*history, ids[target])}
