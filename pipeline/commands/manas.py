"""`fieldcut manas`: train and evaluate one next-item model."""

import dataclasses

from fieldcut.configs.jobs import ManasJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.commands.migration import earlier_log_key
from fieldcut.pipeline.report.page import write_sequence_page
from fieldcut.pipeline.report.sequences import sequence_findings, show_log
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.trials import load_log, sequence_trial
from fieldcut.pipeline.training.trial_store import TrialStore


def run(job: ManasJob, world: World) -> None:
    folder = RunFolder("manas", job, job.out, world)
    dataset = load_log(job, world, world.from_leader(lambda: earlier_log_key(job)))
    show_log(dataset, generated=not job.data.path)
    with folder.claimed(dataset.key):
        result = folder.load(RESULT)
        if result is None:
            store = TrialStore([folder.location], job.checkpoint_seconds, Cache(job.cache), world)
            trial = sequence_trial(dataset, job, store, f"{job.model.name}, seed {job.seed}", world, with_model=True)
            store.publish(trial)
            about = {"protocol": dataset.protocol, "model": job.model.name, "data": dataset.summary()}
            result = about | trial.record | folder.provenance()
            world.from_leader(lambda: write_sequence_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            store.tidy()
    show_tables([dataclasses.asdict(sequence_findings(result).tables[0])])
    for example in result.get("expressions", {}).get("examples", [])[:2]:
        say(f"Example: {example['text']}")
    say(f"Report: {folder / 'report.html'}")
