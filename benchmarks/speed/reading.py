"""Rows per second from prepared Parquet to batches on the device, with none kept there. Usage: FOLDER BATCH_SIZE"""

import json
import sys
import time

import torch

from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.data.stream.batches import Loader
from fieldcut.pipeline.runtime.world import World

dataset, world = Dataset.load(Location.of(sys.argv[1])), World.alone("cuda:0" if torch.cuda.is_available() else "cpu")
rates = []
for epoch in range(4):
    started, loader = time.perf_counter(), Loader(dataset.lanes("train", world, 0), dataset.schema, weighted=False)
    for batch in loader.batches(int(sys.argv[2]), (1, epoch)):
        last = batch
    last.ids.sum().item()
    rates.append(dataset.splits["train"].rows / (time.perf_counter() - started))
print(json.dumps({"rows_per_second": sorted(rates[1:])[1]}))
