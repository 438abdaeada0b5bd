"""fieldcut and its peers, side by side. Every figure is the median of several passes."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.speed import interfaces, jobs
from benchmarks.speed.table import show_medians

JOBS = (interfaces.interfaces, jobs.large, jobs.small, jobs.raw, jobs.models)
JOBS += (jobs.sasrec, jobs.search, jobs.fields, jobs.read, jobs.gpu)

if __name__ == "__main__":
    by_name = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(by_name)}; by default all but gpu")
    parser.add_argument("--passes", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.environ.get("FIELDCUT_BENCH")) as work:
        for job in [by_name[name] for name in given.jobs or by_name if given.jobs or name != "gpu"]:
            show_medians([list(job(Path(work))) for _ in range(given.passes)])
