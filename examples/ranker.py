"""Cut the fields of a ranker as teams serve them, inside TorchRec's train pipeline. Lines that end in `# +` are added.

It has two pooled collections, one of them weighted, sequences under attention, dense inputs and two heads.

torchrun --nproc-per-node=2 examples/ranker.py
"""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.streamable import Pipelineable

from fieldcut.selection.budget import Budget  # +
from fieldcut.selection.own_loop import FieldSearch  # +

IDS, WIDTH, LONGEST, ROWS, STEPS = 50, 8, 4, 256, 120
# The item is also the attention's query, so it is in two collections.
PLAIN, WEIGHTED, SEQUENCES = ["user", "item", "brand", "browser"], ["tags", "ads"], ["item", "history", "searches"]
COLUMNS = ["age", "price"]
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")


@dataclass
class Batch(Pipelineable):
    """`labels` are clicks and conversions. A row that was not clicked has NaN for its conversion."""

    plain: KeyedJaggedTensor
    weighted: KeyedJaggedTensor
    sequences: KeyedJaggedTensor
    columns: torch.Tensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream):
        for part in vars(self).values():
            part.record_stream(stream)


def batches(count, seed):
    """This rank's generated rows. The user, item, tags, history and price decide a click; the brand a conversion."""
    effects, random = torch.linspace(-1.5, 1.5, IDS), torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    for _ in range(count):
        ids = {name: torch.randint(IDS, (ROWS, LONGEST), generator=random) for name in PLAIN + WEIGHTED + SEQUENCES}
        shares, columns = torch.rand(ROWS, LONGEST, generator=random), torch.randn(ROWS, 2, generator=random)
        lengths = {
            name: torch.randint(1, 2 if name in PLAIN else LONGEST + 1, (ROWS,), generator=random) for name in ids
        }
        used = {name: torch.arange(LONGEST) < lengths[name][:, None] for name in ids}
        own = {name: effects[ids[name]] * used[name] for name in ids}
        click = own["user"][:, 0] + own["item"][:, 0] + (own["tags"] * shares).sum(1) - 0.7 * columns[:, 1]
        click += own["history"].sum(1) / lengths["history"]
        labels = torch.stack([click - 1, 1.5 * own["brand"][:, 0] - 2], 1).sigmoid().bernoulli(generator=random)
        labels[labels[:, 0] == 0, 1] = torch.nan
        features = [
            KeyedJaggedTensor(
                names,
                torch.cat([ids[name][used[name]] for name in names]),
                torch.cat([shares[used[name]] for name in names]) if names is WEIGHTED else None,
                torch.cat([lengths[name] for name in names]).int(),
            )
            for names in (PLAIN, WEIGHTED, SEQUENCES)
        ]
        yield Batch(*features, columns, labels)


class Top(nn.Module):
    def __init__(self):
        super().__init__()
        inputs = (len(PLAIN) + len(WEIGHTED) + len(SEQUENCES)) * WIDTH
        self.heads = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, plain, weighted, sequences, dense, labels):
        query, attended = sequences["item"].values(), []
        for name in SEQUENCES[1:]:
            items = sequences[name].to_padded_dense(LONGEST)
            absent = torch.arange(LONGEST, device=items.device) >= sequences[name].lengths()[:, None]
            attention = (items @ query[:, :, None]).masked_fill(absent[:, :, None], -1e4).softmax(1)
            attended.append((attention * items).sum(1))
        logits = self.heads(torch.cat([plain.values(), weighted.values(), *attended, dense], 1))
        return F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), ~labels.isnan()), logits


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        meta = torch.device("meta")
        self.plain = EmbeddingBagCollection(tables(EmbeddingBagConfig, PLAIN), device=meta)
        self.weighted = EmbeddingBagCollection(tables(EmbeddingBagConfig, WEIGHTED), is_weighted=True, device=meta)
        self.sequences = EmbeddingCollection(tables(EmbeddingConfig, SEQUENCES), device=meta)
        self.bottom, self.top = nn.Linear(len(COLUMNS), WIDTH).to(DEVICE), Top().to(DEVICE)

    def forward(self, batch):
        sparse = self.plain(batch.plain), self.weighted(batch.weighted), self.sequences(batch.sequences)
        return self.top(*sparse, self.bottom(batch.columns), batch.labels)


def tables(kind, names):
    prefix = "s" if kind is EmbeddingConfig else "t"
    return [kind(IDS, WIDTH, f"{prefix}_{name}", feature_names=[name]) for name in names]


def main():
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    torch.manual_seed(0)
    ranker = Ranker()
    for collection in (ranker.plain, ranker.weighted, ranker.sequences):
        apply_optimizer_in_backward(RowWiseAdagrad, collection.parameters(), {"lr": 0.1})
    model = DistributedModelParallel(ranker, device=DEVICE)
    dense = [weights for _, weights in in_backward_optimizer_filter(model.named_parameters())]
    pipeline = TrainPipelineSparseDist(model, torch.optim.Adam(dense, 0.01), DEVICE)

    search = FieldSearch(  # +
        model,
        None,
        batches(8, seed=1),
        logits=lambda model, batch: model(batch)[1],
        labels=lambda batch: batch.labels,
        steps=STEPS,
        budget=Budget({"fields": 6}),
        dense={"bottom": COLUMNS},
        pipeline=pipeline,
    )
    stream = batches(STEPS, seed=0)
    for _ in range(STEPS):
        pipeline.progress(stream)
        search.step()  # +
    pruned = search.finish().prune()  # +
    if dist.get_rank() == 0:
        print(pruned.diff)
        print({path: [table.name for table in own] for path, own in pruned.collections.items()} | pruned.dense)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
