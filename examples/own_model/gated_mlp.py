"""A team's own click model. It imports nothing from fieldcut. From this folder:

fieldcut select --config-dir configs model=gated_mlp budget.fields=6
"""

from torch import nn


class GatedMLP(nn.Module):
    def __init__(self, tables, hidden):
        """`tables` are TorchRec's `EmbeddingBagConfig`s. The other arguments come from `model.options`."""
        super().__init__()
        width = sum(table.embedding_dim * len(table.feature_names) for table in tables)
        self.layers = nn.Sequential(nn.Linear(width, 2 * hidden), nn.GLU(), nn.Linear(hidden, 1))

    def forward(self, pooled):
        """A `KeyedTensor`, in the order of the tables, to one logit per row."""
        return self.layers(pooled.values())[:, 0]
