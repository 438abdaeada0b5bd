"""One value gives the same ids however it is written, and a doubt about a column's kind costs nothing."""

import datetime
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.data.sources.values import NULL_MARKERS, python_column
from tests.helpers import QUICK, bags_of, cycle, ids_of, labelled, write

RANDOM = np.random.default_rng(2)
MOMENT = datetime.datetime(2024, 1, 4, 14, 35, 25)


@pytest.fixture
def fitted(prepared, tmp_path):
    """The data set of one column `x`, from Parquet or from CSV."""

    def fitted(values, *keys, text=False):
        columns = labelled(len(values), x=values)
        if text:
            pyarrow.csv.write_csv(pa.table(columns), path := tmp_path / "rows.csv")
        return prepared(path if text else write(tmp_path / "rows.parquet", columns), "data.split=random", *keys)

    return fitted


@pytest.mark.parametrize(
    ("trained", "value", "spellings"),
    [
        ([True, False], True, [1, "1", "TRUE", 1.0]),
        (["0", "1"], "0", [False, "false", "0.0", " 0 "]),
        ([uuid.UUID(int=2**100).bytes, bytes(16)], None, []),
        ([b"\xff\x01", b"ok"], b"\xff\x01", [b"\xff\x01"]),
        (
            [[1, 2], [2, 3, 1]],
            [3, 1],
            [
                "[3, 1]",
                "[3 1]",
                "[ 3  1]",
                "3|1",
                "3 1",
                "3\x021",
                "{3,1}",
                "(3, 1)",
                ["3", "1"],
                [3.0, 1.0],
                "[np.int64(3), np.int64(1)]",
            ],
        ),
        (
            [["a, b", "it's"], ['"']],
            ["a, b", "it's", '"'],
            [str(["a, b", "it's", '"']), json.dumps(["a, b", "it's", '"']), str(np.array(["a, b", "it's", '"']))],
        ),
        (["a|b", "b"], "b|a", [["b", "a"], "['b', 'a']", "[b, a]", " b | a "]),
        ([[0.5, 1.5], [2.5, 0.25]], [0.5, 0.25], ["[0.5, 0.25]", "[0.5  0.25]", "0.5 0.25", "[5.e-01 2.5e-01]"]),
        (
            [MOMENT, MOMENT.replace(hour=3)],
            MOMENT,
            [
                *("2024/01/04 14:35:25", "2024/1/4 2:35 PM", "04.01.2024 14:35", "4 Jan 2024 14:35:25.5"),
                *("2024-01-04 15:35:25 +0100", "2024-01-04T14:35:25.123456789Z", "2024-01-04 14:35:25 UTC"),
                *(20240104143525, "20240104143525", 45295.6079, 24010414, 1704378925, 1704378925000.0),
            ],
        ),
        (
            [MOMENT],
            datetime.datetime(9999, 12, 31, 23, 59, 59),
            ["9999-12-31 23:59:59", 99991231235959, 253402300799000],
        ),
        ([datetime.timedelta(seconds=s) for s in (1.5, 4, 9)], datetime.timedelta(seconds=3), [3, "3.0"]),
        (["true", "1", "word"], "true", ["True", True]),
        (["01", "02"], "01", [1, "1.000000000000000000e+00", "1.0E0"]),
        ([["a", None], ["b"]], ["b", None], ['["b", null]', "['b', None]", "['b', nan]", ["b"]]),
        (list(range(0, 900, 3)), 12, [12.0, "12", "1.2e+01", " 12"]),
    ],
)
def test_spellings_of_a_value_encode_alike(fitted, trained, value, spellings):
    if value is None:
        trained, spellings = pa.array(trained * 1000, pa.binary(16)), [str(uuid.UUID(int=2**100)).upper()]
    schema = fitted(trained if value is None else cycle(trained, 3000)).schema
    expected = bags_of(schema, "x", x=trained[:1] if value is None else [value])
    assert expected != bags_of(schema, "x", x=pa.nulls(1))
    assert [bags_of(schema, "x", x=[spelling]) for spelling in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize("keys", [[], ["data.fields.x.buckets=50"]])
def test_a_null_marker_is_null_in_a_category_but_namibia_is_not(fitted, keys):
    dataset = fitted(cycle(["DE", "NA", "\\N", "None"]), *keys, text=True)
    assert dataset.profile["x"].null_share == pytest.approx(0.25, abs=0.02)
    assert set(ids_of(dataset.schema, "x", list(NULL_MARKERS))) == {0}
    assert min(ids_of(dataset.schema, "x", ["DE", "NA", "None"])) > 1


@pytest.mark.parametrize("values", [[0.5, 1.5], [MOMENT], [[1, 2], [3]], [[0.5, 1.5]], list(range(300))])
def test_a_null_marker_is_null_in_every_other_kind(fitted, values):
    schema = fitted(cycle(values)).schema
    assert bags_of(schema, "x", x=list(NULL_MARKERS)) == bags_of(schema, "x", x=pa.nulls(len(NULL_MARKERS)))


def test_a_column_can_have_nulls_of_its_own(fitted):
    dataset = fitted(cycle([0.5, 2.5, -999]), "data.fields.x.nulls=[-999]")
    assert dataset.schema.fields["x"].knots == [0.5, 2.5]
    assert bags_of(dataset.schema, "x", x=["-999.0"]) == bags_of(dataset.schema, "x", x=pa.nulls(1))


@pytest.mark.parametrize(
    ("values", "share"), [([0.25], 0), ([0.5, 0.5, None], 1 / 3), ([*range(300), *[None] * 100], 0.25)]
)
def test_the_share_of_nulls_in_numbers(fitted, values, share):
    assert fitted(cycle(values)).profile["x"].null_share == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("pad", [0, -1, "<pad>", None, 77])
@pytest.mark.parametrize("at_end", [True, False])
def test_padding_is_not_an_item(fitted, pad, at_end):
    lists = [
        [f"i{n}" if pad == "<pad>" else int(n) for n in RANDOM.integers(1, 9, RANDOM.integers(1, 6))]
        for _ in range(500)
    ]
    padded = [items + [pad] * (120 - len(items)) if at_end else [pad] * (120 - len(items)) + items for items in lists]
    assert bags_of(fitted(padded).schema, "x", x=padded) == bags_of(fitted(lists).schema, "x", x=lists)


def test_an_item_zero_that_stands_anywhere_is_an_item(fitted):
    schema = fitted(RANDOM.integers(4, size=(500, 5)).tolist()).schema
    assert len(bags_of(schema, "x", x=[[3, 0, 0]])[0]) == 3


@pytest.mark.parametrize(
    "spell",
    [
        lambda maps: pa.array([list(each.items()) for each in maps], pa.map_(pa.string(), pa.float32())),
        lambda maps: list(map(json.dumps, maps)),
        lambda maps: list(map(str, maps)),
        lambda maps: [str(list(each.items())) for each in maps],
        lambda maps: ["{" + ", ".join(f"{key} -> {value}" for key, value in each.items()) + "}" for each in maps],
        lambda maps: ["\x02".join(f"{key}\x03{value}" for key, value in each.items()) for each in maps],
        lambda maps: ["|".join(f"{key}:{value}" for key, value in each.items()) for each in maps],
    ],
)
def test_a_map_of_id_to_weight_is_a_weighted_list(fitted, spell):
    schema = fitted(
        spell([{"a": 0.5, "b": 1.5}, {"a": 2.5}, {"c": 0.5, "a": 0.5}] * 200), "data.fields.x.pooling=sum"
    ).schema
    assert schema.weighted and bags_of(schema, "x", x=spell([{"b": 0.25, "a": 3.5}]))[0] in (
        [(3, 0.25), (2, 3.5)],
        [(4, 0.25), (2, 3.5)],
    )


@pytest.mark.parametrize(
    ("values", "kind", "distinct"),
    [
        (["1.1", "1.10", "1.2", "1.20"], "categorical", 4),
        (["250.83", "250.01", "428", "V57"], "categorical", 4),
        (["[1 2 3]", "[2]", "[]"], "multi", 3),
        (["['a' 'b c']", "['d']"], "multi", 3),
        (["i1 i2 i3", "i2"], "multi", 3),
        (["New York", "Rio de Janeiro", "iPhone 12"], "categorical", 3),
        (["cat:1|cat:2", "cat:3"], "multi", 3),
        (["a:0.5|b:0.2", "c:0.1"], "multi", 3),
        (['{"a": 0.5}', '{"b": 1, "c": 2}'], "multi", 3),
    ],
)
def test_kinds_of_text(fitted, values, kind, distinct):
    profile = fitted(cycle(values), text=True).profile["x"]
    assert (profile.kind, profile.distinct) == (kind, distinct)


@pytest.mark.parametrize("value", ['{"lat": 1.5, "lon": 2.5}', '{"os": "ios"}', "[[1, 2, 3], [4]]"])
def test_records_and_nested_lists_are_no_fields(fitted, value):
    assert "x" not in fitted(cycle([value]), text=True).schema.fields


def test_one_word_in_the_test_rows_makes_a_category_that_keeps_its_numbers(prepared, tmp_path):
    for seed, split in enumerate(("train", "valid", "test")):
        codes = [*RANDOM.uniform(100, 900, 999).round(2).astype(str), "V57" if split == "test" else "1.5"]
        pyarrow.csv.write_csv(pa.table(labelled(1000, seed, x=codes)), tmp_path / f"{split}.csv")
    schema = prepared(None, *(f"data.{split}={tmp_path / split}.csv" for split in ("train", "valid", "test"))).schema
    low, high, word = bags_of(schema, "x", x=["150.001", "850.001", "V57"])
    assert schema.fields["x"].kind == "categorical" and word[0][0] == 0 < low[0][0] < high[0][0]


@pytest.mark.parametrize("truth", ["categorical", "numeric"])
def test_unnamed_integers_do_as_well_as_their_true_kind(run, tmp_path, truth):
    random = np.random.default_rng(0)
    x = (
        (2000 * random.random(20_000) ** 3).astype(int)
        if truth == "categorical"
        else random.integers(10**5, size=20_000)
    )
    logit = random.normal(size=2000)[x] + 1.5 - np.log1p(x) / 2 if truth == "categorical" else np.sin(x / 15_000) * 2
    path = write(tmp_path / "rows.parquet", {"label": random.logistic(size=len(x)) < logit, "x": x})
    guessed, told = (
        run(
            "train",
            f"data.path={path}",
            *QUICK,
            "train.epochs=5",
            "data.valid_share=0.3",
            *keys,
            out=tmp_path / str(len(keys)),
        )["valid"]["auc"]
        for keys in ([], [f"data.fields.x.kind={truth}"])
    )
    assert guessed > told - 0.002 > 0.7


def test_a_table_with_both_views_shrinks_and_starts_warm(run, tmp_path):
    x = (3000 * RANDOM.random(8000) ** 4).astype(int)
    path = write(tmp_path / "rows.parquet", labelled(8000, x=x, label=RANDOM.logistic(size=8000) < 2 - np.log1p(x) / 2))
    keys = [f"data.path={path}", *QUICK]
    cut = run("select", *keys, "budget.memory=15%", "budget.keep=[x]", "verdict.seeds=1", out=tmp_path / "cut")
    warm = run("train", *keys, warm_start=tmp_path / "cut/model", out=tmp_path / "warm")
    (rows, _), (fewer, _) = (cut["shrunk"][-1][key] for key in ("before", "after"))
    assert fewer < rows and min(cut["pruned"]["auc"], warm["test"]["auc"]) > cut["full"]["auc"] - 0.02


def test_a_day_past_the_twelfth_settles_the_order(fitted):
    assert fitted(cycle(["01/02/2024", "13/02/2024"])).schema.fields["x"].format == "%d/%m/%Y"


@pytest.mark.parametrize(
    ("trained", "value", "message"),
    [
        (["a", "b"], 2.0**60, "floats too large to hold every digit"),
        ([0.5, 1.5], "Oops", "'Oops' is not a number"),
        ([MOMENT], "2024-02-30 10:00:00", "'2024-02-30 10:00:00' is not a time"),
        ([MOMENT], "01/02/2024", "'01/02/2024' is not a time"),
        ([[1], [2, 3]], "[1 2 ... 8 9]", "cut short in printing"),
    ],
)
def test_what_cannot_be_read_is_refused_as_it_was_written(fitted, trained, value, message):
    with pytest.raises(FieldcutError, match=f"Column 'x': .*{message}"):
        bags_of(fitted(cycle(trained)).schema, "x", x=[value])


def test_all_bad_columns_are_reported_at_once(prepared, tmp_path):
    late = {name: [*["1.5"] * row, "bad", *["2.5"] * (5999 - row)] for name, row in (("a", 5800), ("b", 5999))}
    path = write(tmp_path / "rows.parquet", labelled(6000, n=np.arange(6000), **late), row_group_size=100)
    keys = ["data.time=n", "data.fields.a.kind=numeric", "data.fields.b.kind=numeric"]
    with pytest.raises(FieldcutError, match=r"(?s)2 problems.*'a'.*'b'"):
        prepared(path, *keys)
    with pytest.raises(FieldcutError, match=r"(?s)3 problems.*'a'.*'site'.*'label'"):
        prepared(
            write(path, labelled(label=cycle([0, 7]), a=cycle(["x"]))),
            "data.fields.site.kind=numeric",
            "data.fields.a.kind=time",
        )
    with pytest.raises(FieldcutError, match=r"(?s)2 problems.*'nope'.*'nor'"):
        prepared(path, "data.fields.nope.kind=ignore", "data.fields.nor.kind=ignore")


@pytest.mark.parametrize(
    "values",
    [
        cycle([0.1, 0.2, 0.3], kind=pa.float32()),
        cycle([number.to_bytes(8, "big") for number in range(40)]),
        cycle([number.to_bytes(4, "big") for number in range(40)], kind=pa.binary(4)),
        cycle(["a", "b"], kind=pa.string_view()),
    ],
)
def test_each_id_has_a_row_that_pythons_values_find_too(fitted, values):
    schema, distinct = fitted(values, "data.fields.x.kind=categorical").schema, list(set(values.to_pylist()))
    assert sorted(ids_of(schema, "x", distinct)) == list(range(2, 2 + len(distinct)))


def test_a_map_of_integers_from_python_is_a_map(fitted):
    maps = pa.array([[(1, 0.5), (2, 1.5)], [(2, 0.25)]] * 200, pa.map_(pa.int64(), pa.float64()))
    schema = fitted(maps).schema
    assert bags_of(schema, "x", x=python_column(maps.to_pylist())) == bags_of(schema, "x", x=maps)


def test_milliseconds_near_1970_are_milliseconds(fitted):
    dates = np.arange("1955-01-01", "1996-01-01", 197, dtype="datetime64[D]")
    schema = fitted(cycle(dates.tolist())).schema
    assert bags_of(schema, "x", x=dates.astype("datetime64[ms]").astype(int)) == bags_of(schema, "x", x=dates)


@pytest.mark.parametrize("lists", [[[0, 0, 3], [0, 1], [2]], [["home", "home"], ["home", "p3"]]])
def test_an_item_that_merely_comes_first_is_no_padding(fitted, lists):
    assert fitted(cycle(lists)).schema.fields["x"].nulls is None
