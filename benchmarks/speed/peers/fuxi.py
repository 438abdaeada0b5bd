"""FuxiCTR's preprocessing, training and prediction. Usage: prepare|train|predict FOLDER [HIDDEN BATCH_SIZE]"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import pandas as pd
import pyarrow.parquet as pq
import ray
from fuxictr.features import FeatureMap
from fuxictr.preprocess import FeatureProcessor, build_dataset

job, folder = sys.argv[1], Path(sys.argv[2])
own = folder / "fuxi/clicks"
schema = pq.read_schema(folder / "train.parquet")
columns = [
    {"name": name, "active": True, "dtype": "str" if name.startswith("C") else "int", "type": "categorical"}
    for name in schema.names
    if name != "label"
]
processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, own.name, str(own.parent))


def start_ray():
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")


def network():
    """The DNN of FuxiCTR's model zoo, which its package leaves out."""
    from fuxictr.pytorch.layers import FeatureEmbedding, MLP_Block
    from fuxictr.pytorch.models import BaseModel
    from plain import DROPOUT

    class DNN(BaseModel):
        def __init__(self, features):
            super().__init__(features, verbose=0, model_root=str(own.parent), metrics=["AUC"])
            self.tables = FeatureEmbedding(features, 16)
            hidden = json.loads(sys.argv[3])
            self.dense = MLP_Block(features.sum_emb_out_dim(), hidden, "ReLU", 1, self.output_activation, DROPOUT)
            self.compile("adam", "binary_crossentropy", 0.002)
            self.reset_parameters()

        def forward(self, inputs):
            return {"y_pred": self.dense(self.tables(self.get_inputs(inputs), flatten_emb=True))}

    features = FeatureMap(own.name, str(own))
    features.load(str(own / "feature_map.json"), {"embedding_dim": 16})
    return DNN(features)


def prepare():
    start_ray()
    splits = {f"{split}_data": str(folder / f"{split}.parquet") for split in ("train", "valid", "test")}
    # A value needs five occurrences, as in fieldcut.
    build_dataset(processor, **splits, data_format="parquet", min_categr_count=5)
    return {}


def train():
    from fuxictr.pytorch.dataloaders import RankDataLoader

    start_ray()
    model = network()
    splits = {f"{split}_data": str(own / f"{split}.parquet") for split in ("train", "valid", "test")}
    training, valid, test = RankDataLoader(
        model.feature_map, **splits, batch_size=int(sys.argv[4]), data_format="parquet"
    )
    started = time.perf_counter()
    model.fit(training, 1, valid)
    speed = training.num_samples / (time.perf_counter() - started)
    return {"rows_per_second": speed, "quality": model.evaluate(test)["AUC"]}


def predict():
    """In one process, which is faster than FuxiCTR's own way through Ray and a file. The weights are untrained."""
    import torch

    model, fitted, size = network(), processor.load_pickle(), int(sys.argv[4])
    rows = fitted.preprocess(fitted.read_data(str(folder / "train.parquet"), "parquet")).collect()
    encoded = fitted.transform({name: rows[name].to_numpy() for name in rows.columns if name != "label"})
    encoded = {name: torch.tensor(ids) for name, ids in encoded.items()}
    batches = (
        {name: ids[start : start + size] for name, ids in encoded.items()} for start in range(0, len(rows), size)
    )
    pd.DataFrame({"score": model.predict(batches)}).to_parquet(own / "scores.parquet")
    return {}


print(json.dumps({"prepare": prepare, "train": train, "predict": predict}[job]()))
