"""Next-item models on the shared logs. Usage: python -m benchmarks.next_item LOG "KEY=VALUE ..." ...

Each argument is one run of `fieldcut manas`, but for its last training, which nothing can test.
`attributes` in place of a key adds the log's table of items.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import WORK, WORLD
from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.sequences.batches import window_batches
from fieldcut.pipeline.sequences.catalogue import every_item, recommend
from fieldcut.pipeline.sequences.network import SequenceNetwork
from fieldcut.pipeline.sequences.trials import load_log, refit_trial, sequence_trial
from fieldcut.pipeline.training.model_store import StoredModel
from fieldcut.pipeline.training.trial_store import TrialStore

_RARE = 5


def on_rare_items(folder, dataset):
    """Test NDCG@10 over the rows whose target is that of at most five training rows, and the share of those rows."""
    network, gains = SequenceNetwork.load(StoredModel.open(str(folder), "manas"), WORLD), []
    targets = [rows["target"].to_numpy() for rows in dataset.splits["train"].read(dataset.folder, ["target"])]
    is_rare = torch.from_numpy(np.bincount(np.concatenate(targets), minlength=network.rows) <= _RARE)
    for batch in window_batches(dataset.lanes("test", WORLD), ["seen"], 2048):
        found = recommend(network, batch.history, batch.capacity, 10, batch.seen, every_item(network))
        hits = (found.items == batch.targets[:, None])[is_rare[batch.targets.cpu()]].cpu()
        gains += (hits / torch.arange(2, 12).log2()).sum(1).tolist()
    return np.mean(gains), len(gains) / dataset.splits["test"].rows


def measure(log, words):
    folder, started = Path(os.environ["FIELDCUT_DATA"], log), time.perf_counter()
    keys = [f"data.items={folder}/items.parquet" if word == "attributes" else word for word in words.split()]
    job = compose_job("manas", [f"data.path={folder}/interactions.parquet", "data.order=position", *keys])
    dataset, store = load_log(job, WORLD), TrialStore([Location.of(WORK / log)], 600, Cache(), WORLD)
    judged = sequence_trial(dataset, job, store, "", WORLD, with_model=True)
    record = judged.record
    curve = [round(point["full/ndcg@10"], 4) for point in record["training"]["history"]]
    print(f"{log} {words}: validation {curve}, with counts {record['valid']['full/ndcg@10']:.4f}")
    print(f"  Test {record['test']['full']}, in {judged.folder}")
    if log == "amazon-sports":
        print("  Rare items {:.4f}, in {:.0%} of the rows".format(*on_rare_items(judged.folder / "model", dataset)))
    if job.train.refit:
        print(f"  Refitted {refit_trial(dataset, job, store, WORLD, record, 1).record['test']['full']}")
    print(f"  {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    for words in sys.argv[2:]:
        measure(sys.argv[1], words)
