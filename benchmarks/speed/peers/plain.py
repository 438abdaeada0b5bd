"""What the peers' scripts share. Each ends by printing one line of JSON."""

import json
import time

import numpy as np
import pyarrow.parquet as pq
import torch
from sklearn.metrics import roc_auc_score

DROPOUT = 0.2


def read_tables(folder):
    return json.loads((folder / "tables.json").read_text())["tables"]


def read_batches(path, size):
    """Ready-made batches of ids, [rows, fields], and labels."""
    rows = pq.read_table(path)
    ids = torch.from_numpy(np.column_stack([column.to_numpy() for column in rows.drop_columns("label").columns]))
    return list(zip(ids.long().split(size), torch.tensor(rows["label"].to_numpy()).float().split(size), strict=True))


def perceptron(inputs, hidden):
    layers = []
    for size in hidden:
        layers += [torch.nn.Linear(inputs, size), torch.nn.ReLU(), torch.nn.Dropout(DROPOUT)]
        inputs = size
    return torch.nn.Sequential(*layers, torch.nn.Linear(inputs, 1))


def train_epoch(model, optimiser, batches, loss):
    for inputs, labels in batches:
        optimiser.zero_grad()
        loss(model(inputs).flatten(), labels).backward()
        optimiser.step()


def measure(model, train, load):
    """One epoch of `train(batches)`, then the AUC of the other splits. `load(split)` is not in the training's time."""
    batches = load("train")
    started = time.perf_counter()
    train(batches)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    found = {"rows_per_second": sum(len(labels) for _, labels in batches) / (time.perf_counter() - started)}
    model.eval()
    for split in ("valid", "test"):
        with torch.no_grad():
            scores, labels = zip(
                *((model(inputs).flatten().cpu(), labels) for inputs, labels in load(split)), strict=True
            )
        found["quality"] = roc_auc_score(torch.cat(labels), torch.cat(scores))
    print(json.dumps(found))
