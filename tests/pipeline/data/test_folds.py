"""Which rows each fold has, which of them a search may see, and when there are no folds."""

import numpy as np
import pyarrow as pa
import pytest

from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.clicks.folds import Folds
from fieldcut.pipeline.clicks.results import tolerance_of
from tests.helpers import splits_of, stored, write

ROWS = 6000


def columns(rows=ROWS):
    """A row's weight tells its number."""
    random = np.random.default_rng(0)
    site, user = random.integers(8, size=rows), random.integers(rows // 15, size=rows)
    label = random.random(rows) < 0.2 + site / 20
    return pa.table({"label": label, "site_id": site, "user_id": user, "weight": 1 + np.arange(rows) / 2**16})


def numbers(dataset, split):
    return set(np.rint((stored(dataset, split, "weight")["weight"].to_numpy() - 1.0) * 2**16).astype(int).tolist())


def given(folder, rows):
    for split, part in (("train", rows[:4800]), ("valid", rows[4800:5400]), ("test", rows[5400:])):
        write(folder / f"{split}.parquet", part)
    return splits_of(folder)


@pytest.fixture
def folds_of(prepared, world):
    def folds_of(*keys):
        keys = ("data.weight=weight", *keys)
        dataset = prepared(None, *(key for key in keys if key.startswith("data.")))
        job = compose_job("select", ["budget.tolerance=0.01", *keys])
        return Folds(dataset, job.data, job.verdict, tolerance_of(job.budget), Cache(), world)

    return folds_of


@pytest.mark.parametrize("split", ["random", "group", "given"])
def test_every_row_judges_once_and_never_a_search_that_saw_it(folds_of, tmp_path, split):
    rows = columns()
    keys = [f"data.path={write(tmp_path / 'rows.parquet', rows)}", f"data.split={split}", "data.group=user_id"]
    folds = folds_of(*(given(tmp_path, rows) if split == "given" else keys))
    datasets = [folds.dataset(fold) for fold in range(folds.count)]
    assert sorted(number for each in datasets for number in numbers(each, "test")) == list(range(ROWS))
    for each in datasets:
        train, valid, test = (numbers(each, name) for name in ("train", "valid", "test"))
        assert len(train | valid | test) == len(train) + len(valid) + len(test) == ROWS and len(train) > 0.7 * ROWS
        users = (set(rows["user_id"].take(list(own)).to_pylist()) for own in (train, test))
        assert set.isdisjoint(*users) == (split == "group")
    searched = folds.for_search(5)
    seen, judging = numbers(searched, "train") | numbers(searched, "valid"), [numbers(d, "test") for d in datasets[:5]]
    assert len(seen) + sum(map(len, judging)) == len(seen.union(*judging)) == ROWS
    assert (folds.count, folds.inflation(10)) == (10, 2) and 1.4 < folds.inflation(5) < 1.6


def test_folds_by_time_learn_only_from_the_past(folds_of, tmp_path):
    days = np.arange(ROWS) * 20 // ROWS
    rows = columns().append_column("ts", pa.array(days * 86400 + 1_700_006_400, pa.timestamp("s")))
    folds = folds_of(f"data.path={write(tmp_path / 'rows.parquet', rows.append_column('promo_id', [days]))}")
    end = ROWS
    for fold in range(folds.count):
        train, valid, test = (sorted(numbers(folds.dataset(fold), name)) for name in ("train", "valid", "test"))
        assert train + valid + test == list(range(end)) and len(test) == ROWS // 10
        schema = folds.dataset(fold).schema
        assert len(schema.vocabularies[schema.table_of["promo_id"].name]) == len(set(days[train]))
        end = test[0]
    assert max(numbers(folds.for_search(5), "valid")) < end
    assert (folds.count, folds.inflation(5)) == (5, 1)


def later_clicks(rows):
    return rows.set_column(
        0, "label", [rows["label"].to_numpy() ^ (np.arange(ROWS) >= 5400) & (rows["site_id"].to_numpy() < 2)]
    )


@pytest.mark.parametrize(
    "arrange",
    [
        lambda rows: rows.sort_by("user_id"),
        later_clicks,
        lambda rows: rows.take(np.r_[0:2400, 0:2400, 4800:ROWS]),
    ],
    ids=["other users", "other clicks", "copied training rows"],
)
def test_given_splits_that_differ_are_never_mixed(folds_of, tmp_path, arrange):
    assert folds_of(*given(tmp_path, arrange(columns()))).count == 1


@pytest.mark.parametrize(
    ("key", "count", "after_search"),
    [
        ("budget.tolerance=0.01", 10, 5),
        ("budget.tolerance=0.001", 10, 1),
        ("budget.tolerance=0.2", 3, 1),
        ("verdict.folds=3", 3, 3),
        ("verdict.seeds=3", 1, 1),
    ],
)
def test_a_search_gives_up_rows_only_for_a_usable_interval(folds_of, tmp_path, key, count, after_search):
    folds = folds_of(f"data.path={write(tmp_path / 'rows.parquet', columns())}", key)
    assert (folds.count, folds.count_after_search) == (count, after_search)
