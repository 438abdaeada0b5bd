"""A dry run: how many trainings a job will take, and about how long."""

import time

from fieldcut.configs.jobs import SelectJob
from fieldcut.pipeline.report.console import say
from fieldcut.pipeline.report.words import duration
from fieldcut.pipeline.training.learner import Learner
from fieldcut.selection.confirm import MAX_RETRAININGS

_WARM_UP_STEPS, _TIMED_STEPS = 5, 20
_USUAL_EPOCHS = 5
_SEARCH_TRAININGS = 2


def show_estimate(job: SelectJob, learner: Learner, has_limits: bool) -> None:
    times = [time.perf_counter() for _ in learner.steps(_WARM_UP_STEPS + _TIMED_STEPS)]
    epoch = (times[-1] - times[_WARM_UP_STEPS - 1]) / _TIMED_STEPS * learner.steps_per_epoch
    seeds = job.verdict.seeds
    trainings = max(seeds, 1) + seeds + (0 if has_limits else MAX_RETRAININGS - min(seeds, 1))
    searches = 0 if job.from_run else 1
    total = epoch * (trainings + searches * _SEARCH_TRAININGS)
    usual = min(_USUAL_EPOCHS, job.train.epochs)
    say(
        f"Dry run: {searches} search and {'' if has_limits else 'up to '}{trainings} trainings. "
        f"An epoch takes {duration(epoch)}."
    )
    say(
        f"About {duration(total * usual)} if each training stops after {usual} epochs; "
        f"{duration(total * job.train.epochs)} if each runs all {job.train.epochs}. Nothing was written."
    )
