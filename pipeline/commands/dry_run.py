"""A dry run: the plan, and on the machine at hand about how long the job will take."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fieldcut.configs.checks import parse_bytes
from fieldcut.configs.jobs import ClickJob, CompareJob, SelectJob
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.budgeting import full_schema, plan_budget
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.needs import Amounts, click_needs, exchanged_per_step, plan_clicks
from fieldcut.pipeline.clicks.network import schema_for
from fieldcut.pipeline.commands.common import load_data
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.report.plan import show_plan
from fieldcut.pipeline.report.words import duration
from fieldcut.pipeline.runtime.memory import Cluster, Needs
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.judging.confirm import MAX_RETRAININGS
from fieldcut.selection.judging.looks import Look, most_trainings

_WARM_UP_STEPS, _TIMED_STEPS = 8, 24
_USUAL_EPOCHS = 5
_SEARCH_TRAININGS = 2


@dataclass(frozen=True)
class Work:
    """What a job does beside one training: the `looks` of its verdict, and a search that may need confirming."""

    looks: Sequence[Look]
    searches: int = 0
    confirms: bool = False

    def trainings(self, looks: int) -> int:
        """The most trainings that the job does if it stops after that many `looks`."""
        judging = 2 * most_trainings(self.looks[:looks])
        # With folds, other rows confirm the cut. Without, the first seed's trainings serve twice.
        shared = min(judging, 2) if self.looks[-1].folds == 1 else 0
        return max(judging + (1 + MAX_RETRAININGS - shared) * self.confirms, 1)


def plan_elsewhere(job: ClickJob, world: World) -> None:
    """Print the plan for the cluster that `nodes` and `resources` describe. With `tables`, it needs no data."""
    dataset = None if job.tables else load_data(job, world)
    schema = dataset.schema if dataset else Schema.load(Location.of(str(job.tables)))
    if dataset and isinstance(job, SelectJob):
        schema = plan_budget(dataset, job.budget, job.model)[0]
    elif dataset and isinstance(job, CompareJob):
        schema = full_schema(dataset, job.budget, job.model)
    amounts, resources = (
        Amounts.of(dataset) if dataset else Amounts.unknown(schema, len(job.data.labels)),
        job.resources,
    )
    check_names(job.sharding, schema_for(schema, vars(job.model)).configs())
    gpu_bytes = int(parse_bytes("resources.gpu_memory", resources.gpu_memory, 0)) if job.wanted_gpus else None
    # Kubernetes grants the fewer bytes.
    cluster = Cluster(job.nodes, job.workers or job.wanted_gpus or 1, resources.megabytes * 10**6, gpu_bytes)
    _show_plans(schema, amounts, job, cluster)
    say("Dry run. Nothing was allocated or written.")


def _show_plans(schema: Schema, amounts: Amounts, job: ClickJob, cluster: Cluster) -> Needs:
    needs = click_needs(schema, amounts, job, cluster)
    plan, batch_size = plan_clicks(schema, amounts, job, cluster, needs), amounts.batch_size(job, cluster)
    show_plan(plan, exchanged_per_step(schema, amounts, job, plan), batch_size)
    if cluster.size > 1 and getattr(job, "spread", None):
        say("With spread=true, each rank also trains alone.")
        _show_plans(schema, amounts, job, cluster.one_rank)
    return needs


def show_estimate(job: ClickJob, dataset: Dataset, schema: Schema, world: World, work: Work | None = None) -> None:
    needs = _show_plans(schema, Amounts.of(dataset), job, Cluster.of(world))
    learner = ClickLearner(dataset, dataset.lanes("train", world, 0), schema, job, job.seed, world, needs)
    times = [time.perf_counter() for _ in learner.steps(_WARM_UP_STEPS + _TIMED_STEPS)]
    epoch = (times[-1] - times[_WARM_UP_STEPS - 1]) / _TIMED_STEPS * learner.steps_per_epoch
    work = work or Work([Look(1, 0)])
    trainings, most, usual = work.trainings(1), work.trainings(len(work.looks)), min(_USUAL_EPOCHS, job.train.epochs)
    total = epoch * (trainings + work.searches * _SEARCH_TRAININGS)
    say(
        f"Dry run: {work.searches} search and {'up to ' * work.confirms}{trainings} training{'s' * (trainings > 1)}. "
        f"An epoch takes {duration(epoch)}."
    )
    say(
        f"About {duration(total * usual)} if each training stops after {usual} epochs; "
        f"{duration(total * job.train.epochs)} if each runs all {job.train.epochs}."
    )
    if most > trainings:
        say(
            f"While the verdict is open it goes on, to at most {most} trainings in all ({work.looks[-1]}). "
            f"That would add about {duration((most - trainings) * epoch * usual)}."
        )
    say("Nothing was written.")
