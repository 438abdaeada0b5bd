"""How `select` ends with default settings. Usage: python -m benchmarks.decisions DATA BUDGET ...

A budget is a key such as `budget.fields=8`, or `none`. The runs share their trainings of the full model.
"""

import sys
import time

from benchmarks.harness import WORK, WORLD, given_splits
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.commands.cli import job_for
from fieldcut.pipeline.commands.common import load_data
from fieldcut.pipeline.commands.select import Selection
from fieldcut.pipeline.report import words
from fieldcut.pipeline.report.page import write_page


def select(name, budget):
    keys = [] if budget == "none" else budget.split()
    job = job_for("select", [*given_splits(name), *keys, "train.tensorboard=false", f"out={WORK / name / budget}"])
    folder, dataset = RunFolder("select", job, job.out, WORLD), load_data(job, WORLD)
    selection = Selection(job, dataset, folder, WORLD)
    with folder.claimed(dataset.key):
        runs = [folder.location, *map(Location.of, (WORK / name).iterdir())]
        selection.trials = Trials(dataset, job, WORLD, runs, full=selection.schema)
        folder.save(RESULT, result := selection.carry_out())
    write_page(result, folder / "report.html")
    return result


if __name__ == "__main__":
    for budget in sys.argv[2:]:
        started, result = time.perf_counter(), select(sys.argv[1], budget)
        print(f"{sys.argv[1]}, {budget}, {time.perf_counter() - started:.0f} s. {words.cut_sentence(result)}")
        print(f"  Test AUC {result['pruned']['auc']:.4f}. {words.verdict_sentence(result['verdict'])}")
        print(f"  Retrained on validation rows: {result['attempts']}", flush=True)
