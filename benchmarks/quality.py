"""The default model against LightGBM tuned on validation rows. Usage: python -m benchmarks.quality NAME..."""

import sys

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import SEEDS, Bench, given_splits, split_path
from fieldcut.selection.judging.comparison import compare
from fieldcut.selection.judging.scored import Scored


def lightgbm_scores(name, numeric):
    """Test scores for each seed, with the best of a random search."""
    train, valid, test = (pq.read_table(split_path(name, split)) for split in ("train", "valid", "test"))
    small = len(train) < 500_000
    columns = [column for column in train.column_names if column != "label"]
    codes = {column: train[column].unique() for column in columns if column not in numeric}

    def matrix(rows):
        values = (pc.index_in(rows[c], codes[c]) if c in codes else rows[c] for c in columns)
        return np.stack([value.cast(pa.float32(), safe=False).to_numpy() for value in values], axis=1)

    categories = [columns.index(column) for column in codes]
    training = lightgbm.Dataset(
        matrix(train),
        train["label"].to_numpy(),
        categorical_feature=categories,
        params={"feature_pre_filter": False, "verbose": -1},
    )
    validation = training.create_valid(matrix(valid), valid["label"].to_numpy())

    def fit(settings, seed):
        fixed = {"objective": "binary", "metric": "auc", "verbose": -1, "seed": seed}
        fixed["learning_rate"] = 0.03 if small else 0.2
        return lightgbm.train(
            fixed | settings, training, 2000, [validation], callbacks=[lightgbm.early_stopping(50, verbose=False)]
        )

    random = np.random.default_rng(0)
    space = {
        "num_leaves": [15, 31, 63, 127],
        "feature_fraction": [0.25, 0.4, 0.7],
        "min_data_in_leaf": [20, 100],
        "cat_smooth": [10, 50, 150],
        "cat_l2": [10, 100],
        "max_cat_threshold": [32, 256],
        "lambda_l2": [0, 20],
    }
    tries = [{key: random.choice(values).item() for key, values in space.items()} for _ in range(12 if small else 2)]
    best = max(tries, key=lambda settings: fit(settings, 0).best_score["valid_0"]["auc"])
    return test["label"].to_numpy(), [fit(best, seed).predict(matrix(test)) for seed in SEEDS]


def in_file_order(scores):
    """Encoding shuffled these rows as one chunk, with a permutation seeded by their number."""
    ordered = np.empty_like(scores)
    ordered[np.random.default_rng(len(scores)).permutation(len(scores))] = scores
    return ordered


for name in sys.argv[1:]:
    bench = Bench(*given_splits(name))
    ours = [in_file_order(bench.train(seed=seed).test_scores(0, len(bench.trials.test))[:, 0]) for seed in SEEDS]
    print(f"{name}: fieldcut {bench.auc():.4f} {[round(bench.auc(seeds=[seed]), 4) for seed in SEEDS]}", flush=True)
    labels, theirs = lightgbm_scores(
        name, [key for key, spec in bench.dataset.schema.fields.items() if spec.kind == "numeric"]
    )
    if not np.array_equal(
        labels,
        in_file_order(next(bench.dataset.splits["test"].read(bench.dataset.folder, ["label"]))["label"].to_numpy()),
    ):
        raise SystemExit("The two models' rows are not in the same order.")
    difference = compare(Scored(labels, np.ones(len(labels)), theirs, ours), "auc")
    print(
        f"  LightGBM {bench.auc() - difference.delta:.4f}; "
        f"fieldcut minus LightGBM {difference.delta:+.4f} {np.round(difference.interval(), 4)}",
        flush=True,
    )
