"""A click model as an ONNX graph from encoded ids to click probabilities. Running it needs no TorchRec."""

import contextlib
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.pipeline.clicks.network import ClickNetwork, scoring_rows
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.serving.scorer import encode_rows

# One ONNX file holds under 2 GiB. Larger weights go to a second file.
_INLINE_BYTES = 2**30
# The first that can match text against a pattern.
_OPSET = 20


class _Graph(nn.Module):
    """The network as it is exported.

    Each field comes as ids and weights, both [rows, any length], padded with weight 0.

    The scores are [rows], or with several tasks [rows, tasks].
    """

    def __init__(self, network: ClickNetwork) -> None:
        super().__init__()
        self.model, self._base_logits = network.model, network.base_logits
        self._configs, self._fields = network.tables.configs, list(network.schema.fields)
        self.tables = nn.ModuleList(nn.Embedding.from_pretrained(shard.weights) for shard in network.tables.shards)

    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        ids, weights = (dict(zip(self._fields, inputs[start::2], strict=True)) for start in (0, 1))
        pooled = [
            (table(ids[name]) * weights[name][:, :, None]).sum(1)
            for table, config in zip(self.tables, self._configs, strict=True)
            for name in config.feature_names
        ]
        keys = [key for keys in get_embedding_names_by_table(self._configs) for key in keys]
        values = KeyedTensor(keys, [part.shape[1] for part in pooled], torch.cat(pooled, 1))
        scores = (self.model(values).reshape(-1, len(self._base_logits)) + self._base_logits).sigmoid()
        return scores if len(self._base_logits) > 1 else scores[:, 0]


def encoded_inputs(rows: pa.Table, schema: Schema) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    for name, bags in encode_rows(rows, schema).items():
        lengths, weights = np.diff(bags.offsets), np.ones(len(bags.ids)) if bags.weights is None else bags.weights
        inputs[f"{name}.ids"] = padded(lengths, bags.ids.astype(np.int64), 0)
        inputs[f"{name}.weights"] = padded(lengths, weights.astype(np.float32), 0)
    return inputs


def padded(lengths: Array, items: Array, padding: Any) -> Array:
    """Lists that lie end to end, as the rows of a matrix."""
    matrix = np.full((len(lengths), lengths.max(initial=1)), padding, items.dtype)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = items
    return matrix


def onnx_scorer(
    path: Path, schema: Schema, inputs_of: Callable[[pa.Table, Schema], dict[str, Array]]
) -> Callable[[pa.Table], Array]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    size = scoring_rows(len(schema.fields), "cpu")

    def score(rows: pa.Table) -> Array:
        batches = (inputs_of(rows.slice(start, size), schema) for start in range(0, len(rows), size))
        return np.concatenate([session.run(None, inputs)[0] for inputs in batches])

    return score


def save_onnx(network: ClickNetwork, path: Path) -> None:
    """Write a network as ONNX. The network's tables must be whole and on the CPU."""
    fields, rows = network.schema.fields, torch.export.Dim("rows")
    example = [
        torch.ones(3, 2, dtype=dtype) * bool(dtype.is_floating_point)
        for _ in fields
        for dtype in (torch.long, torch.float)
    ]
    lengths = [torch.export.Dim(f"length{number}") for number in range(len(fields))]
    large = sum(shard.weights.nbytes for shard in network.tables.shards) > _INLINE_BYTES
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Graph(network).eval(),
            (example,),
            path,
            input_names=[f"{name}.{part}" for name in fields for part in ("ids", "weights")],
            output_names=["score"],
            dynamic_shapes=([{0: rows, 1: length} for length in lengths for _ in range(2)],),
            external_data=large,
            opset_version=_OPSET,
            verbose=False,
        )
