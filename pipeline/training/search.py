"""Host a selector in the training loop."""

import dataclasses
import functools
from contextlib import nullcontext

from fieldcut.configs.jobs import SelectJob
from fieldcut.pipeline.data.schema import Schema
from fieldcut.pipeline.report.console import progress
from fieldcut.pipeline.training.holdout import Holdout
from fieldcut.pipeline.training.learner import Learner
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Search
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.selector import Probe

_MAX_ROWS = 2**15
_MIN_STEPS = 100


def search_steps(job: SelectJob, learner: Learner, ordinary_steps: int) -> int:
    """By default the search is as long as an ordinary training was."""
    if job.selection.epochs:
        return max(1, round(job.selection.epochs * learner.steps_per_epoch))
    return max(_MIN_STEPS, ordinary_steps)


def search_rows(valid: Holdout) -> int:
    """The other validation rows are left for confirming the cut."""
    return min(-(-len(valid) // 2), _MAX_ROWS)


def make_probes(learner: Learner, schema: Schema, valid: Holdout) -> list[Probe]:
    network = learner.network
    return [
        Probe(
            batch.features,
            batch.labels,
            batch.weights,
            functools.partial(network.tables, rows=len(batch.labels)),
            functools.partial(network.head, bf16=learner.bf16),
            batch.row_keys,
        )
        for batch in valid.loader(schema).batches(max(learner.batch_size, 1024), stop=search_rows(valid))
    ]


def run_search(learner: Learner, valid: Holdout, costs: Costs, budget: Budget, job: SelectJob, steps: int) -> Search:
    options = {key: value for key, value in dataclasses.asdict(job.selection).items() if key not in ("name", "epochs")}
    selector = SELECTORS[job.selection.name](costs, budget, steps, job.seed, learner.network.world.device, **options)
    probes = make_probes(learner, learner.network.schema, valid)
    average = learner.weight_average()
    with progress("Searching", steps) as advance:
        for step, _ in learner.steps(steps, selector):
            average.after_step(step)
            with average.applied(step) if selector.wants_averaged_weights else nullcontext():
                selector.after_step(probes)
            advance()
        with average.applied(steps):
            return selector.finish(probes)
