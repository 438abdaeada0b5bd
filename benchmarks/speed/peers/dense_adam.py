"""One dense table that Adam updates whole, as in the AutoField paper. Usage: FOLDER HIDDEN BATCH_SIZE"""

import json
import sys
from pathlib import Path

import torch
from plain import measure, perceptron, read_batches, read_tables, train_epoch

folder, hidden, size = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        sizes, width = torch.tensor([table["num_embeddings"] for table in tables]), tables[0]["embedding_dim"]
        self.offsets, self.table = sizes.cumsum(0) - sizes, torch.nn.Embedding(int(sizes.sum()), width)
        self.dense = perceptron(len(tables) * width, hidden)
        torch.nn.init.xavier_uniform_(self.table.weight)

    def forward(self, ids):
        return self.dense(self.table(ids + self.offsets).flatten(1))


model = Model(read_tables(folder))
optimiser, loss = torch.optim.Adam(model.parameters(), 0.002), torch.nn.BCEWithLogitsLoss()
measure(
    model,
    lambda batches: train_epoch(model, optimiser, batches, loss),
    lambda split: read_batches(folder / f"{split}.parquet", size),
)
