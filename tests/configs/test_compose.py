import re
import sys

import pytest

from fieldcut import FieldcutError
from fieldcut.configs.checks import parse_bytes
from fieldcut.configs.compose import as_plain, compose_job
from tests.helpers import shell


@pytest.mark.parametrize(
    "path", ["a/year=2019/x.parquet", "~/x", "a,b", "x (1).csv", "[a]*.csv", "données", "2024_01", "${HOME}", "1e3"]
)
def test_paths_arrive_as_typed(path):
    assert compose_job("select", [f"data.path={path}"]).data.path == path


def test_field_options_need_no_plus_and_merge_with_a_preset():
    fields = compose_job("train", ["data=avazu", "data.fields.a.b.kind=multi", "data.fields.hour.width=8"]).data.fields
    assert fields["a.b"].kind == "multi"
    assert (fields["hour"].kind, fields["hour"].width) == ("time", 8)


def test_lists_of_names_stay_text():
    budget = compose_job("select", ["budget.keep=[01,no]", "budget.ban=a,b", "budget.groups=[[x,y],[z]]"]).budget
    assert (budget.keep, budget.ban, budget.groups) == (["01", "no"], ["a", "b"], [["x", "y"], ["z"]])


@pytest.mark.parametrize(
    ("command", "override", "message"),
    [
        ("select", "budget.field=3", "Did you mean 'budget.fields'"),
        ("select", "+budget.field=3", "Did you mean 'budget.fields'"),
        ("select", "data.fields.x.knid=multi", "Did you mean 'kind'"),
        ("select", "data.fields.x.kind=text", "one of categorical"),
        ("select", "model=mpl", "Did you mean 'mlp'"),
        ("select", "budget.fields=many", "budget.fields"),
        ("select", "budget.fields=0", "above 0"),
        ("select", "budget.memory=lots", "such as 2GiB"),
        ("select", "model.hidden=4,2", "[4,2]"),
        ("select", "model.hidden=[4,", "Cannot read"),
        ("select", "workers", "key=value"),
        ("train", "budget.fields=3", "not a key of fieldcut train"),
        ("train", "selection=autofield", "not a key of fieldcut train"),
        ("predict", "input=x", "needs model_dir="),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(command, override, message):
    with pytest.raises(FieldcutError, match=re.escape(message)) as error:
        compose_job(command, [override])
    assert "\n" not in str(error.value)


def test_the_papers_settings_are_presets():
    job = compose_job("select", ["model=mlp_paper", "selection=autofield_paper"])
    assert (job.model.hidden, job.selection.name, job.selection.cooling) == ([16, 8], "autofield", 0.00005)


def test_inherited_settings_yield_to_overrides():
    earlier = as_plain(compose_job("select", ["selection=autofield", "model.hidden=[4]", "seed=5", "data.path=${x}"]))
    job = compose_job("select", ["seed=6"], earlier)
    assert (job.selection.name, job.model.hidden, job.seed, job.data.path) == ("autofield", [4], 6, "${x}")


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2**31), ("1.5 MB", 1.5e6), ("25%", 100), ("4096", 4096)])
def test_sizes(text, size):
    assert parse_bytes("key", text, whole=400) == size


@pytest.mark.parametrize("arguments", [["--help"], ["select", "--help"], ["select", "budget.field=3"]])
def test_help_and_mistakes_import_no_torch(arguments):
    script = f"import sys; from fieldcut.pipeline.commands.cli import main; sys.argv[1:] = {arguments}; main()"
    assert shell(sys.executable, "-c", script + "; print('torch' in sys.modules)").stdout.endswith("False\n")
