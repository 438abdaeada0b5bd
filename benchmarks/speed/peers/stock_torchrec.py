"""`DistributedModelParallel` with fused row-wise Adagrad. Usage: FOLDER HIDDEN BATCH_SIZE

On a GPU it has TorchRec's train pipeline, bf16 dense layers and fused Adam.
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from plain import measure, perceptron, read_batches, read_tables
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.streamable import Pipelineable

folder, hidden, size = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
tables = [EmbeddingBagConfig(**table, feature_names=[table["name"]]) for table in read_tables(folder)]


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking), self.labels.to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)
        self.labels.record_stream(stream)


class Dense(torch.nn.Sequential):
    def forward(self, x):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda" and self.training):
            return super().forward(x).float()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.dense = Dense(perceptron(sum(table.embedding_dim for table in tables), hidden)).to(device)

    def forward(self, batch):
        logits = self.dense(self.tables(batch.features).values())[:, 0]
        return F.binary_cross_entropy_with_logits(logits, batch.labels), logits


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(batch.to(device))[1]


def load(split):
    batches = []
    for ids, labels in read_batches(folder / f"{split}.parquet", size):
        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        features = KeyedJaggedTensor([table.name for table in tables], ids.T.flatten(), lengths=lengths).sync()
        pinned = device.type == "cuda"
        batches.append(
            (Batch(features.pin_memory(), labels.pin_memory()) if pinned else Batch(features, labels), labels)
        )
    return batches


def train(batches):
    if device.type == "cpu":
        for batch, _ in batches:
            optimiser.zero_grad()
            sharded(batch)[0].backward()
            optimiser.step()
        return
    pipeline, stream = TrainPipelineSparseDist(sharded, optimiser, device), (batch for batch, _ in batches)
    for _ in batches:
        pipeline.progress(stream)
    pipeline.detach()


dist.init_process_group(
    "nccl" if device.type == "cuda" else "gloo", Path(tempfile.mkdtemp(), "store").as_uri(), None, 1, 0
)
model = Model()
sharders = [EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.03})]
fused = {table.name: ParameterConstraints(["table_wise"], ["fused"]) for table in tables}
plan = EmbeddingShardingPlanner(Topology(world_size=1, compute_device=device.type), constraints=fused).plan(
    model, sharders
)
sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
optimiser = torch.optim.Adam(model.dense.parameters(), 0.002, fused=device.type == "cuda")
measure(Logits(sharded), train, load)
