"""How good the chosen cuts are. Usage: python -m benchmarks.selection fields|memory|subsets|planted|curve|wide"""

import itertools
import sys

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import SEEDS, WORK, Bench, given_splits
from benchmarks.planted import planted_rows, recovered
from fieldcut.selection.budget import Budget
from fieldcut.selection.tables import Cut


def top(search, costs, count):
    return search.choose(Budget({"fields": count}), costs)


def fields():
    for name in ("criteo", "census"):
        bench = Bench(*given_splits(name))
        search, costs, ratio = bench.search("budget.fields=4")
        print(f"{name}: all fields {bench.auc():.4f}; the search took {ratio:.2f} trainings")
        for count in (4, 8, 16):
            print(f"  {count} fields: {bench.auc(top(search, costs, count)):.4f} {top(search, costs, count).fields}")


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


def subsets():
    """Subsets without `user` or without `movie` are bounded by the two that hold everything else."""
    bench = Bench(*given_splits("movielens-1m"))
    names = list(bench.dataset.schema.fields)
    others = [name for name in names if name not in ("user", "movie")]
    for count in range(2, 8):
        candidates = [Cut(("user", "movie", *more)) for more in itertools.combinations(others, count - 2)]
        aucs = sorted((bench.auc(cut, seeds=[0]), cut.fields) for cut in candidates)
        print(f"{count} fields: best {aucs[-1][0]:.4f} {aucs[-1][1]}, worst {aucs[0][0]:.4f}", flush=True)
    for missing in ("user", "movie"):
        print(f"without {missing}: {bench.auc(Cut(tuple(set(names) - {missing})), seeds=[0]):.4f}", flush=True)
    search, costs, ratio = bench.search("budget.fields=2")
    print(f"the search took {ratio:.2f} trainings")
    for count in range(2, 8):
        cut = top(search, costs, count)
        print(f"{count} fields: chosen {bench.auc(cut, seeds=[0]):.4f} {cut.fields}")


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


def curve(*names):
    """Each rival gets the setting that is best on validation rows, at about the default search's compute or more."""
    settings = {
        "elimination": [[]],
        "autofield": [
            [f"selection.learning_rate={rate}", f"selection.min_temperature={cold}"]
            for rate, cold in (
                (0.001, 0.2),
                (0.003, 0.2),
                (0.01, 0.6),
                (0.01, 0.2),
                (0.05, 0.2),
                (0.2, 0.2),
                (0.05, 0.6),
            )
        ],
        "permutation": [["selection.repeats=4"], ["selection.repeats=4", "selection.epochs=2.5"]],
    }
    for name in names or ("criteo", "census"):
        bench = Bench(*given_splits(name))
        for selector, choices in settings.items():

            def loss(found, split, seed, bench=bench):
                cuts = [top(found[0], found[1], count) for count in (2, 4, 8, 16, 24)]
                return np.mean([bench.auc(None, split, [seed]) - bench.auc(cut, split, [seed]) for cut in cuts])

            tried = [(bench.search(f"selection={selector}", "budget.fields=2", *keys), keys) for keys in choices]
            first, keys = min(tried, key=lambda pair: loss(pair[0], "valid", 0))
            runs = [first] + [
                bench.search(f"selection={selector}", "budget.fields=2", *keys, seed=seed) for seed in SEEDS[1:]
            ]
            losses = [loss(found, "test", seed) for found, seed in zip(runs, SEEDS, strict=True)]
            ratio = np.mean([found[2] for found in runs])
            print(
                f"{name} {selector} {keys}: mean AUC loss {np.mean(losses):.4f} {np.round(losses, 4)}, "
                f"{ratio:.2f} trainings",
                flush=True,
            )


if __name__ == "__main__":
    {job.__name__: job for job in (fields, memory, subsets, planted, wide, curve)}[sys.argv[1]](*sys.argv[2:])
