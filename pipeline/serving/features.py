"""Encoded raw rows to TorchRec's input."""

from collections.abc import Mapping

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from fieldcut.pipeline.data.fields.encode import Bags


def jagged(
    bags: Mapping[str, Bags], start: int, stop: int, capacity: int, weighted: bool, device: torch.device
) -> KeyedJaggedTensor:
    """Rows `start` to `stop` of every field, padded to `capacity` rows."""
    offsets = np.stack([field.offsets[start : stop + 1] for field in bags.values()])
    lengths = np.zeros((len(bags), capacity), np.int32)
    np.subtract(offsets[:, 1:], offsets[:, :-1], out=lengths[:, : stop - start])
    parts = list(zip(bags.values(), offsets[:, 0].tolist(), offsets[:, -1].tolist(), strict=True))
    sizes = [last - first for _, first, last in parts]
    ids = np.concatenate([field.ids[first:last] for field, first, last in parts], dtype=np.int64)
    weights, end = np.ones(len(ids) * weighted, np.float32), 0
    for field, first, last in parts if weighted else ():
        end += last - first
        if field.weights is not None:
            weights[end - (last - first) : end] = field.weights[first:last]
    return KeyedJaggedTensor(
        keys=list(bags),
        values=torch.from_numpy(ids).to(device),
        weights=torch.from_numpy(weights).to(device) if weighted else None,
        lengths=torch.from_numpy(lengths.ravel()).to(device),
        stride=capacity,
        length_per_key=sizes,
    )
