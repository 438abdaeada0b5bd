"""The default search without each of its corrections. Usage: python -m benchmarks.ablations DATA [SEEDS [WITHOUT ...]]

DATA is a shared split, `tangled`, or one of PLANTED. Real data is judged on validation rows.
"""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np

from benchmarks.harness import Bench, given_splits
from benchmarks.planted import recovered
from benchmarks.selection import SMALL_MODEL, planted_bench, shortfalls, small_tangled, top
from fieldcut.selection.elimination.counted import Counted

# Rows, fields, the ids of each field of the pair, and a model that can learn it.
PLANTED = {"planted": (50_000, 100, 4, "mlp"), "wide_pair": (200_000, 16, 48, "deepfm")}
WITHOUT = {
    "nothing": {},
    "random_gates": {"schedule.Elimination.gate_values": lambda self, _: self._open[None]},
    "counted": {"round.Counted": lambda *_: Counted()},
    "holding": {f"{module}.holding_share": lambda *_: 1.0 for module in ("round", "counted")},
    "trying": {"round.Round._try": lambda self, bids: self._tried.setdefault(_moves(bids), _as_priced(bids))},
    "pairs": {"pairs.PairCounts.worths": lambda _: {}},
    "overlap": {"schedule.overlaps": lambda _: {}},
}


def _moves(bids):
    return tuple(bid.move for bid in bids)


def _as_priced(bids):
    return sum(bid.divergence for bid in bids), 0.0


def measure_of(data):
    """From a seed to a few figures."""
    if data in PLANTED:
        rows, fields, pair_ids, model = PLANTED[data]

        def found(seed):
            bench, needed = planted_bench(rows, fields, seed, f"model={model}", SMALL_MODEL, pair_ids=pair_ids)
            search, costs, _ = bench.search("budget.fields=10")
            has_pair = needed[0] | needed[1] <= set(top(search, costs, 7).fields)
            return [recovered(top(search, costs, 10).fields, needed), has_pair]

        return found
    if data == "tangled":
        clicks, bench = small_tangled()
        return lambda seed: shortfalls(clicks, *bench.search("budget.fields=10", seed=seed)[:2])
    bench = Bench(*given_splits(data), SMALL_MODEL)
    counts = (4, 8, 16) if len(bench.dataset.schema.fields) > 16 else (2, 3, 4)

    def aucs(seed):
        search, costs, _ = bench.search("budget.fields=4", seed=seed)
        return [bench.auc(top(search, costs, count), "valid", [0]) for count in counts]

    return aucs


def main(data, seeds=3, *names):
    measure = measure_of(data)
    for name in names or WITHOUT:
        with ExitStack() as patches:
            for target, stand_in in WITHOUT[name].items():
                patches.enter_context(patch(f"fieldcut.selection.elimination.{target}", stand_in))
            figures = np.array([measure(seed) for seed in range(int(seeds))], float)
        print(f"{data} without {name}: {figures.mean(0).round(4)}, by seed {figures.round(4).tolist()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
