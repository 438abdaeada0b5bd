"""`fieldcut study`: experiments that share one folder of remembered searches and trainings."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fieldcut.configs.jobs import StudyJob
from fieldcut.pipeline.commands.common import load_data
from fieldcut.pipeline.report.console import say
from fieldcut.pipeline.report.page import write_study_page
from fieldcut.pipeline.report.terminal import show_tables
from fieldcut.pipeline.run_folder import RESULT, RunFolder
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.studies import selectors, subsets, transfer
from fieldcut.pipeline.studies.click_lab import ClickLab
from fieldcut.pipeline.studies.findings import Findings

_STUDIES: dict[str, Callable[[Any], Findings]] = {
    "selectors": selectors.selectors,
    "transfer": transfer.transfer,
    "ablations": selectors.ablations,
    "sweep": selectors.sweep,
    "subsets": subsets.subsets,
    "curves": selectors.curves,
}


def run(job: StudyJob, world: World) -> None:
    folder = RunFolder("study", job, job.out, world)
    dataset = load_data(job, world)
    lab = ClickLab(job, dataset, folder, world)
    if "subsets" in job.study:
        subsets.check_subsets(lab)
    with folder.claimed(dataset.key):
        result = folder.load(RESULT) or {"studies": {}}
        for name in job.study:
            findings = dataclasses.asdict(_STUDIES[name](lab))
            result["studies"][name] = findings | folder.provenance()
            world.from_leader(lambda: write_study_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            show_tables(findings["tables"])
    say(f"Report: {folder / 'report.html'}")
