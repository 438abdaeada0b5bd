"""Labels that leak into a field, and rows that leak across a split."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from fieldcut import FieldcutError
from tests.helpers import labelled, splits_of, total_rows, write

ROWS = 6000
LEAKS = {
    "copy": lambda label, some, random: label,
    "noisy score": lambda label, some, random: 4.5 * label + random.normal(size=ROWS),
    "seconds watched": lambda label, some, random: np.where(some, random.gamma(2, 20, ROWS), 0),
    "milliseconds watched": lambda label, some, random: np.where(
        some, random.integers(5000, 10**6, ROWS), random.integers(300, size=ROWS)
    ),
    "order id": lambda label, some, random: pa.array([f"o{row}" for row in range(ROWS)], mask=~some),
    "status": lambda label, some, random: np.where(some, "bought", random.choice(["a", "b", "c"], ROWS)),
    "time of click": lambda label, some, random: pa.array(
        1_700_000_000 + np.arange(ROWS) * 99, pa.timestamp("s"), mask=~some
    ),
    "tag": lambda label, some, random: [["a", "b", *["paid"] * int(each)] for each in some],
}


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_a_leak_is_flagged_at_any_click_rate(prepared, tmp_path, leak, rate):
    random = np.random.default_rng(0)
    label = (random.random(ROWS) < rate).astype(int)
    column = LEAKS[leak](label, (label == 1) & (random.random(ROWS) < 0.6), random)
    profile = prepared(write(tmp_path / "rows.parquet", labelled(ROWS, label=label, x=column))).profile
    assert profile["x"].leak and not profile["site"].leak


def test_a_copy_of_a_dozen_clicks_stops_select(run, tmp_path):
    label = (np.random.default_rng(1).random(4000) < 0.004).astype(int)
    with pytest.raises(FieldcutError, match=r"'x' gives away the label.*budget.ban=\[x\]"):
        run(
            "select",
            f"data.path={write(tmp_path / 'rows.parquet', labelled(4000, label=label, x=label))}",
            out=tmp_path / "run",
        )


@pytest.mark.parametrize("shift", [-7, -3, 0, 3])
def test_strong_and_rare_fields_are_no_leaks(prepared, tmp_path, shift):
    random = np.random.default_rng(0)
    number, user = random.normal(size=40_000), random.integers(300, size=40_000)
    for name, logit in (("number", 2 * number), ("user", random.normal(0, 2, 300)[user])):
        columns = {"label": random.logistic(size=40_000) < logit + shift, "number": number, "user_id": user}
        columns["rare_id"] = random.integers(6000, size=40_000)
        assert not any(field.leak for field in prepared(write(tmp_path / f"{name}.parquet", columns)).profile.values())


@pytest.mark.parametrize("name", ["criteo", "census", "movielens-1m"])
def test_real_data_has_neither_leaks_nor_copies(prepared, shared, name):
    dataset = prepared(None, *splits_of(shared / "splits" / name))
    assert not dataset.test_reused and not any(field.leak for field in dataset.profile.values())


def events(rows, seed=0, values=10**6):
    return pa.table(labelled(rows, seed, ip=np.random.default_rng(seed + 99).integers(values, size=rows).astype(str)))


def save_splits(folder, **splits):
    for name, rows in ({"train": events(3000), "valid": events(500, 1), "test": events(500, 2)} | splits).items():
        write(folder / f"{name}.parquet", rows)
    return splits_of(folder)


def test_a_file_that_is_there_twice_is_refused_in_any_format(prepared, tmp_path):
    write(tmp_path / "a.parquet", events(2000, values=5))
    pyarrow.csv.write_csv(events(2000, values=5), tmp_path / "a.csv")
    with pytest.raises(FieldcutError, match=r"a\.parquet holds the same rows as .*a\.csv.*data.duplicates=allow"):
        prepared(tmp_path)
    assert total_rows(prepared(tmp_path, "data.duplicates=allow")) == 4000


@pytest.mark.parametrize("copies", [2, 3])
def test_copied_rows_are_not_split_at_random(prepared, tmp_path, copies):
    rows = events(3000).take(
        np.random.default_rng(0).permutation(np.r_[np.arange(3000), np.tile(np.arange(1000), copies - 1)])
    )
    with pytest.raises(FieldcutError, match="of the rows have exact copies"):
        prepared(write(tmp_path / "rows.parquet", rows))


def test_training_rows_among_the_test_rows_are_refused(prepared, tmp_path):
    keys = save_splits(tmp_path, test=pa.concat_tables([events(400, 2), events(3000).take(np.arange(0, 3000, 30))]))
    with pytest.raises(FieldcutError, match=r"2\d% of the rows of data.test are also in data.train"):
        prepared(None, *keys)
    (tmp_path / "link").symlink_to("train.parquet")
    with pytest.raises(FieldcutError, match=r"in both data.train and data.test"):
        prepared(None, *keys, f"data.test={tmp_path / 'link'}")


def test_a_copy_of_the_validation_rows_counts_as_reuse(prepared, tmp_path):
    assert prepared(None, *save_splits(tmp_path, test=events(500, 1).take(np.arange(499, -1, -1)))).test_reused


@pytest.mark.parametrize("values", [1, 30, 300, 1000, 3000, 30_000])
def test_rows_that_repeat_by_chance_are_fine(prepared, tmp_path, values):
    keys = save_splits(
        tmp_path, **{name: events(3000, seed, values) for seed, name in enumerate(("train", "valid", "test"))}
    )
    assert not prepared(None, *keys).test_reused and total_rows(prepared(tmp_path)) == 9000
