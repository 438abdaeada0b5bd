import datetime
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score
from torchrec import EmbeddingBagCollection

from benchmarks.planted import planted_rows, recovered
from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.selection.tables import embedding_bytes, load_tables
from tests.helpers import QUICK, contents, scores_in, slow, splits_of, write

SEARCH_ONLY = ("verdict.seeds=0", "train.tensorboard=false")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("splits"), demo_rows(40_000)
    for split, part in (("train", rows[:28_000]), ("valid", rows[28_000:34_000]), ("test", rows[34_000:])):
        write(folder / f"{split}.parquet", part)
    return folder


@pytest.fixture(scope="module")
def finished(run, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run("select", *splits_of(data), *QUICK, "budget.fields=4", "verdict.seeds=2", out=folder)


def test_pruned_yaml_holds_only_the_kept_fields_and_loads_in_torchrec(finished):
    folder, result = finished
    tables = load_tables(folder / "pruned.yaml")
    document = yaml.safe_load((folder / "pruned.yaml").read_text())
    assert [name for table in tables for name in table.feature_names] == list(document["fields"]) == result["kept"]
    assert (len(result["kept"]), len(result["dropped"])) == (4, 8)
    assert all((folder / table["vocabulary"]).is_file() for table in document["tables"] if "vocabulary" in table)
    built = EmbeddingBagCollection(tables, device=torch.device("cpu"))
    assert sum(weight.nbytes for weight in built.parameters()) == result["pruned"]["embedding_bytes"]


def test_a_moved_model_scores_only_its_columns_to_the_reported_auc(run, finished, data, tmp_path):
    folder, result = finished
    test = pq.read_table(data / "test.parquet")
    shutil.copytree(folder / "model", tmp_path / "moved")
    source = write(tmp_path / "kept.parquet", test.select(result["kept"]))
    run("predict", model_dir=tmp_path / "moved", input=source, output=tmp_path / "scores.parquet")
    auc = roc_auc_score(test["label"], scores_in(tmp_path / "scores.parquet"))
    assert auc == pytest.approx(result["pruned"]["auc"], abs=1e-6)
    assert result["pruned"]["auc"] == result["pruned"]["seeds"][0]["auc"] != result["pruned"]["mean"]["auc"]


def test_training_on_pruned_yaml_needs_only_its_columns_and_repeats_the_model(run, finished, data, tmp_path):
    folder, result = finished
    for split in ("train", "valid", "test"):
        write(
            tmp_path / f"{split}.parquet", pq.read_table(data / f"{split}.parquet", columns=["label", *result["kept"]])
        )
    again = run("train", *splits_of(tmp_path), *QUICK, tables=folder / "pruned.yaml", out=tmp_path / "run")
    assert again["test"]["auc"] == result["pruned"]["auc"]


def test_savings_are_reported_before_and_after(finished):
    _, result = finished
    for key in ("embedding_bytes", "optimizer_bytes", "exchanged_bytes_per_row", "read_bytes_per_row"):
        assert 0 < result["pruned"][key] < result["full"][key]
    assert (
        min(result[side][f"{job}_rows_per_second"] for side in ("full", "pruned") for job in ("train", "predict")) > 0
    )


def test_another_budget_reuses_the_search_and_counts_its_verdict(run, finished, data, tmp_path, capsys):
    folder, first = finished
    same = [*splits_of(data), *QUICK, "verdict.seeds=2"]
    second = run("select", *same, "budget.fields=6", from_run=folder, out=tmp_path / "six")
    printed = capsys.readouterr().out
    assert "Searched" not in printed and "the full model" not in printed
    assert set(first["kept"]) < set(second["kept"])
    assert (first["verdict"]["taken_on_these_rows"], second["verdict"]["taken_on_these_rows"]) == (1, 2)
    with pytest.raises(FieldcutError, match="Search again"):
        run("select", *same, "budget.ban=ad", from_run=folder, out=tmp_path / "banned")


def test_a_run_folder_resumes_and_is_never_overwritten(run, finished, data, tmp_path, capsys):
    source, result = finished
    folder = shutil.copytree(source, tmp_path / "run")
    same = [*splits_of(data), *QUICK, "verdict.seeds=2"]
    with pytest.raises(FieldcutError, match=r"budget.fields was 4.*from_run="):
        run("select", *same, "budget.fields=5", out=folder)
    with pytest.raises(FieldcutError, match="holds other files"):
        run("select", *same, out=data)
    (folder / "result.json").unlink()
    capsys.readouterr()
    resumed = run("select", *same, "budget.fields=4", out=folder)
    assert "Searched" not in capsys.readouterr().out
    assert (resumed["kept"], resumed["verdict"]["interval"]) == (result["kept"], result["verdict"]["interval"])


def test_changed_input_is_noticed(run, tmp_path):
    path = write(tmp_path / "rows.parquet", demo_rows(2000))
    run("train", f"data.path={path}", *QUICK, out=tmp_path / "run")
    write(path, demo_rows(2000, seed=1))
    with pytest.raises(FieldcutError, match="input has changed"):
        run("train", f"data.path={path}", *QUICK, out=tmp_path / "run")


def test_test_rows_influence_no_choice(run, data, tmp_path):
    test = pq.read_table(data / "test.parquet")
    flipped = write(tmp_path / "test.parquet", test.set_column(0, "label", pa.array(1 - test["label"].to_numpy())))
    first, second = (
        run("select", *splits_of(data), f"data.test={path}", *QUICK, "verdict.seeds=1", out=tmp_path / name)
        for name, path in (("first", data / "test.parquet"), ("second", flipped))
    )
    assert (first["kept"], first["attempts"]) == (second["kept"], second["attempts"])
    assert first["pruned"]["auc"] == pytest.approx(1 - second["pruned"]["auc"])


@pytest.mark.parametrize("seed", [0, slow(1)])
def test_the_search_keeps_pairs_and_one_of_two_copies_and_drops_noise(run, tmp_path, seed):
    rows, needed = planted_rows(60_000, fields=24, useful=6, seed=seed)
    path = write(tmp_path / "rows.parquet", rows)
    result = run("select", f"data.path={path}", "budget.fields=6", *SEARCH_ONLY, out=tmp_path / "run")
    assert recovered(result["kept"], needed)
    reasons = {field["name"]: field["reason"] for field in result["fields"]}
    for copies in (versions for versions in needed if len(versions) == 2):
        (kept,), (dropped,) = copies & set(result["kept"]), copies - set(result["kept"])
        assert reasons[dropped] == f"covered by {kept}"
    assert result["verdict"] is None and not (tmp_path / "run/model").exists()


@pytest.mark.slow
def test_the_published_method_finds_strong_fields(run, data, tmp_path):
    result = run("select", *splits_of(data), "selection=autofield", "budget.fields=7", *SEARCH_ONLY, out=tmp_path)
    assert {"ad", "position", "price"} <= set(result["kept"])
    assert {"ip_block", "latency"} <= set(result["dropped"])


@pytest.mark.slow
def test_a_field_that_helps_only_within_a_day_goes_on_a_time_split(run, tmp_path):
    random, rows = np.random.default_rng(0), 40_000
    day, (steady, daily) = np.arange(rows) // 4000, random.integers(20, size=(2, rows))
    logit = random.normal(0, 0.5, 20)[steady] + random.normal(0, 2, 200)[day * 20 + daily]
    moments = pa.array(np.datetime64(datetime.datetime(2024, 1, 1)) + np.arange(rows) * np.timedelta64(21_600, "ms"))
    columns = {
        "label": random.logistic(size=rows) < logit,
        "steady_id": steady,
        "session_id": day * 20 + daily,
        "ts": moments,
    }
    keys = [f"data.path={write(tmp_path / 'rows.parquet', columns)}", "budget.fields=1", *QUICK, "verdict.seeds=1"]
    by_time = run("select", *keys, "data.test_share=0.2", out=tmp_path / "time")
    assert by_time["kept"] == ["steady_id"]
    assert [part["value"] for part in by_time["verdict"]["days"]] == ["2024-01-09", "2024-01-10"]
    assert run("select", *keys, "data.split=random", out=tmp_path / "random")["kept"] == ["session_id"]


@pytest.mark.slow
def test_rules_and_several_budgets_hold_together(run, data, tmp_path):
    rules = ["budget.keep=browser", "budget.ban=ad", "budget.groups=[[latency,price]]", "budget.fields=6"]
    prices = ["budget.default_price=1", "budget.prices.site=50", "budget.price=10", "budget.lookups=8"]
    result = run("select", *splits_of(data), *rules, *prices, *SEARCH_ONLY, out=tmp_path)
    kept = set(result["kept"])
    assert {"browser", "site_domain"} <= kept and "site" not in kept and len(kept) <= 6
    assert ("latency" in kept) == ("price" in kept)
    assert result["pruned"]["lookups_per_row"] <= 8
    assert "ad" not in result["kept"] + result["dropped"] and result["full"]["fields"] == 11


def test_a_memory_budget_shrinks_a_useful_table_and_frees_a_shared_one(run, tmp_path):
    random, rows = np.random.default_rng(0), 50_000
    item, (first, second) = random.zipf(1.2, rows) % 5000, random.integers(1500, size=(2, rows))
    columns = {
        "label": random.logistic(size=rows) < random.normal(0, 1.5, 5000)[item],
        "item_id": item,
        "a_id": first,
        "b_id": second,
    }
    path = write(tmp_path / "rows.parquet", columns)
    keys = [f"data.path={path}", "data.fields.b_id.table=a_id", "budget.memory=16KiB", *QUICK, "verdict.seeds=1"]
    result = run("select", *keys, out=tmp_path / "run")
    (shrunk,) = [table for table in result["shrunk"] if table["fields"] == ["item_id"]]
    assert shrunk["after"][0] > 100 and np.prod(shrunk["after"]) < np.prod(shrunk["before"])
    assert embedding_bytes(load_tables(tmp_path / "run/pruned.yaml")) <= 16 * 1024
    assert result["pruned"]["auc"] > result["full"]["auc"] - 0.03
    again = run("train", f"data.path={path}", *QUICK, tables=tmp_path / "run/pruned.yaml", out=tmp_path / "again")
    assert again["test"]["auc"] == result["pruned"]["auc"]


@pytest.mark.slow
def test_every_kind_of_field_can_be_kept_or_pruned(run, tmp_path):
    random, rows = np.random.default_rng(0), 20_000
    columns, logit = {}, np.zeros(rows)
    for name, scale in (("useful", 1.5), ("noise", 0)):
        tags, vector, hour = (
            random.integers(9, size=(rows, 2)),
            random.normal(size=(rows, 3)),
            random.integers(24, size=rows),
        )
        logit += scale * (random.normal(size=9)[tags].mean(axis=1) + vector[:, 0] / 2 + np.sin(hour / 3.8))
        moments = np.datetime64("2024-01-01T00:00:00") + hour * np.timedelta64(3600, "s")
        columns |= {f"{name} tags": tags.tolist(), f"{name}.vector": vector.tolist(), f"{name}@time": moments}
    path = write(tmp_path / "rows.parquet", columns | {"label": random.logistic(size=rows) < logit})
    result = run(
        "select", f"data.path={path}", "data.split=random", "budget.fields=3", "verdict.seeds=1", out=tmp_path / "run"
    )
    assert result["kept"] == ["useful tags", "useful.vector", "useful@time"]
    assert result["pruned"]["auc"] > 0.8


def test_a_teams_field_in_two_tables_leaves_both(run, tmp_path):
    random, rows = np.random.default_rng(0), 10_000
    good, bad = random.integers(30, size=(2, rows))
    path = write(
        tmp_path / "rows.parquet",
        {"label": random.logistic(size=rows) < random.normal(size=30)[good], "good": good, "bad": bad},
    )
    tables = [
        {"name": f"{name}_{width}", "num_embeddings": 50, "embedding_dim": width, "feature_names": [name]}
        for width in (1, 8)
        for name in ("bad", "good")
    ]
    (tmp_path / "own.json").write_text(json.dumps({"tables": tables}))
    result = run(
        "select",
        f"data.path={path}",
        "budget.memory=50%",
        *SEARCH_ONLY,
        tables=tmp_path / "own.json",
        out=tmp_path / "run",
    )
    assert [(table.name, table.embedding_dim) for table in load_tables(tmp_path / "run/pruned.yaml")] == [
        ("good_1", 1),
        ("good_8", 8),
    ]
    assert result["pruned"]["embedding_bytes"] == 50 * (4 + 8) * 4


def test_when_no_cut_clears_it_says_so(run, tmp_path, capsys):
    path = write(tmp_path / "rows.parquet", demo_rows(20_000).select(["label", "position", "price"]))
    result = run("select", f"data.path={path}", *QUICK, "verdict.seeds=2", out=tmp_path / "run")
    assert (result["dropped"], result["verdict"]["outcome"]) == ([], "inconclusive")
    assert "No cut cleared the tolerance" in capsys.readouterr().out


def test_a_leak_stops_the_job_until_it_is_banned_or_allowed(run, tmp_path):
    rows = demo_rows(3000)
    path = write(tmp_path / "rows.parquet", rows.append_column("revenue", pa.array(rows["label"].to_numpy() * 2.5)))
    keys = [f"data.path={path}", "budget.fields=1", *QUICK, "verdict.seeds=0"]
    with pytest.raises(FieldcutError, match=r"'revenue'.*budget.ban=\[revenue\]"):
        run("select", *keys, out=tmp_path / "run")
    assert run("select", *keys, "budget.ban=[revenue]", out=tmp_path / "run")["banned"] == ["revenue"]
    assert run("select", *keys, "budget.allow=[revenue]", out=tmp_path / "allowed")["kept"] == ["revenue"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["budget.memory=10B"], "cannot be met: the cheapest field"),
        (["budget.fields=1", "budget.keep=ad,site"], "budget.keep need budget.fields=2"),
        (["budget.keep=sight"], "Did you mean 'site'"),
        (["budget.keep=ad", "budget.ban=ad"], "in both"),
        (["budget.price=3"], "has no price"),
    ],
)
def test_a_budget_that_cannot_be_met_fails_before_training(run, clicks, tmp_path, overrides, message):
    with pytest.raises(FieldcutError, match=message):
        run("select", f"data.path={clicks}", *overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("budget", "trainings"), [(["budget.fields=3"], "6 trainings"), ([], "up to 8 trainings")])
