"""What the cut loses when its search leaves rows to the verdict. Usage: python -m benchmarks.held_rows DATA SEEDS"""

import sys

import numpy as np

from benchmarks.harness import WORLD, Bench, given_splits
from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.clicks.folds import Folds
from fieldcut.pipeline.clicks.results import tolerance_of

COUNTS = (4, 8, 16)

if __name__ == "__main__":
    bench = Bench(*given_splits(sys.argv[1]))
    job = compose_job("select", bench.overrides)
    folds = Folds(bench.dataset, job.data, job.verdict, tolerance_of(job.budget), Cache(), WORLD)
    for title, rows in (("All the training rows", None), ("Half", folds.for_search(folds.count_after_search))):
        aucs = []
        for seed in range(int(sys.argv[2])):
            search, costs, _ = bench.search("budget.fields=4", seed=seed, rows=rows)
            cuts = [search.choose(bench.budget(f"budget.fields={count}"), costs) for count in COUNTS]
            aucs.append([bench.auc(cut, seeds=[0]) for cut in cuts])
        print(f"{title}: test AUC at {COUNTS} fields {np.mean(aucs, axis=0).round(4)}", flush=True)
