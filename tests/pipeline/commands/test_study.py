import itertools

import pytest
from scipy import stats

from fieldcut import FieldcutError
from fieldcut.pipeline.clicks.demo import demo_rows
from tests.helpers import QUICK, write

FIELDS = ["ad", "price", "browser"]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("study") / "rows.parquet", demo_rows(6000).select(["label", *FIELDS]))
    return [f"data.path={path}", *QUICK, "seeds=2", "budget.fields=2", "selectors=[elimination, lasso encoding=codes]"]


@pytest.fixture(scope="module")
def studied(run, keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studied")
    names = "study=subsets,selectors,ablations,sweep,curves,transfer"
    return folder, run("study", names, *keys, "models=[fm]", "counts=[1,2]", "memories=[50%]", out=folder)["studies"]


def test_every_subset_is_trained_and_each_choice_is_placed_among_them(studied):
    found = studied[1]["subsets"]
    aucs = {tuple(subset["fields"]): subset["auc"] for subset in found["details"]["subsets"]}
    assert set(aucs) == {fields for count in (1, 2, 3) for fields in itertools.combinations(FIELDS, count)}
    assert found["details"]["kept"]["elimination"][1] == ["ad", "price"]
    row = next(row for row in found["tables"][0]["rows"] if row[0] == "elimination")
    assert row[2] == f"{aucs['ad', 'price']:.4f} #1"


def test_a_study_gives_the_figure_that_training_the_cut_does(run, keys, studied, tmp_path):
    row = next(row for row in studied[1]["selectors"]["tables"][0]["rows"] if row[0] == "elimination")
    alone = [
        run("train", keys[0], *QUICK, "data.fields.browser.kind=ignore", seed=seed, out=tmp_path / str(seed))
        for seed in (0, 1)
    ]
    assert row[4][0] == pytest.approx(sum(result["test"]["auc"] for result in alone) / 2)
    assert row[6] == 1


def test_the_t_test_is_two_sided_over_the_seeds(studied):
    _, full, pruned, change, p, milliseconds, _ = studied[1]["transfer"]["tables"][0]["rows"][0]
    assert change == pytest.approx(pruned[0] - full[0]) and milliseconds > 0
    assert p == pytest.approx(stats.ttest_ind_from_stats(*full, 2, *pruned, 2, equal_var=False).pvalue)


def test_another_study_in_the_folder_trains_and_searches_nothing_twice(run, keys, studied, capsys):
    folder, before = studied
    after = run("study", "study=sweep", *keys, "counts=[2]", out=folder)["studies"]
    printed = capsys.readouterr().out
    assert "Trained" not in printed and "Searched" not in printed
    assert after["sweep"]["tables"][0]["rows"] == before["sweep"]["tables"][0]["rows"][1:]
    assert after["curves"] == before["curves"]


def test_a_folder_refuses_a_study_of_another_model(run, keys, studied):
    with pytest.raises(FieldcutError, match="holds a different run: model"):
        run("study", "study=sweep", *keys, "model.dropout=0.5", out=studied[0])


def test_too_many_subsets_are_refused_before_any_training(run, tmp_path):
    path = write(tmp_path / "rows.parquet", demo_rows(2000).append_column("more", demo_rows(2000, 1)["ad"]))
    with pytest.raises(FieldcutError, match="at most 12 fields"):
        run("study", "study=sweep,subsets", f"data.path={path}", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
