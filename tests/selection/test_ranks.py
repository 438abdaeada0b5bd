"""The parts of `selection` that span ranks, in two real processes."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from benchmarks.verdict import simulate
from fieldcut.pipeline.runtime.planning import Sharder
from fieldcut.pipeline.runtime.worker import quiet_libraries
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection import carry
from fieldcut.selection.judging.comparison import SAMPLED_ROWS, compare, tally
from fieldcut.selection.judging.scored import Parts
from fieldcut.selection.shards import local_shards, tables_of
from tests.helpers import ROOT, table

SHARDINGS = [table_wise(0), table_wise(1), row_wise(), column_wise([1, 0]), data_parallel()]


def test_on_two_ranks(tmp_path):
    command, environment = [sys.executable, "-m", "tests.selection.test_ranks"], os.environ | {"OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], cwd=ROOT, env=environment) for rank in "01"]
    assert [rank.wait(200) for rank in ranks] == [0, 0]


def check_all(rank, store):
    quiet_libraries()
    world = World.join(rank, 2, "cpu", dist.FileStore(store, 2))
    tables_carry_over_between_any_shardings()
    sums_over_parts_give_the_exact_auc_to_a_millionth(world)


def sharded(shardings, width):
    configs = [table(f"t{number}", 37, width=width) for number in range(len(shardings))]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    places = {config.name: sharding for config, sharding in zip(configs, shardings, strict=True)}
    plan = ShardingPlan({"": construct_module_sharding_plan(tables, places, Sharder(), 2, 2, "cpu")})
    model = DistributedModelParallel(tables, device=torch.device("cpu"), plan=plan, sharders=[Sharder()])
    named = tables_of(model.module).items()
    return model, [shard for name, each in named for shard in local_shards(name, each)]


@torch.no_grad()
def tables_carry_over_between_any_shardings():
    def known(shard):
        rows, columns = (torch.arange(size) for size in shard.weights.shape)
        return 100.0 * (rows[:, None] + shard.first_row) + columns + shard.first_column

    carry._PIECE_VALUES = 50
    before, after = zip(*itertools.product(SHARDINGS, repeat=2), strict=True)
    (full, sources), (pruned, targets) = sharded(before, 16), sharded(after, 8)
    for shard in sources:
        shard.weights.copy_(known(shard))
    carry.carry_tables(full, pruned)
    assert len(targets) == 20
    for shard in targets:
        torch.testing.assert_close(shard.weights, known(shard))


def sums_over_parts_give_the_exact_auc_to_a_millionth(world):
    rows = simulate(0, 3 * SAMPLED_ROWS, loss=0.001, seed_deviation=0.0001, seeds=2)
    own = [rows.take(part) for part in world.share(np.array_split(np.argsort(rows.full[0]), 7))]
    parts = Parts(lambda: own, rows.take(np.arange(0)), [len(rows.labels)], world.gather, world.add_up)
    exact = [roc_auc_score(rows.labels, scores) for scores in rows.models]
    assert [model.values["auc"] for model in tally(parts)[0]] == pytest.approx(exact, abs=1e-6)
    assert compare(parts, "auc").interval() == pytest.approx(compare(rows, "auc").interval(), abs=1e-6)


if __name__ == "__main__":
    check_all(int(sys.argv[1]), sys.argv[2])
