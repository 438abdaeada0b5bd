"""Every kind of field, from raw values to ids."""

import datetime
import decimal
import uuid

import numpy as np
import pyarrow as pa
import pytest
import yaml

from fieldcut import FieldcutError
from fieldcut.pipeline.data.fields.vocabulary import NULL_ID, UNSEEN_ID
from fieldcut.pipeline.data.sources.hashing import hash_text
from tests.helpers import bags_of, cycle, ids_of, labelled, slow, splits_of, write

RANDOM = np.random.default_rng(1)


@pytest.fixture
def schema_for(prepared, tmp_path):
    def schema_for(*overrides, **columns):
        return prepared(write(tmp_path / "rows.parquet", labelled(**columns)), "data.split=random", *overrides).schema

    return schema_for


def test_kinds_are_inferred(schema_for):
    columns = {
        "categorical": {
            "text": cycle(["x", "y"]),
            "dictionary": cycle(["x", "y"]).dictionary_encode(),
            "flag": cycle([True, False, None]),
            "item_id": RANDOM.integers(50, size=2000),
            "huge": cycle([2**64 - 1, 2**64 - 2, 2**63], kind=pa.uint64()),
            "zip": cycle(["01234", "98765"]),
            "city": cycle(["Paris, France", "Rome, Italy"]),
            "token": cycle([uuid.UUID(int=1).bytes, uuid.UUID(int=255).bytes], kind=pa.binary(16)),
            "nothing": pa.nulls(2000),
        },
        "numeric": {
            "real": RANDOM.normal(size=2000),
            "views": RANDOM.lognormal(4, 2, 2000).astype(int),
            "money": cycle([decimal.Decimal("1.25"), decimal.Decimal("-3.50"), None]),
        },
        "multi": {"history": cycle([[1, 2], [], None, [3]]), "genres": cycle(["Action|Comedy", "Drama"])},
        "time": {
            "seen": cycle([datetime.datetime(2024, 1, day) for day in (1, 2)]),
            "iso": cycle(["2024-01-01T10:00:00Z", "2024-01-02 11:30"]),
            "event_ts": cycle([1_700_000_000, 1_700_090_000]),
        },
        "vector": {"embedding": pa.array(RANDOM.normal(size=(2000, 3)).tolist())},
    }
    schema = schema_for(nested=cycle([{"a": 1}]), **{k: v for of_kind in columns.values() for k, v in of_kind.items()})
    expected = {"site": "categorical"} | {name: kind for kind, of_kind in columns.items() for name in of_kind}
    assert {name: spec.kind for name, spec in schema.fields.items()} == expected


@pytest.mark.parametrize(
    ("name", "categories", "both"),
    [
        slow("criteo", ["C1"], ["I2", "I5"]),
        ("census", ["det_ind_code", "det_occ_code"], ["wage_per_hour"]),
        slow("movielens-1m", ["zip"], ["movie", "user"]),
    ],
)
def test_real_codes_and_quantities(prepared, shared, name, categories, both):
    schema = prepared(None, *splits_of(shared / "splits" / name)).schema
    assert {(schema.fields[name].kind, schema.table_of[name].knots) for name in categories} == {("categorical", 0)}
    assert all(schema.table_of[name].knots and schema.table_of[name].ids == "vocabulary" for name in both)


def test_encoders_are_fitted_on_training_rows_only(prepared, tmp_path):
    for split, word, top in (("train", "old", 10), ("valid", "new", 1000), ("test", "new", 1000)):
        write(tmp_path / f"{split}.parquet", labelled(word=cycle([word, None]), amount=np.linspace(0.5, top, 2000)))
    dataset = prepared(None, *splits_of(tmp_path))
    assert ids_of(dataset.schema, "word", [None, "new", "old"]) == [NULL_ID, UNSEEN_ID, 2]
    assert max(dataset.schema.fields["amount"].knots) == 10
    assert (dataset.profile["word"].unseen_share, dataset.profile["word"].null_share) == (0.5, 0.5)


