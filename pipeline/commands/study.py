"""`fieldcut study`: experiments that share one folder of remembered searches and trainings."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fieldcut.configs.derived import with_model
from fieldcut.configs.jobs import SequenceStudyJob, StudyJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.commands.common import load_data
from fieldcut.pipeline.commands.migration import earlier_log_key
from fieldcut.pipeline.report.page import write_study_page
from fieldcut.pipeline.report.sequences import show_log
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.trials import load_log
from fieldcut.pipeline.studies import selectors, sequences, subsets, transfer
from fieldcut.pipeline.studies.click_lab import ClickLab
from fieldcut.pipeline.studies.findings import Findings
from fieldcut.pipeline.training.trial_store import TrialStore

_STUDIES: dict[str, Callable[[Any], Findings]] = {
    "selectors": selectors.selectors,
    "transfer": transfer.transfer,
    "ablations": selectors.ablations,
    "sweep": selectors.sweep,
    "subsets": subsets.subsets,
    "curves": selectors.curves,
    "overall": sequences.overall,
    "sampling": sequences.sampling,
    "convergence": sequences.convergence,
    "history": sequences.history,
    "latency": sequences.latency,
}


def run(job: StudyJob | SequenceStudyJob, world: World) -> None:
    folder = RunFolder("study", job, job.out, world)
    lab: ClickLab | sequences.SequenceLab
    if isinstance(job, StudyJob):
        dataset = load_data(job, world)
        key, lab = dataset.key, ClickLab(job, dataset, folder, world)
        if "subsets" in job.study:
            subsets.check_subsets(lab)
    else:
        log = load_log(with_model(job, "manas"), world, world.from_leader(lambda: earlier_log_key(job)))
        show_log(log, generated=not job.data.path)
        key, lab = log.key, sequences.SequenceLab(job, log.key, folder, world)
    with folder.claimed(key):
        result = folder.load(RESULT) or {"studies": {}}
        for name in job.study:
            findings = dataclasses.asdict(_STUDIES[name](lab))
            result["studies"][name] = findings | folder.provenance()
            world.from_leader(lambda: write_study_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            show_tables(findings["tables"])
        TrialStore([folder.location], job.checkpoint_seconds, Cache(job.cache), world).tidy()
    say(f"Report: {folder / 'report.html'}")
