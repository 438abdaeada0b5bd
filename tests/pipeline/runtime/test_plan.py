"""What a plan promises, against real peaks and for clusters that are not here."""

import os
import re
import resource

import pytest

from benchmarks.memory import SELECT, plan_and_peak
from fieldcut import FieldcutError
from fieldcut.pipeline.runtime.limits import usable_cores, usable_memory
from tests.helpers import QUICK, ROOT, shell

TERABYTE = ROOT / "examples/criteo_terabyte.yaml"


@pytest.mark.slow
def test_a_select_holds_one_copy_of_its_table_and_stays_just_under_its_plan(tmp_path):
    table = ["data.fields.C5.buckets=4194302", "budget.keep=[C5]", "verdict.seeds=1", "checkpoint_seconds=2"]
    plan, peak = plan_and_peak(tmp_path, (20_000, 6, 2), [*SELECT, *table])
    assert peak <= plan <= 1.15 * peak
    assert plan < 1.2 * 2**30


@pytest.mark.parametrize("nodes", [1, 8])
def test_a_dry_run_places_terabyte_tables_on_gpus_that_are_not_here(run, nodes, capsys):
    run("train", "dry_run=true", "resources.gpus=8", "resources.memory=2TiB", tables=TERABYTE, nodes=nodes)
    printed = capsys.readouterr().out
    assert f"{nodes} machine(s)" in printed and len(re.findall(r"C\d+ +(?:row|table)_wise", printed)) == 26
    tables, total = (float(re.search(rf"{use} +([\d.]+) GiB", printed)[1]) for use in ("Tables", "Total"))
    assert 97.3 / (8 * nodes) <= tables < total < 80


def test_tables_may_take_85_percent_of_a_gpu(run, tmp_path, capsys):
    rows = int(0.85 * 80 * 2**30 / (2 * 4 * 16)) + 1
    tables = [
        {"name": name, "num_embeddings": rows, "embedding_dim": 16, "feature_names": [name], "ids": "hash"}
        for name in "ab"
    ]
    fields = {name: {"kind": "categorical"} for name in "ab"}
    (file := tmp_path / "tables.yaml").write_text(str({"format_version": 1, "tables": tables, "fields": fields}))
    run("train", "dry_run=true", "resources.gpus=1", tables=file)
    assert re.search(r"Tables +68\.0 GiB", capsys.readouterr().out)


def test_tables_that_do_not_fit_are_refused_unless_offloaded(run, capsys):
    keys = ["train", "dry_run=true", "resources.gpus=1", "resources.memory=2TiB", f"tables={TERABYTE}"]
    with pytest.raises(FieldcutError, match=r"97\.\d GiB of tables do not fit.*sharding.offload=\[C1\]"):
        run(*keys)
    offload = ["sharding.offload=[C1,C10,C20]", "sharding.table_wise=[*]"]
    with pytest.raises(FieldcutError, match="of host memory"):
        run(*keys, *offload, "resources.memory=16GiB")
    run(*keys, *offload)
    assert capsys.readouterr().out.count("in host memory") == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["sharding.column_wise=[add]"], "Did you mean 'ad'"),
        (["sharding.column_wise=[ad]", "sharding.table_wise=[t_ad]"], "in both"),
        ([f"data.fields.{name}.buckets=1000000000" for name in ("ad", "site", "session", "browser")], "do not fit"),
    ],
)
def test_an_impossible_placement_is_refused_before_anything_is_allocated(run, clicks, tmp_path, keys, message):
    with pytest.raises(FieldcutError, match=message):
        run("train", f"data.path={clicks}", *keys, out=tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/memory.max": "1000000",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/hidden\n4:cpu,cpuacct:/docker/hidden",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_count_and_not_the_machines_size(tmp_path, files):
    assert usable_memory(tmp_path) > 2**30 and usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_memory(tmp_path), usable_cores(tmp_path)) == (1_000_000, 1)


@pytest.mark.slow
def test_running_out_of_memory_anyway_gives_one_message_with_the_cure(clicks, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    keys = [f"data.path={clicks}", *QUICK, "data.fields.ad.buckets=40000000", "device=cpu", f"out={tmp_path}"]
    failed = shell("fieldcut", "train", *keys, check=False, preexec_fn=limit)
    assert failed.returncode == 1 and len(failed.stderr.splitlines()) == 1
    assert "ran out of memory. Lower train.batch_size" in failed.stderr
