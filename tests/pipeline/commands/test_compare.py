"""Named cuts and added columns, judged with no search."""

import re

import pytest

from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.selection.tables import load_tables
from tests.helpers import QUICK, result_of, shell, write

KEYS = (*QUICK, "budget.tolerance=0.02", "data.test_share=0.4")


@pytest.fixture(scope="module")
def dropped(run, clicks, tmp_path_factory):
    out = tmp_path_factory.mktemp("dropped")
    return out, run("compare", f"data.path={clicks}", *KEYS, "drop=[browser,latency]", out=out)


def test_dropping_noise_is_safe_and_leaves_what_a_select_does(dropped):
    out, result = dropped
    assert (result["verdict"]["outcome"], set(result["dropped"])) == ("safe", {"browser", "latency"})
    assert [name for table in load_tables(out / "pruned.yaml") for name in table.feature_names] == result["kept"]
    assert result["pruned"]["embedding_bytes"] < result["full"]["embedding_bytes"] and "search" not in result
    assert (out / "model/model.json").exists() and "Delete:" in (out / "report.html").read_text()


def test_the_best_field_may_not_go_and_helps_by_as_much(run, dropped, tmp_path, capsys):
    worse = run("compare", "drop=[ad]", from_run=dropped[0], out=tmp_path / "drop")["verdict"]
    assert worse["outcome"] == "worse" and "Trained the full model" not in capsys.readouterr().out
    helps = run("compare", "add=[ad]", from_run=tmp_path / "drop", out=tmp_path / "add")["verdict"]
    assert (helps["outcome"], helps["auc_gain"]) == ("helps", -worse["auc_delta"])
    assert re.search(r"Helps: test AUC changes by \+0\.\d+ \(\+", capsys.readouterr().out)


def test_noise_is_not_worth_adding_through_the_component(dropped, tmp_path):
    keys = ["add=[browser,latency]", f"from_run={dropped[0]}", f"out={tmp_path}", "device=cpu"]
    assert "No gain:" in shell("torchx", "run", "-s", "local_cuda", "torchx_components/compare.py", *keys).stdout
    assert result_of(tmp_path)["verdict"]["outcome"] == "no_gain"


@pytest.mark.slow
def test_a_stored_cut_is_judged_as_its_run_did_and_then_on_new_rows(run, clicks, tmp_path, capsys):
    keys = [*KEYS, "verdict.seeds=2"]
    first = run("select", f"data.path={clicks}", *keys, "budget.memory=4%", "selection.pace=0.3", out=tmp_path / "may")
    keys.append(f"cut={tmp_path}/may/pruned.yaml")
    capsys.readouterr()
    again = run("compare", f"data.path={clicks}", *keys, out=tmp_path / "again")
    assert (again["verdict"]["interval"], again["shrunk"]) == (first["verdict"]["interval"], first["shrunk"])
    assert capsys.readouterr().out.count("Trained") == 1

    rows = demo_rows(15_000, seed=1)
    later = run("compare", f"data.path={write(tmp_path / 'june.parquet', rows)}", *keys, out=tmp_path / "june")
    assert later["kept"] == first["kept"] and later["pruned"]["embedding_bytes"] < later["full"]["embedding_bytes"] / 10
    with pytest.raises(FieldcutError, match="cut= names 'ad', which is not a field"):
        run("compare", f"data.path={write(tmp_path / 'july.parquet', rows.drop('ad'))}", *keys, out=tmp_path / "july")
    with pytest.raises(FieldcutError, match="could be cut from"):
        run("compare", f"data.path={clicks}", *keys, "data.fields.ad.table=ads", out=tmp_path / "other")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "Say what to compare"),
        (["drop=[ad]", "add=[site]"], "only one of"),
        (["drop=[browsr]"], "Did you mean 'browser'"),
        (["add=[ad]", "budget.ban=[ad]"], "in both"),
        ([f"drop=[{','.join(demo_rows(1).column_names[1:])}]"], "no field"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(run, clicks, tmp_path, keys, message):
    with pytest.raises(FieldcutError, match=message):
        run("compare", f"data.path={clicks}", *keys, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