def test_a_dry_run_counts_trainings_and_writes_nothing(run, clicks, tmp_path, capsys, budget, trainings):
    run("select", f"data.path={clicks}", *budget, dry_run="true", out=tmp_path / "run")
    assert f"1 search and {trainings}" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_inferred_fields_can_be_edited_and_passed_back(run, finished, data, tmp_path):
    document = yaml.safe_load((finished[0] / "fields.yaml").read_text())
    document["fields"] |= {"position": {"kind": "categorical"}, "session": {"kind": "ignore"}}
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(document))
    result = run("train", *splits_of(data), *QUICK, f"data.fields={tmp_path / 'edited.yaml'}", out=tmp_path / "run")
    assert result["data"]["fields"]["position"]["kind"] == "categorical" and "session" not in result["fields"]


@pytest.mark.slow
def test_each_dropped_field_gets_its_true_reason(run, data, tmp_path):
    result = run("select", *splits_of(data), "budget.fields=2", *SEARCH_ONLY, out=tmp_path)
    reasons = {field["name"]: field["reason"] for field in result["fields"]}
    assert reasons["advertiser"] == "covered by ad"
    assert {reasons[name] for name in ("ip_block", "session", "browser", "latency")} == {"no signal"}
    assert {reasons["device"], reasons["ad_format"]} in (
        {"too costly", "helps only with device"},
        {"too costly", "helps only with ad_format"},
    )


