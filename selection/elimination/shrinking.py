"""Make a full-sized model behave as if its tables had fewer rows or were narrower."""

from collections.abc import Mapping, Sequence

import torch
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.selection.gates import FieldGates, with_values


class Shrinking:
    """Each field's rows, and a few choices of its width, in tensors that `set` changes in place.

    The ids that lie past a table's rows, which `limits` lists by field, go to its row in `stand_ins`.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        stand_ins: Mapping[str, int],
        gates: FieldGates,
        device: torch.device,
        choices: int = 1,
    ) -> None:
        self._stand_ins, self._gates, self._device = stand_ins, gates, device
        # A field that may shrink has no other table but its wide twin, which comes later.
        self._table_of = {name: table for table in reversed(tables) for name in table.feature_names}
        self._rows = torch.zeros(2, len(gates.index), dtype=torch.int64, device=device)
        self._widths = torch.zeros(choices, len(gates.index), dtype=torch.int64, device=device)
        self._of_keys: dict[tuple[object, ...], torch.Tensor] = {}
        self._of_columns: dict[tuple[object, ...], torch.Tensor] = {}

    def set(self, rows: Mapping[str, int], widths: Sequence[Mapping[str, int]]) -> "Shrinking":
        tables = [self._table_of[name].name if name in self._table_of else "" for name in self._gates.index]
        self.limits = [rows[table] if table in self._stand_ins else 2**62 for table in tables]
        self._rows.copy_(torch.tensor([self.limits, [self._stand_ins.get(table, 0) for table in tables]]))
        narrow = [
            {t.name: each[t.name] for t in self._table_of.values() if each[t.name] < t.embedding_dim} for each in widths
        ]
        narrowed = [[each.get(table, 2**62) for table in tables] for each in narrow]
        self._widths.copy_(torch.tensor(narrowed))
        return self

    def within_rows(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        if not self._stand_ins:
            return features
        keys, sizes, ids = features.keys(), features.length_per_key(), features.values()
        if tuple(keys) not in self._of_keys:
            self._of_keys[tuple(keys)] = torch.tensor([self._gates.index[name] for name in keys], device=self._device)
        counts = features.lengths().view(len(keys), -1).sum(1)
        fields = self._of_keys[tuple(keys)].repeat_interleave(counts, output_size=len(ids))
        limits, stand_ins = self._rows[0][fields], self._rows[1][fields]
        return KeyedJaggedTensor(
            keys,
            ids.where(ids < limits, stand_ins),
            features.weights_or_none(),
            features.lengths(),
            stride=features.stride(),
            length_per_key=sizes,
        )

    def within_widths(self, pooled: KeyedTensor, chosen: torch.Tensor | int = 0) -> KeyedTensor:
        """Zero the columns that lie past a table's width. Each row takes its widths from its `chosen` choice."""
        if (shape := (*pooled.keys(), *pooled.length_per_key())) not in self._of_columns:
            # A wide twin's columns count as the first, which no width leaves out.
            own = {key for name, table in self._table_of.items() for key in (name, f"{name}@{table.name}")}
            pairs = zip(pooled.keys(), pooled.length_per_key(), strict=True)
            self._of_columns[shape] = torch.tensor(
                [place * (key in own) for key, width in pairs for place in range(width)], device=self._device
            )
        masks = self._of_columns[shape] < self._gates.per_column(pooled, self._widths)
        return with_values(pooled, pooled.values() * masks.to(pooled.values().dtype)[chosen])
