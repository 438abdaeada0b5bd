"""`fieldcut manas`: train and evaluate one next-item model."""

import dataclasses
from typing import Any

from fieldcut.configs.jobs import ManasJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.commands.migration import earlier_log_key
from fieldcut.pipeline.commands.tracking import tracked
from fieldcut.pipeline.report.page import write_sequence_page
from fieldcut.pipeline.report.sequences import show_log, test_tables
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.log_dataset import LogDataset
from fieldcut.pipeline.sequences.trials import load_log, refit_trial, sequence_trial
from fieldcut.pipeline.training.trial_store import TrialStore


def run(job: ManasJob, world: World) -> None:
    folder = RunFolder("manas", job, job.out, world)
    dataset = load_log(job, world, world.from_leader(lambda: earlier_log_key(job)))
    show_log(dataset, generated=not job.data.path)
    with tracked(folder.location, job.mlflow, world), folder.claimed(dataset.key):
        result = folder.load(RESULT)
        if result is None:
            store = TrialStore([folder.location], job.checkpoint_seconds, Cache(job.cache), world)
            record = _train(dataset, job, store, world)
            about = {"protocol": dataset.protocol, "model": job.model.name, "data": dataset.summary()}
            result = about | record | folder.provenance()
            world.from_leader(lambda: write_sequence_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            store.tidy()
    show_tables(map(dataclasses.asdict, test_tables(result)))
    for example in result.get("expressions", {}).get("examples", [])[:2]:
        say(f"Example: {example['text']}")
    say(f"Report: {folder / 'report.html'}")


def _train(dataset: LogDataset, job: ManasJob, store: TrialStore, world: World) -> dict[str, Any]:
    """Judge the model, and publish it or its refit on everything."""
    title = f"{job.model.name}, seed {job.seed}"
    served = judged = sequence_trial(dataset, job, store, title, world, with_model=not job.train.refit)
    refit = None
    if job.train.refit:
        with_validation, served = (refit_trial(dataset, job, store, world, judged.record, later) for later in (1, 2))
        refit = with_validation.record | {"served": served.record["training"]}
    store.publish(served)
    return judged.record | {"refit": refit}