@pytest.mark.slow
def test_rows_that_chose_the_cut_cannot_call_it_safe(run, data, tmp_path):
    keys = [*splits_of(data), *QUICK, "budget.fields=11", "budget.tolerance=0.2", "verdict.seeds=2"]
    assert run("select", *keys, out=tmp_path / "apart")["verdict"]["outcome"] == "safe"
    reused = run("select", *keys, f"data.test={data / 'valid.parquet'}", out=tmp_path / "reused")
    assert reused["verdict"]["outcome"] == "inconclusive"


def test_a_memory_budget_keeps_no_row_id_and_no_constant_unless_told_to(run, tmp_path):
    rows = demo_rows(4000).append_column("id", [[f"r{row}" for row in range(4000)]])
    rows = rows.append_column("app", [["one"] * 4000]).append_column("land", [["one"] * 4000])
    keys = [f"data.path={write(tmp_path / 'rows.parquet', rows)}", "budget.memory=99%", "budget.keep=land"]
    result = run("select", *keys, *QUICK, *SEARCH_ONLY, out=tmp_path / "run")
    assert {"id", "app"} <= set(result["dropped"]) and "land" in result["kept"]


def test_constants_and_row_ids_are_called_so(run, tmp_path):
    rows = demo_rows(3000).select(["label", "ad", "site"]).to_pydict()
    rows |= {"fee": [0.25] * 3000, "os": ["ios"] * 3000, "request": [f"r{row}" for row in range(3000)]}
    result = run(
        "select",
        f"data.path={write(tmp_path / 'rows.parquet', rows)}",
        "budget.fields=2",
        *SEARCH_ONLY,
        out=tmp_path / "run",
    )
    reasons = {field["name"]: field["reason"] for field in result["fields"] if not field["kept"]}
    assert reasons == {"fee": "constant", "os": "constant", "request": "row id"}


@pytest.mark.slow
def test_runs_from_one_search_count_each_other_and_only_read_its_folder(run, clicks, tmp_path):
    run("select", f"data.path={clicks}", *QUICK, "budget.fields=3", "verdict.seeds=1", out=tmp_path / "first")
    before = contents(tmp_path / "first")
    later = [
        run("select", f"budget.fields={count}", from_run=tmp_path / "first", out=tmp_path / str(count))
        for count in (4, 5)
    ]
    assert [result["verdict"]["taken_on_these_rows"] for result in later] == [2, 3]
    assert contents(tmp_path / "first") == before
