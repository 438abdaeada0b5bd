"""RecTools' SASRec under leave-one-out with full ranking. Usage: train|recommend LOG FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from rectools.dataset import Dataset
from rectools.models import SASRecModel, load_model

EPOCHS = 8
job, folder = sys.argv[1], Path(sys.argv[3])
log = pd.read_parquet(sys.argv[2]).assign(weight=1, datetime=lambda rows: pd.to_datetime(rows.position, unit="s"))
from_end = log.groupby("user_id").position.rank(ascending=False)


def trainer():
    from pytorch_lightning import Trainer

    return Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, enable_progress_bar=False)


def recommend(model, rows):
    dataset = Dataset.construct(rows[["user_id", "item_id", "weight", "datetime"]])
    return model.recommend(rows.user_id.unique(), dataset, k=10, filter_viewed=True, on_unsupported_targets="ignore")


if __name__ == "__main__":
    found = {}
    if job == "train":
        shape = {"n_blocks": 1, "n_heads": 2, "n_factors": 64, "session_max_len": 10, "dropout_rate": 0.3}
        model = SASRecModel(**shape, loss="softmax", lr=0.005, batch_size=128, get_trainer_func=trainer)
        model.fit(Dataset.construct(log[from_end > 2][["user_id", "item_id", "weight", "datetime"]]))
        model.save(folder / "rectools.model")
        ranks = recommend(model, log[from_end > 1]).merge(log[from_end == 1], on=["user_id", "item_id"])["rank"]
        found["quality"] = float(np.sum(1 / np.log2(ranks + 1)) / log.user_id.nunique())
    else:
        recommend(load_model(folder / "rectools.model"), log).to_parquet(folder / "rectools.parquet")
    print(json.dumps(found))
