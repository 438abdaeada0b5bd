"""Encoded columns to `KeyedJaggedTensor` batches."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from fieldcut.pipeline.data.fields.encode import Bags
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.hashing import mix
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.lanes import FIXED_ORDER, Lanes, Window
from fieldcut.pipeline.data.stream.pieces import FIELD


@dataclass(frozen=True)
class Batch:
    """`features` may end in empty filler rows, since TorchRec needs as many rows on every rank. The rest does not."""

    features: KeyedJaggedTensor
    labels: torch.Tensor
    weights: torch.Tensor
    row_keys: torch.Tensor


def scoring_rows(schema: Schema) -> int:
    """Rows per rank in a batch that is only scored, few enough for its embeddings to stay in the CPU's cache."""
    return int(np.clip(2**17 // len(schema.fields) // 64 * 64, 256, 4096))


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
        values=_tensor(ids, device),
        weights=_tensor(weights, device) if weighted else None,
        lengths=_tensor(lengths.ravel(), device),
        stride=capacity,
        length_per_key=sizes,
    )


class Loader:
    """Batches of one split for `schema`, which is the encoded schema or a cut of it.

    A value seen n times in training is shown as unseen with probability r / (r + n), where r is `rare_id_dropout`.
    That keeps rare ids from being memorised, and trains the row that new ids will use.
    """

    def __init__(
        self, lanes: Lanes, schema: Schema, device: torch.device, negative_weight: float = 1, rare_id_dropout: float = 0
    ) -> None:
        self._lanes, self._schema, self._device, self._negative_weight = lanes, schema, device, negative_weight
        self._drop_below, rows = {}, {table.name: table.num_embeddings for table in schema.tables}
        for table, vocabulary in schema.vocabularies.items() if rare_id_dropout else ():
            chances = rare_id_dropout / (rare_id_dropout + vocabulary.entries["count"].to_numpy())
            self._drop_below[table] = np.r_[np.zeros(rows[table] - len(chances)), chances * (2**32 - 1)].astype(
                np.uint32
            )

    def batches(
        self, batch_size: int, seed: tuple[int, ...] = FIXED_ORDER, stop: int | None = None, skipped: int = 0
    ) -> Iterator[Batch]:
        """`batch_size` is global. Every rank yields the same number of batches."""
        schema, device, weighted = self._schema, self._device, self._schema.weighted
        columns = ["label", "weight", *(FIELD + name for name in schema.fields)]
        salt = np.random.default_rng(seed).integers(2**62)
        for window in self._lanes.windows(columns, batch_size, seed, stop, skipped):
            draws = (mix(window.numbers + salt) >> 32).astype(np.uint32)
            bags = {name: self._bags(name, window, draws) for name in schema.fields}
            labels = window.rows["label"].to_numpy().astype(np.float32)
            weights = window.rows["weight"].to_numpy() * np.where(labels > 0, 1, self._negative_weight)
            rows = [_tensor(array, device) for array in (labels, weights.astype(np.float32), window.numbers)]
            for start, end, capacity in zip(window.bounds[:-1], window.bounds[1:], window.capacities, strict=True):
                features = jagged(bags, start, end, int(capacity), weighted, device)
                yield Batch(features, *(tensor[start:end] for tensor in rows))

    def _bags(self, name: str, window: Window, draws: Array) -> Bags:
        table = self._schema.table_of[name]
        bags = Bags.of(window.rows[FIELD + name], table.num_embeddings)
        if table.ids != "vocabulary":
            return bags
        ids = np.where(bags.ids < table.num_embeddings, bags.ids, table.unseen_id)  # The table may have been shrunk.
        if table.name in self._drop_below:
            if bags.weights is not None:
                draws = (mix(draws[bags.row_of_id].astype(np.int64) << 31 | ids) >> 32).astype(np.uint32)
            # An odd multiplier per field turns one draw per row into a different one for each field.
            ids[draws * np.uint32(zlib.crc32(name.encode()) | 1) < self._drop_below[table.name][ids]] = table.unseen_id
        return dataclasses.replace(bags, ids=ids)


def _tensor(array: Array, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory does not wait for the GPU, so the next batch is made while this one trains."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
