"""How good the chosen cuts are. Usage: python -m benchmarks.selection memory DATA|planted|wide|rare [KIND]|rivals"""

import sys

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import WORK, Bench, given_splits
from benchmarks.planted import planted_rows, recovered
from benchmarks.rare_clicks import RareClicks
from fieldcut.pipeline.serving.scorer import Scorer
from fieldcut.selection.budget import Budget
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.sizes import smallest_type
from fieldcut.selection.tables import Cut

SMALL_MODEL = "model.hidden=[64,32]"


def top(search, costs, count):
    return search.choose(Budget({"fields": count}), costs)


def bench_on(data):
    """A shared split, or generated rows with large tables."""
    if data == "large":
        return Bench(*RareClicks(WORK, 1_000_000, 40, click_rate=0.25).keys, "train.epochs=1")
    return Bench(*given_splits(data))


def uniform_cuts(schema, costs, limit, bits):
    """Every table at one width and precision, with the values that were seen at least one number of times."""
    counts = {name: vocabulary.entries["count"].to_numpy() for name, vocabulary in schema.vocabularies.items()}
    for width in (16, 8, 4):
        widths, types = (dict.fromkeys((t.name for t in schema.tables), x) for x in (width, smallest_type(width, bits)))
        for least in np.unique(np.geomspace(1, 10**6, 500).astype(int)):
            rows = {
                t.name: t.unseen_id + 1 + int((counts[t.name] >= least).sum())
                for t in schema.tables
                if t.name in counts
            }
            if costs.of(cut := Cut(tuple(costs.fields), rows, widths, types))["memory"] <= limit:
                yield f"width {width}", cut
                break


def memory(data, precision="fp16", split="test", seeds=3):
    """The uniform cut is the best on validation rows."""
    bench, seeds = bench_on(data), range(int(seeds))
    print(f"{data}, full: {bench.auc(None, split, seeds):.4f}")
    search, costs, ratio = bench.search("budget.memory=2%", f"budget.precision={precision}")
    for share in ("10%", "2%"):
        budget = bench.budget(f"budget.memory={share}", f"budget.precision={precision}")
        alike = dict(uniform_cuts(bench.dataset.schema, costs, budget.limits["memory"], budget.bits))
        cuts = {f"searched in {ratio:.1f} trainings": search.choose(budget, costs)}
        for name in sorted(alike, key=lambda name: bench.auc(alike[name], "valid", seeds))[-1:]:
            cuts[f"uniform, {name}"] = alike[name]
        for name, cut in cuts.items():
            size = f"{costs.of(cut)['memory']:,.0f} bytes, {len(cut.fields)} fields"
            print(f"{share}, {name}: {bench.auc(cut, split, seeds):.4f}, {size}", flush=True)


def planted_bench(rows, count, seed, *keys, pair_ids=4):
    """With the sets of fields that `planted_rows` says are needed."""
    table, needed = planted_rows(rows, count, useful=10, seed=seed, pair_ids=pair_ids)
    path = WORK / f"planted-{rows}-{count}-{pair_ids}-{seed}.parquet"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path)
    return Bench(f"data.path={path}", *keys), needed


def generated(rows, count, seed):
    bench, needed = planted_bench(rows, count, seed)
    search, costs, ratio = bench.search("budget.fields=10")
    return recovered(top(search, costs, 10).fields, needed), ratio


def shortfalls(clicks, search, costs):
    """How far the chosen 10, 20, 30 and 50 fields fall short of the best, in AUC."""
    return [clicks.auc_with(clicks.best(n)) - clicks.auc_with(top(search, costs, n).fields) for n in (10, 20, 30, 50)]


def rare(kind="plain"):
    clicks = RareClicks(WORK, tangled=kind == "tangled")
    bench = Bench(*clicks.keys, "train.epochs=1")
    model = bench.trials.get(bench.dataset.schema, 0, "", with_model=True).folder / "model"
    search, costs, ratio = bench.search("budget.fields=10")
    print(f"{kind}: {np.round(shortfalls(clicks, search, costs), 4)} short; the search took {ratio:.2f} trainings")
    scores = Scorer(model.path).score(pq.read_table(clicks.folder / "test.parquet"))
    print(f"The model: {clicks.auc(scores):.4f}; the sum of shrunk effects: {clicks.auc_with(costs.fields):.4f}")


def small_tangled():
    clicks = RareClicks(WORK, 500_000, click_rate=0.08, tangled=True)
    return clicks, Bench(*clicks.keys, "train.epochs=1", SMALL_MODEL)


def rivals(*names):
    clicks, bench = small_tangled()
    for name in names or SELECTORS:
        found = bench.search(f"selection={name}", "budget.fields=10")[:2]
        print(f"{name}: {np.round(shortfalls(clicks, *found), 4)} short", flush=True)


def planted(first=0):
    for seed in range(int(first), int(first) + 10):
        print(
            "seed {}: recovered {}, the search took {:.2f} trainings".format(seed, *generated(100_000, 200, seed)),
            flush=True,
        )


def wide():
    print("1,000 fields: recovered {}, the search took {:.2f} trainings".format(*generated(100_000, 1000, 0)))


if __name__ == "__main__":
    {job.__name__: job for job in (memory, planted, wide, rare, rivals)}[sys.argv[1]](*sys.argv[2:])
