"""Whether `because` is faithful. Usage: python -m benchmarks.reasons MODEL_FOLDER LOG_FILE

It takes each user's best item, and finds its rank without the items of its reason, and without as many others.
"""

import sys

import numpy as np
import pyarrow.parquet as pq

from fieldcut.pipeline.serving.recommender import Recommender


def ranks_after_removing(recommender, histories, deepest=1000):
    """For the histories that have as many other items as the reason has. A rank past `deepest` counts as that."""
    random, cases = np.random.default_rng(0), []
    for history, found in zip(histories, recommender.recommend(histories, k=1), strict=True):
        others = [item for item in history if item not in found.because[0]]
        if len(others) >= len(found.because[0]):
            cases.append(
                (history, found.items[0], found.because[0], random.permutation(others)[: len(found.because[0])])
            )

    def rank(history, item, removed):
        (found,) = recommender.recommend([[own for own in history if own not in removed]], deepest, exclude=history)
        return found.items.index(item) + 1 if item in found.items else deepest

    return np.array([[rank(history, item, removed) for removed in both] for history, item, *both in cases]).T


if __name__ == "__main__":
    rows = pq.read_table(sys.argv[2]).sort_by([("user_id", "ascending"), ("position", "ascending")])
    histories = rows.group_by("user_id", use_threads=False).aggregate([("item_id", "list")])["item_id_list"].to_pylist()
    chosen = [items[-10:] for items in histories[:: len(histories) // 2000]]
    for title, ranks in zip(
        ("the reason", "as many others"), ranks_after_removing(Recommender(sys.argv[1]), chosen), strict=True
    ):
        print(
            f"Without {title}: median rank {np.median(ranks):.0f}, {np.mean(ranks <= 10):.0%} of {len(ranks)} in top 10"
        )