@pytest.mark.parametrize(("low", "kind"), [(2**53, pa.int64()), (2**64 - 2, pa.uint64())])
@pytest.mark.parametrize("hashed", [[], ["data.fields.x.buckets=1000"]])
def test_large_ids_beside_nulls_stay_distinct(schema_for, low, kind, hashed):
    schema = schema_for(*hashed, x=cycle([low, low + 1, None], kind=kind))
    first, second, null = ids_of(schema, "x", pa.array([low, low + 1, None], kind))
    assert min(first, second) > UNSEEN_ID and first != second and null == NULL_ID


def test_an_id_is_the_same_in_every_type(schema_for):
    schema = schema_for(item_id=cycle([12, 7]))
    forms = [[12], [12.0], ["12"], ["12.0"], [decimal.Decimal("12.00")], pa.array([12], pa.uint8()).dictionary_encode()]
    assert {ids_of(schema, "item_id", form)[0] for form in forms} in ({2}, {3})


def test_the_hash_is_the_documented_one():
    def mix(value):
        value = (value + 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    def plain_hash(data):
        value = mix(len(data))
        for start in range(0, len(data), 8):
            value = mix(value ^ int.from_bytes(data[start : start + 8], "little"))
        return value

    words = ["".join(RANDOM.choice(list("aé日0"), length)) for length in range(40)]
    hashes = hash_text(pa.array(["skipped", *words], pa.large_string())[1:])
    assert hashes.tolist() == [plain_hash(word.encode()) for word in words]
    assert hashes[0] == 0xE220A8397B1DCDAF


def test_numbers_interpolate_and_are_finite_for_any_input(schema_for):
    schema = schema_for(amount=cycle([-3.0, 0.0, 3.0, None, float("inf")]))
    values = [None, float("nan"), -float("inf"), -3, float(np.sinh(np.arcsinh(3) / 4)), 3, 1e308, float("inf")]
    null, lowest, highest = [(0, 1), (1, 0)], [(1, 1), (2, 0)], [(2, 0), (3, 1)]
    expected = [null, null, lowest, lowest, [(2, 0.75), (3, 0.25)], highest, highest, highest]
    assert bags_of(schema, "amount", amount=values) == expected


def test_an_all_null_column_encodes_as_missing_for_every_kind(schema_for):
    schema = schema_for(
        amount=cycle([0.5, 2.5]), tags=cycle([["a"]]), at=cycle([datetime.date(2024, 1, 1)]), v=cycle([[0.5, 1.0]])
    )
    encoded = {name: bags_of(schema, name, **{name: pa.nulls(1)})[0] for name in schema.fields}
    assert encoded == {"site": [(0, 1)], "amount": [(0, 1), (1, 0)], "tags": [], "at": [(0, 1)], "v": []}


def test_lists_pool_by_mean_and_keep_their_last_items(schema_for):
    schema = schema_for("data.fields.tags.max_length=2", tags=cycle([["a"], ["a", "b"]]))
    expected = [[(UNSEEN_ID, 0.5), (3, 0.5)], [], [(2, 1)]]
    assert bags_of(schema, "tags", tags=[["a", "zzz", "b"], None, ["a"]]) == expected
    assert bags_of(schema, "tags", tags=pa.array([["b"] * 7, ["a", "zzz", "b"], None, ["a"]])[1:]) == expected


def test_delimited_lists_take_weights(schema_for):
    options = ["data.fields.tags.weights=shares", "data.fields.tags.pooling=sum"]
    schema = schema_for(*options, tags=cycle(["a|b", "a"]), shares=cycle(["1|2", "3"]))
    assert "shares" not in schema.fields
    assert bags_of(schema, "tags", tags=["b|a", ""], shares=["0.5|4", None]) == [[(3, 0.5), (2, 4)], []]
    with pytest.raises(FieldcutError, match=r"'tags'.*one finite weight in 'shares'"):
        bags_of(schema, "tags", tags=["b|a"], shares=["1"])


@pytest.mark.parametrize(
    "moment",
    [
        [datetime.datetime(2024, 1, 3, 14, 5)],
        pa.array([1_704_290_700], pa.timestamp("s", "Asia/Tokyo")),
        ["2024-01-03 14:05:00"],
        ["2024-01-03T16:05:00+02:00"],
        [1_704_290_700],
        ["1704290700000"],
    ],
)
def test_a_time_gives_its_hour_and_weekday_in_utc(schema_for, moment):
    schema = schema_for(at=cycle([datetime.datetime(2024, 1, 1)]))
    assert bags_of(schema, "at", at=moment) == [[(1 + 14, 1), (25 + 2, 1)]]


def test_vectors_are_standardised_and_keep_their_length(schema_for):
    schema = schema_for(v=cycle([[0.5, 7.0, 0.0, 0.0], [2.5, 7.0, 0.0, 0.0]]))
    (bag,) = bags_of(schema, "v", v=[[2.5, 7.0, float("nan"), float("inf")]])
    assert [weight for _, weight in bag] == pytest.approx([0.5, 0, 0, 5], abs=0.02)
    with pytest.raises(FieldcutError, match=r"'v'.*1 numbers where others have 4"):
        bags_of(schema, "v", v=[[1.0]])


def test_an_item_and_its_history_share_a_table(schema_for):
    options = ["data.fields.history.table=item", "data.fields.item.width=6"]
    schema = schema_for(*options, item=cycle([10, 20, 21]), history=cycle([[20, 30]]))
    shared = schema.table_of["item"]
    assert (shared.feature_names, shared.num_embeddings, shared.bytes) == (["item", "history"], 6, 6 * 8 * 4)
    assert ids_of(schema, "item", [20, 30]) == ids_of(schema, "history", [[20], [30]]) == [2, 3]


def test_a_teams_own_ids_are_used_as_given_and_checked(schema_for, tmp_path):
    tables = [
        {"name": "items", "num_embeddings": 100, "embedding_dim": 8, "feature_names": ["x", "xs"], "pooling": "mean"}
    ]
    (tmp_path / "tables.yaml").write_text(yaml.safe_dump({"tables": tables}))
    schema = schema_for(f"tables={tmp_path / 'tables.yaml'}", x=cycle([0, 99]), xs=cycle([[1, 2]]))
    assert [(table.name, table.bytes) for table in schema.tables] == [("items", 3200)]
    assert bags_of(schema, "x", x=[0, None, 99]) == [[(0, 1)], [], [(99, 1)]]
    assert bags_of(schema, "xs", xs=[[7, None, 0]]) == [[(7, 0.5), (0, 0.5)]]
    for bad in (100, -1):
        with pytest.raises(FieldcutError, match=f"'x': '{bad}' is not an id of table 'items'"):
            bags_of(schema, "x", x=[bad])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.fields.tags.max_length=5000", "'tags' has 5,000 items per row, past the limit"),
        ("data.fields.site.buckets=2000000000", "The table of 'site'.*past the limit"),
        ("data.fields.site.kind=numeric", "'site': '[abc]' is not a number"),
        ("data.fields.site.kind=time", "'site' does not read as times"),
        ("data.fields.stie.kind=ignore", "no column 'stie'.*Did you mean 'site'"),
    ],
)
def test_limits_and_wrong_kinds_name_the_field(schema_for, override, message):
    with pytest.raises(FieldcutError, match=message):
        schema_for(override, tags=cycle([["a"]]))


def test_too_many_fields_are_refused(prepared, tmp_path):
    path = write(tmp_path / "wide.parquet", {"label": [0, 1]} | {f"f{index}": [0, 1] for index in range(4097)})
    with pytest.raises(FieldcutError, match="limit of 4,096 from 'f4096'"):
        prepared(path)


def test_suspect_fields_are_flagged(prepared, tmp_path):
    columns = labelled(same=cycle(["x"]), serial=np.arange(2000), request=[f"r{index}" for index in range(2000)])
    columns |= {"domain": np.char.upper(columns["site"]), "dwell": columns["label"] * RANDOM.exponential(size=2000)}
    profile = prepared(write(tmp_path / "rows.parquet", columns)).profile
    assert {name: [flag.split(" (")[0] for flag in field.flags] for name, field in profile.items()} == {
        "site": [],
        "same": ["constant"],
        "serial": ["row id"],
        "request": ["row id"],
        "domain": ["copy of site"],
        "dwell": ["gives away the label"],
    }
