"""How good the chosen cuts are. Usage: python -m benchmarks.selection memory|planted|wide"""

import sys

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import WORK, Bench, given_splits
from benchmarks.planted import planted_rows, recovered
from fieldcut.selection.budget import Budget
from fieldcut.selection.tables import Cut


def top(search, costs, count):
    return search.choose(Budget({"fields": count}), costs)


def memory(split="test"):
    bench = Bench(*given_splits("criteo"))
    search, costs, ratio = bench.search("budget.memory=10%")
    limit, everything = costs.of()["memory"] / 10, tuple(costs.fields)
    tables = [table for table in costs.tables if table.name in bench.dataset.schema.vocabularies]

    def alike(width):
        """Every table at one width, and every vocabulary cut by one factor."""
        widths = {table.name: width for table in costs.tables}
        for factor in np.linspace(1, 0, 1000):
            rows = {t.name: min(t.num_embeddings, max(16, int(t.num_embeddings * factor))) for t in tables}
            if costs.of(Cut(everything, rows, widths))["memory"] <= limit:
                return Cut(everything, rows, widths)

    cuts = {"searched": search.choose(bench.budget("budget.memory=10%"), costs)}
    cuts |= {f"all alike at width {width}": alike(width) for width in (16, 8, 4)}
    print(f"full: {bench.auc(split=split):.4f}, {10 * limit:,.0f} bytes; the search took {ratio:.2f} trainings")
    for name, cut in cuts.items():
        print(f"{name}: {bench.auc(cut, split):.4f}, {costs.of(cut)['memory']:,.0f} bytes, {len(cut.fields)} fields")


def generated(rows, count, seed):
    table, needed = planted_rows(rows, count, useful=10, seed=seed)
    path = WORK / f"planted-{rows}-{count}-{seed}.parquet"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path)
    search, costs, ratio = Bench(f"data.path={path}").search("budget.fields=10")
    return recovered(top(search, costs, 10).fields, needed), ratio


def planted(first=0):
    for seed in range(int(first), int(first) + 10):
        print(
            "seed {}: recovered {}, the search took {:.2f} trainings".format(seed, *generated(100_000, 200, seed)),
            flush=True,
        )


def wide():
    print("1,000 fields: recovered {}, the search took {:.2f} trainings".format(*generated(100_000, 1000, 0)))


if __name__ == "__main__":
    {job.__name__: job for job in (memory, planted, wide)}[sys.argv[1]](*sys.argv[2:])
