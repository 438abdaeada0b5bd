"""Find the fields that give the label away, from the clicks of every id in all the training rows."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.data.fields.encode import Bags
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.selection.judging.metrics import auc

LEAK_AUC = 0.97
_MIN_CLICKS, _MAX_IDS = 4, 2**20
# Rows all but imply a click if their odds are this high, and this many times those of all rows.
_SURE_ODDS, _SURE_LIFT = 19, 50
# The share of the clicks that one such value, or all such values together, must cover.
_ONE_VALUE, _ALL_VALUES = 0.15, 0.3


def find_leaks(names: Sequence[str], schema: Schema, chunks: Iterable[tuple[Array, pa.Table]]) -> dict[str, str]:
    """Why each leaking field looks like one. `chunks` hold labels, and the fields' encoded columns in order."""
    # By half of the rows, id and label. The two last ids stand for an empty bag and for any other.
    sizes = [min(schema.table_of[name].num_embeddings, _MAX_IDS) for name in names]
    tallies, totals = [np.zeros((2, size + 2, 2), np.int64) for size in sizes], np.zeros(2, np.int64)

    def add(labels: Array, rows: pa.Table, halves: Array, field: int) -> None:
        owners, ids = _row_ids(names[field], schema, rows.column(field), sizes[field])
        np.add.at(tallies[field].reshape(-1), (halves[owners] * (sizes[field] + 2) + ids) * 2 + labels[owners], 1)

    for labels, rows in chunks:
        halves = np.arange(totals.sum(), totals.sum() + len(labels)) % 2
        totals += np.bincount(labels, minlength=2)
        threaded(partial(add, labels, rows, halves), range(len(names)))
    found = threaded(lambda n: _reason(tallies[n], totals, schema.fields[names[n]].kind == "multi"), range(len(names)))
    return {name: reason for name, reason in zip(names, found, strict=True) if reason}


def _row_ids(name: str, schema: Schema, encoded: pa.ChunkedArray, size: int) -> tuple[Array | slice, Array]:
    """Rows and their ids: one id a row, and for a list also each of its items."""
    table, kind = schema.table_of[name], schema.fields[name].kind
    if schema.blends(name):
        return slice(None), np.round(encoded.to_numpy()).astype(np.int64)
    bags = Bags.of(encoded, table.num_embeddings)
    filled, ids = np.diff(bags.offsets) > 0, np.r_[bags.ids % size, 0]
    if table.knots:
        return slice(None), np.where(ids[1::2] == table.unseen_id, ids[:-1:2], ids[1::2])
    own = np.where(filled, size + 1 if kind in ("multi", "vector") else ids[bags.offsets[:-1]], size)
    return (np.r_[np.arange(len(own)), bags.row_of_id], np.r_[own, ids[:-1]]) if kind == "multi" else (slice(None), own)


def _reason(tally: Array, totals: Array, is_list: bool) -> str | None:
    others, clicks = totals
    if min(others, clicks) < _MIN_CLICKS:
        return None

    def covered(counts: Array) -> float:
        sure = counts[:, 1] >= max(_SURE_ODDS, _SURE_LIFT * clicks / others) * (counts[:, 0] + 0.5)
        return counts[sure, 1].max(initial=0) / clicks

    share = covered(tally.sum(0))
    if not is_list:
        # Each half of the rows is scored by the other half's click rates, so a rare id cannot vouch for itself.
        rows, seen = tally.sum(2), tally.sum(2) > 0
        scores, counts = ((tally[..., 1] - rows * clicks / totals.sum()) / (rows + 1))[::-1][seen], tally[seen]
        if (alone := auc(counts[:, 1] / rows[seen], scores, rows[seen]).value) >= LEAK_AUC:
            return f"AUC {alone:.3f} alone"
        if (together := covered(counts[np.argsort(-scores)].cumsum(0))) >= _ALL_VALUES:
            share = max(share, together)
    return (
        f"some values all but imply a click, and cover {min(share, 1):.0%} of clicks" if share >= _ONE_VALUE else None
    )
