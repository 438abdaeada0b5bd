"""DeepCTR-Torch's models at fieldcut's default sizes, in a plain loop. Usage: FOLDER MODEL BATCH_SIZE"""

import sys
import types
from pathlib import Path

import torch
from plain import DROPOUT, measure, read_batches, read_tables, train_epoch

# Importing the package asks PyPI for its latest version, through this module.
sys.modules["requests"] = types.ModuleType("requests")

from deepctr_torch import models  # noqa: E402
from deepctr_torch.inputs import SparseFeat  # noqa: E402

folder, name, size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
fields = [SparseFeat(table["name"], table["num_embeddings"], table["embedding_dim"]) for table in read_tables(folder)]
deep = {"dnn_hidden_units": (256, 128), "dnn_dropout": DROPOUT}
model = {
    "fm": lambda: models.DeepFM(fields, fields, dnn_hidden_units=()),
    "deepfm": lambda: models.DeepFM(fields, fields, **deep),
    "xdeepfm": lambda: models.xDeepFM(fields, fields, cin_layer_size=(8, 8), cin_split_half=False, **deep),
    "ipnn": lambda: models.PNN(fields, **deep),
    "wide_deep": lambda: models.WDL(fields, fields, **deep),
    "dcn": lambda: models.DCN([], fields, **deep),
    "dcn_v2": lambda: models.DCNMix([], fields, low_rank=32, num_experts=1, **deep),
}[name]()
optimiser = torch.optim.Adam(model.parameters(), 0.002)
measure(
    model,
    lambda batches: train_epoch(model, optimiser, batches, torch.nn.BCELoss()),
    lambda split: [(ids.float(), labels) for ids, labels in read_batches(folder / f"{split}.parquet", size)],
)
