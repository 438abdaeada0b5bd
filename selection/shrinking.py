"""Make a full-sized model behave as if its tables had fewer rows or were narrower."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.selection.gates import with_values


def within_rows(
    features: KeyedJaggedTensor,
    tables: Sequence[EmbeddingBagConfig],
    rows: Mapping[str, int],
    stand_ins: Mapping[str, int],
) -> KeyedJaggedTensor:
    """Send the ids that lie past a table's `rows` to its stand-in row."""
    shrunk = {
        name: table.name
        for table in tables
        if table.name in stand_ins and rows[table.name] < table.num_embeddings
        for name in table.feature_names
    }
    if not shrunk:
        return features
    ids = features.values().clone()
    for name, field_ids in zip(features.keys(), ids.split(features.length_per_key()), strict=True):
        if name in shrunk:
            field_ids.masked_fill_(field_ids >= rows[shrunk[name]], stand_ins[shrunk[name]])
    return KeyedJaggedTensor(
        features.keys(),
        ids,
        features.weights_or_none(),
        features.lengths(),
        stride=features.stride(),
        length_per_key=features.length_per_key(),
    )


def within_widths(
    pooled: KeyedTensor,
    tables: Sequence[EmbeddingBagConfig],
    choices: Sequence[Mapping[str, int]],
    chosen: torch.Tensor | int = 0,
) -> KeyedTensor:
    """Zero the columns that lie past a table's width. Each row takes its widths from its `chosen` one of `choices`."""
    # A cheaper model may stand in during the search, and lack the wide tables.
    table_of = {
        key: table
        for table in reversed(tables)
        for name in table.feature_names
        for key in (name, f"{name}@{table.name}")
    }
    masks = np.ones((len(choices), pooled.values().shape[1]), np.float32)
    for name, start, stop in zip(pooled.keys(), pooled.offset_per_key(), pooled.offset_per_key()[1:], strict=False):
        for mask, widths in zip(masks, choices, strict=True):
            if (table := table_of.get(name)) and widths[table.name] < table.embedding_dim:
                mask[start + widths[table.name] : stop] = 0
    return pooled if masks.all() else with_values(pooled, pooled.values() * pooled.values().new_tensor(masks)[chosen])
