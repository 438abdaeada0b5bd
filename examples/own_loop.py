"""Cut the fields of TorchRec's own DLRM, in a plain training loop. Lines that end in `# +` are what fieldcut adds.

torchrun --nproc-per-node=2 examples/own_loop.py scores
fieldcut verify full=scores/full-0,scores/full-1 pruned=scores/pruned-0,scores/pruned-1
"""

import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from fieldcut.selection.budget import Budget  # +
from fieldcut.selection.carry import carry_tables  # +
from fieldcut.selection.own_loop import FieldSearch  # +

SIZES = {"ad": 200, "site": 100, "hour": 24, "session": 5000, "browser": 10, "ip": 2000}
EFFECTS = {
    name: torch.randn(SIZES[name], generator=torch.Generator().manual_seed(SIZES[name]))
    for name in ("ad", "site", "hour")
}
TABLES = [EmbeddingBagConfig(rows, 8, f"t_{name}", feature_names=[name]) for name, rows in SIZES.items()]
ROWS, STEPS = 256, 200
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")


def batches(count, seed):
    """This rank's generated clicks. Only the ad, the site, the hour and the price matter."""
    random = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    for _ in range(count):
        ids = {name: torch.randint(rows, (ROWS,), generator=random) for name, rows in SIZES.items()}
        price = torch.randn(ROWS, 1, generator=random)
        chances = (sum(effect[ids[name]] for name, effect in EFFECTS.items()) - price[:, 0]).sigmoid()
        sparse = KeyedJaggedTensor(list(ids), torch.cat(list(ids.values())), lengths=torch.ones(ROWS * len(ids)).int())
        yield price.to(DEVICE), sparse.to(DEVICE), chances.bernoulli(generator=random).to(DEVICE)


def build(tables, seed):
    torch.manual_seed(seed)
    model = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 1, [16, 8], [32, 1], DEVICE)
    apply_optimizer_in_backward(RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": 0.1})
    return DistributedModelParallel(model, device=DEVICE)


def logits(model, batch):
    return model(batch[0], batch[1])[:, 0]


def train(model, seed, search=None):
    optimiser = torch.optim.Adam(
        [weights for _, weights in in_backward_optimizer_filter(model.named_parameters())], 0.01
    )
    for batch in batches(STEPS, seed):
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(logits(model, batch), batch[2]).backward()
        optimiser.step()
        if search:  # +
            search.step(batch)  # +
    return model


@torch.no_grad()
def write_scores(model, folder):
    scores, labels = zip(
        *((logits(model.eval(), batch).sigmoid(), batch[2]) for batch in batches(40, 101)), strict=True
    )
    folder.mkdir(parents=True, exist_ok=True)
    columns = {"score": torch.cat(scores).cpu().numpy(), "label": torch.cat(labels).cpu().numpy()}
    pq.write_table(pa.table(columns), folder / f"{dist.get_rank()}.parquet")


def main(out):
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    model = build(TABLES, seed=0)
    search = FieldSearch(
        model, TABLES, batches(8, 100), logits, lambda batch: batch[2], STEPS, Budget({"fields": 3})
    )  # +
    train(model, 0, search)
    pruned = search.finish().prune()  # +
    if dist.get_rank() == 0:
        print(pruned.diff)

    for seed in (0, 1):
        full = train(build(TABLES, seed), seed)
        write_scores(full, out / f"full-{seed}")
        small = build(pruned.tables, seed)  # +
        carry_tables(full, small)  # +
        write_scores(train(small, seed), out / f"pruned-{seed}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
