"""Labels, weights and splits."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.data.splits.split import Sampling
from tests.helpers import cycle, labelled, splits_of, stored, total_rows, write

SPLITS = ("train", "valid", "test")
START = datetime.datetime(2024, 3, 1)


def members(dataset, column):
    return [set(stored(dataset, split, f"segment/{column}")[0].to_pylist()) for split in SPLITS]


@pytest.mark.parametrize(
    ("values", "override"),
    [
        ([1, 0, 0, 0], "data.label=label"),
        ([True, False, False, False], "data.label=label"),
        (["TRUE", "false", "0", "0.0"], "data.label=label"),
        ([1, -1, -1, -1], "data.positive=1"),
        (["50000+.", "- 50000.", "x", "y"], "data.positive=50000+."),
        ([3.5, 3, 1, 2], "data.threshold=3"),
    ],
)
def test_ways_to_name_the_label(prepared, tmp_path, values, override):
    dataset = prepared(write(tmp_path / "rows.parquet", labelled(label=cycle(values))), override)
    assert sum(split.tasks[0].positives for split in dataset.splits.values()) == 500
    assert dataset.summary()["positive_rate"]["train"] == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("columns", "override", "message"),
    [
        ({"label": cycle([1, 5])}, "data.label=label", "0 or 1, and one is 5.*data.threshold"),
        ({"label": cycle(["yes", "no"])}, "data.label=label", "'yes' is not a number.*data.positive"),
        ({"label": cycle([1, 0, None])}, "data.label=label", "some rows have no label"),
        ({"label": cycle([1])}, "data.label=label", "only positive"),
        ({}, "data.positive=sold", "only negative"),
        ({}, "data.label=lable", "no column 'lable'.*Did you mean 'label'"),
        ({"w": cycle([1.0, -1.0])}, "data.weight=w", "'w': a weight is -1"),
        ({}, "data.split=time", "data.time="),
        ({"a": cycle([START]), "b": cycle([START])}, "data.split=auto", "Several columns hold times: a, b"),
        ({"day": cycle(["01/02/2024"])}, "data.split=auto", "'day'.*data.fields.day.format"),
    ],
)
def test_bad_labels_weights_and_times_are_refused(prepared, tmp_path, columns, override, message):
    with pytest.raises(FieldcutError, match=message):
        prepared(write(tmp_path / "rows.parquet", labelled(**columns)), override)


def test_a_training_file_cannot_also_be_the_test_file(prepared, tmp_path):
    train, valid = (write(tmp_path / f"{split}.parquet", labelled()) for split in ("train", "valid"))
    with pytest.raises(FieldcutError, match=r"in both data.train and data.test"):
        prepared(None, *splits_of(tmp_path), f"data.valid={valid}", f"data.test={train}")


def test_a_random_split_does_not_depend_on_how_rows_are_filed(prepared, tmp_path):
    rows = pa.table(labelled(row=np.arange(2000)))
    write(tmp_path / "parts/day_2.parquet", rows[:300])
    write(tmp_path / "parts/day_10.parquet", rows[300:], row_group_size=77)
    paths = (write(tmp_path / "one.parquet", rows), tmp_path / "parts")
    whole, parts = (members(prepared(path, "data.segments=row"), "row") for path in paths)
    assert whole == parts
    assert [len(split) for split in whole] == pytest.approx([1600, 200, 200], rel=0.15)
    assert len(set.union(*whole)) == sum(map(len, whole)) == 2000


def test_a_group_stays_in_one_split(prepared, tmp_path):
    path = write(tmp_path / "rows.parquet", labelled(user=np.arange(2000) % 200))
    dataset = prepared(path, "data.split=group", "data.group=user", "data.segments=user")
    assert sum(map(len, members(dataset, "user"))) == 200
    assert dataset.split == "by group (user)"


@pytest.mark.parametrize(
    "spell",
    [
        lambda moment: moment,
        lambda moment: moment.isoformat(),
        lambda moment: int(moment.replace(tzinfo=datetime.UTC).timestamp() * 1000),
        lambda moment: int(moment.strftime("%y%m%d%H")),
    ],
)
def test_a_time_column_splits_at_midnight_even_when_unsorted(prepared, tmp_path, spell):
    hours = np.random.default_rng(0).permutation(2400) // 10
    moments = [spell(START + datetime.timedelta(hours=int(hour))) for hour in hours]
    columns = labelled(2400, timestamp=moments, n=hours // 24, clicked_at=cycle([None, START], 2400))
    dataset = prepared(write(tmp_path / "rows.parquet", columns), "data.segments=n")
    assert members(dataset, "n") == [set("01234567"), {"8"}, {"9"}]
    assert dataset.split == "by time (timestamp): validation from 2024-03-09, test from 2024-03-10"


@pytest.mark.parametrize("folder", ["dt=2024-03-{:02}", "year=2024/month=3/day={}"])
def test_date_partitions_split_by_time_within_a_range(prepared, tmp_path, folder):
    for day in range(1, 13):
        write(tmp_path / folder.format(day) / "part.parquet", labelled(200, day, n=[day] * 200))
    dataset = prepared(tmp_path, "data.segments=n", "data.since=2024-03-08", "data.until=2024-03-12")
    assert members(dataset, "n") == [{"8", "9"}, {"10"}, {"11"}]
    with pytest.raises(FieldcutError, match="runs from 2024-03-01 to 2024-03-12"):
        prepared(tmp_path, "data.since=2025-01-01")


@pytest.mark.parametrize("form", ["{} Mar 2024", "March {}, 2024", "{:02}-Mar-24", "{}.03.2024", "2024/3/{}", "serial"])
def test_dates_as_spreadsheets_write_them_split_by_time(prepared, tmp_path, form):
    dates = [45_351 + day if form == "serial" else form.format(day) for day in range(1, 11)]
    dataset = prepared(write(tmp_path / "rows.parquet", labelled(date=cycle(dates))))
    assert dataset.split == "by time (date): validation from 2024-03-09, test from 2024-03-10"


def test_a_plain_order_column_splits_and_is_no_field(prepared, tmp_path):
    dataset = prepared(
        write(tmp_path / "rows.parquet", labelled(n=np.arange(2000) // 200)), "data.time=n", "data.segments=n"
    )
    assert members(dataset, "n")[1:] == [{"8"}, {"9"}]
    assert list(dataset.schema.fields) == ["site"]


def test_a_sample_bounds_the_rows_and_spans_the_input(prepared, tmp_path):
    path = write(tmp_path / "rows.parquet", labelled(20_000, tenth=np.arange(20_000) // 2000))
    dataset = prepared(path, "data.sample=1000", "data.segments=tenth")
    assert sum(split.rows for split in dataset.splits.values()) == 1000
    assert len(members(dataset, "tenth")[0]) == 10


@pytest.mark.parametrize("seed", range(30))
def test_sampling_takes_exactly_its_rows_however_they_are_chunked(seed):
    random = np.random.default_rng(seed)
    total = int(random.integers(2, 3000))
    sampling, cut = Sampling(0, total, int(random.integers(1, total + 1))), int(random.integers(1, total))
    whole = sampling.mask(0, total)
    assert whole.sum() == sampling.wanted
    assert np.array_equal(np.r_[sampling.mask(0, cut), sampling.mask(cut, total - cut)], whole)


SECONDS = 1_704_067_200 + np.arange(2000) * 864


def with_one(value, others):
    return [*others[:7], value, *others[8:]]


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": pa.array(with_one(None, SECONDS.tolist()), pa.timestamp("s"))},
        {"timestamp": with_one(0, SECONDS.tolist())},
        {
            "timestamp": with_one(-1, SECONDS.tolist()),
            "birth_date": cycle([datetime.date(1990, 1, day) for day in (1, 2, 3)]),
        },
        *(
            {"timestamp": with_one(stray, SECONDS.astype("datetime64[s]").astype(str))}
            for stray in ("unknown", "\\N", "0000-00-00 00:00:00", "9999-12-31 23:59:59")
        ),
        {"timestamp": [f"{moment} +0000".replace("T", " ") for moment in SECONDS.astype("datetime64[s]")]},
        {"timestamp": [str(moment).replace("T", " ").replace("-", "/") for moment in SECONDS.astype("datetime64[s]")]},
    ],
)
def test_a_few_stray_times_change_neither_the_split_nor_the_rows(prepared, tmp_path, columns):
    dataset = prepared(write(tmp_path / "rows.parquet", labelled(**columns)))
    assert dataset.split == "by time (timestamp): validation from 2024-01-17, test from 2024-01-19"
    assert total_rows(dataset) == 2000 and dataset.schema.fields["timestamp"].kind == "time"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"birth_date": pa.array(SECONDS, pa.timestamp("s"))}, "holds times: birth_date.*data.time="),
        (
            {"timestamp": pa.array(SECONDS, pa.timestamp("s"), mask=np.arange(2000) % 5 == 0)},
            "20% of the rows have no time",
        ),
        ({"timestamp": cycle(["Monday noon", "Friday night"])}, "100% of the rows have no time.*format"),
        ({"event_time": cycle(["04/Jan/2024:12:35:25 +0000"])}, "100% of the rows have no time.*format"),
        ({"label": cycle(["yes", "no", "#DIV/0!"])}, "some rows have no label"),
        ({"label": cycle(["yes", "no", "Yes"])}, "'Yes' is almost the positive value"),
        ({"label": cycle(["yes", "no", "yes."])}, "'yes.' is almost the positive value"),
        ({"label": cycle(["yes", "no", "\\N"])}, "some rows have no label"),
    ],
)
def test_a_doubt_about_times_or_labels_stops_the_job(prepared, tmp_path, columns, message):
    with pytest.raises(FieldcutError, match=message):
        prepared(write(tmp_path / "rows.parquet", labelled(**columns)), *["data.positive=yes"] * ("label" in columns))


def test_a_timestamp_of_plain_numbers_gives_the_order(prepared, tmp_path):
    assert prepared(write(tmp_path / "rows.parquet", labelled(timestamp=np.arange(2000)))).split.startswith("by time")


def test_a_day_past_the_twelfth_settles_the_order_even_in_the_test_rows(prepared, tmp_path):
    dataset = prepared(
        write(tmp_path / "rows.parquet", labelled(date=cycle([f"01/{day:02}/2024" for day in range(1, 14)])))
    )
    assert dataset.schema.fields["date"].format == "%m/%d/%Y"
