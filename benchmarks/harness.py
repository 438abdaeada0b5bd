"""Run fieldcut's own stages in this process, on the shared splits. Each training is done once and remembered."""

import os
import statistics
from pathlib import Path

import torch

from fieldcut.pipeline.runtime.worker import quiet_libraries

quiet_libraries()

from fieldcut.configs.compose import compose_job  # noqa: E402
from fieldcut.configs.model_settings import MLPSettings  # noqa: E402
from fieldcut.pipeline.base.cache import Cache  # noqa: E402
from fieldcut.pipeline.base.console import console  # noqa: E402
from fieldcut.pipeline.base.storage import Location  # noqa: E402
from fieldcut.pipeline.clicks.budgeting import plan_budget  # noqa: E402
from fieldcut.pipeline.clicks.preparation import prepare  # noqa: E402
from fieldcut.pipeline.clicks.search import search_fields  # noqa: E402
from fieldcut.pipeline.clicks.trials import Trials  # noqa: E402
from fieldcut.pipeline.runtime.world import World  # noqa: E402
from fieldcut.selection.curve import Search  # noqa: E402

SEEDS = (0, 1, 2)
WORK = Path(os.environ.get("FIELDCUT_BENCH", "runs/benchmarks"))

console.quiet = True
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
WORLD = World.join(0, 1, "auto", torch.distributed.HashStore())


def split_path(name, split):
    return Path(os.environ["FIELDCUT_DATA"], "splits", name, f"{split}.parquet")


def given_splits(name):
    return [f"data.{split}={split_path(name, split)}" for split in ("train", "valid", "test")]


class Bench:
    def __init__(self, *overrides):
        self.overrides = [*overrides, "train.tensorboard=false"]
        job = compose_job("select", self.overrides)
        self.dataset = prepare(job.data, None, Cache(), WORLD)
        self.trials = Trials(self.dataset, job, WORLD, [Location.of(WORK)])

    def train(self, cut=None, seed=0):
        return self.trials.get(self.dataset.schema.cut(cut) if cut else self.dataset.schema, seed, "")

    def auc(self, cut=None, split="test", seeds=SEEDS):
        return statistics.fmean(self.train(cut, seed).record[split]["auc"] for seed in seeds)

    def budget(self, *overrides):
        return plan_budget(self.dataset, compose_job("select", overrides).budget, MLPSettings())[2]

    def search(self, *overrides, seed=0, rows=None):
        """The search, the costs, and the search's time over that of an ordinary training."""
        job = compose_job("select", [*self.overrides, *overrides, f"seed={seed}"])
        schema, costs, budget = plan_budget(self.dataset, job.budget, job.model)
        found = search_fields(self.trials, schema, costs, budget, job, rows)
        return Search.from_plain(found).under(budget, costs), costs, found["seconds"] / found["training_seconds"]
