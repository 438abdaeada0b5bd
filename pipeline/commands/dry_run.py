"""A dry run: the sharding plan, and on the machine at hand about how long the job will take."""

import time

from fieldcut.configs.checks import parse_bytes
from fieldcut.configs.jobs import ClickJob, SelectJob
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.network import schema_for
from fieldcut.pipeline.commands.common import load_data
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.report.plan import show_plan
from fieldcut.pipeline.report.words import duration
from fieldcut.pipeline.runtime.planning import Cluster, buildable, check_names, placements, plan_tables
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.confirm import MAX_RETRAININGS

_WARM_UP_STEPS, _TIMED_STEPS = 8, 24
_USUAL_EPOCHS = 5
_SEARCH_TRAININGS = 2


def plan_elsewhere(job: ClickJob, world: World) -> None:
    """For the cluster that `nodes` and `resources` describe. With `tables`, it needs no data."""
    schema = Schema.load(Location.of(job.tables)) if job.tables else load_data(job, world).schema
    configs, resources = buildable(schema_for(schema, vars(job.model)).configs()), job.resources
    check_names(job.sharding, configs)
    gpu_bytes = int(parse_bytes("resources.gpu_memory", resources.gpu_memory, 0)) if resources.gpus else None
    host_bytes = int(parse_bytes("resources.memory", resources.memory, 0))
    cluster = Cluster(job.nodes, job.workers or resources.gpus or 1, host_bytes, gpu_bytes)
    plan = plan_tables(configs, schema.weighted, cluster, job.sharding)
    show_plan(placements(plan, configs), cluster)
    say("Dry run. Nothing was allocated or written.")


def show_estimate(job: ClickJob, dataset: Dataset, schema: Schema, world: World, has_limits: bool = True) -> None:
    learner = ClickLearner(dataset, dataset.lanes("train", world, 0), schema, job, job.seed, world)
    show_plan(learner.network.tables.placements, Cluster.of(learner.network.world))
    times = [time.perf_counter() for _ in learner.steps(_WARM_UP_STEPS + _TIMED_STEPS)]
    epoch = (times[-1] - times[_WARM_UP_STEPS - 1]) / _TIMED_STEPS * learner.steps_per_epoch
    searches, trainings = 0, 1
    if isinstance(job, SelectJob):
        seeds, searches = job.verdict.seeds, 0 if job.from_run else 1
        trainings = max(seeds, 1) + seeds + (0 if has_limits else MAX_RETRAININGS - min(seeds, 1))
    total = epoch * (trainings + searches * _SEARCH_TRAININGS)
    usual = min(_USUAL_EPOCHS, job.train.epochs)
    say(
        f"Dry run: {searches} search and {'' if has_limits else 'up to '}{trainings} training{'s' * (trainings > 1)}. "
        f"An epoch takes {duration(epoch)}."
    )
    say(
        f"About {duration(total * usual)} if each training stops after {usual} epochs; "
        f"{duration(total * job.train.epochs)} if each runs all {job.train.epochs}. Nothing was written."
    )
