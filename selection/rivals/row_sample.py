"""A bounded sample of training rows, with each field turned into one number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fieldcut.selection.judging.metrics import Array
from fieldcut.selection.ranks import gather_from_ranks, rank, rank_count
from fieldcut.selection.rows import Rows

_FOLDS, _PRIOR_ROWS = 5, 20


@dataclass(frozen=True)
class Numbers:
    """Sampled rows with one number for each field. `columns` is [rows, fields]."""

    columns: Array
    labels: Array
    weights: Array


class RowSample:
    """The first batches of a shuffled stream, until they hold `rows` rows over all ranks."""

    def __init__(self, fields: Sequence[str], rows: int) -> None:
        self._fields, self._room = fields, rows
        self._rows: list[tuple[Array, ...]] = []
        self._items: dict[str, list[tuple[Array, ...]]] = {name: [] for name in fields}
        self._seen = np.empty(0, np.int64)

    def add(self, rows: Rows) -> None:
        if self._room <= 0:
            return
        features, labels, weights = rows.features, rows.labels, rows.weights
        self._room -= features.stride() * rank_count()
        row_keys = torch.as_tensor(rows.keys).cpu().numpy()
        # A second epoch shows a row again, and its label would then leak between folds.
        new = ~np.isin(row_keys, self._seen)
        self._seen = np.r_[self._seen, row_keys]
        self._rows.append((row_keys[new], labels.cpu().numpy()[new], weights.cpu().numpy()[new]))
        for name, bags in features.to(torch.device("cpu")).to_dict().items():
            # Rows past the labels' are fillers.
            row = np.arange(len(new)).repeat(bags.lengths()[: len(new)])
            ids, shares = bags.values()[: len(row)].numpy(), bags.weights_or_none()
            shares = np.ones(len(row)) if shares is None else shares[: len(row)].numpy()
            self._items[name].append((row_keys[row][new[row]], ids[new[row]], shares[new[row]]))

    def __getstate__(self) -> dict[str, Any]:
        """The state for a checkpoint. A checkpoint holds every rank's rows."""
        items = {name: [tuple(_joined(batches))] for name, batches in self._items.items()}
        rows = [tuple(_joined(self._rows))]
        return vars(self) | {"_rows": rows, "_items": items, "_seen": rows[0][0]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Format version 1 has no axis for the tasks.
        self._rows = [(keys, *(each.reshape(len(keys), -1) for each in rest)) for keys, *rest in self._rows]
        if rank():
            self._rows, self._items = [], {name: [] for name in self._fields}

    def numbers(self, encoding: str) -> Iterator[Numbers]:
        """The sample as numbers, for each task.

        `codes` is the weighted sum of a row's ids, and `rates` that of their out-of-fold rates.
        """
        keys, all_labels, all_weights = _joined(self._rows)
        order, items = np.argsort(keys), [_joined(self._items[name]) for name in self._fields]
        for labels, weights in zip(all_labels[order].T, all_weights[order].T, strict=True):
            columns = []
            for owners, ids, shares in items:
                row = np.searchsorted(keys[order], owners)
                values = ids if encoding == "codes" else _rates(ids, row % _FOLDS, shares, labels[row], weights[row])
                columns.append(np.bincount(row, shares * values, len(keys)))
            yield Numbers(np.column_stack(columns)[weights > 0], labels[weights > 0], weights[weights > 0])


def _joined(batches: list[tuple[Array, ...]]) -> list[Array]:
    of_ranks = gather_from_ranks(batches)
    return [np.concatenate(parts) for parts in zip(*(batch for of_rank in of_ranks for batch in of_rank), strict=True)]


def _rates(ids: Array, folds: Array, shares: Array, labels: Array, weights: Array) -> Array:
    """How far each id's click rate in the other folds lies above the mean, shrunk towards 0 for rare ids."""
    if not len(ids):
        return ids
    codes, weights = np.unique(ids, return_inverse=True)[1], weights / max(weights.mean(), 1e-12)
    excess = weights * shares * (labels - np.average(labels, weights=weights + 1e-12))

    def other_folds(amounts: Array) -> Array:
        return np.bincount(codes, amounts)[codes] - np.bincount(codes * _FOLDS + folds, amounts)[codes * _FOLDS + folds]

    return other_folds(excess) / (other_folds(weights * np.abs(shares)) + _PRIOR_ROWS)
