"""Whether splits that the user gave could have been drawn at random, row by row. Only then may folds mix them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy.special import chdtrc

from fieldcut.configs.data_settings import SPLITS
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.overlap import has_copies
from fieldcut.pipeline.data.fields.encode import Bags
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.pieces import FIELD

_MOST_IDS, _HASHED_VALUES, _FALSE_ALARM = 2**20, 512, 1e-3
# An id with fewer rows of a class than this in all the splits is counted along with others.
_FREQUENT = 50


def splits_are_alike(dataset: Dataset, min_count: int) -> bool:
    """Whether the splits look like random draws from one population.

    Each column must have the same values and clicks in all of them. That fails for later days and other users.
    """
    chances = list(_chances(dataset, min_count))
    return min(chances) * len(chances) > _FALSE_ALARM and not has_copies(dataset.folder, dataset.splits)


def _chances(dataset: Dataset, min_count: int) -> Iterator[float]:
    """For each column, the chance that splits drawn at random would differ as much."""
    sizes = {FIELD + name: min(table.num_embeddings, _MOST_IDS) for name, table in dataset.schema.table_of.items()}
    sizes |= dict.fromkeys({"day", "group"}.intersection(dataset.extras), _HASHED_VALUES)
    counts = {column: np.zeros((len(SPLITS), size + 1, 2), np.int64) for column, size in sizes.items()}
    for number, split in enumerate(SPLITS):
        for rows in dataset.splits[split].read(dataset.folder, ["label", *sizes]):
            clicks = (rows["label"].to_numpy() == 1).astype(np.int64)
            for column, size in sizes.items():
                np.add.at(counts[column][number], (_first_ids(rows, column, size), clicks), 1)
    for column, own in counts.items():
        table = dataset.schema.table_of[column.removeprefix(FIELD)] if column.startswith(FIELD) else None
        unseen = table.unseen_id if table and table.ids == "vocabulary" else None
        yield _chance_of(_cells(own, unseen, min_count))


def _first_ids(rows: pa.Table, column: str, size: int) -> Array:
    """The first id of each row. An empty bag has `size`."""
    if not column.startswith(FIELD):
        return rows[column].to_numpy() % size
    bags = Bags.of(rows[column], size)
    return np.where(np.diff(bags.offsets) > 0, np.r_[bags.ids % size, 0][bags.offsets[:-1]], size)


def _cells(counts: Array, unseen: int | None, min_count: int) -> Array:
    """Pool counts into cells, from [splits, ids, classes] to [splits, cells].

    A rare id is known to a row if enough other training rows have it.
    """
    others = counts[0].sum(axis=1) - np.array([1, 0, 0])[:, None]
    known, frequent = others >= min_count, counts.sum(axis=0) >= _FREQUENT
    if unseen is not None:
        known[:, unseen] = frequent[unseen] = False
    rare = counts * ~frequent
    return np.hstack([counts[:, frequent], *((rare * each[..., None]).sum(axis=1) for each in (known, ~known))])


def _chance_of(cells: Array) -> float:
    """The p-value of Pearson's test that all the splits fill the cells alike."""
    cells = cells[:, cells.sum(axis=0) >= _FREQUENT]
    if cells.shape[1] < 2 or not cells.any(axis=1).all():
        return 1.0
    expected = np.outer(cells.sum(axis=1), cells.sum(axis=0)) / cells.sum()
    return float(chdtrc((len(cells) - 1) * (cells.shape[1] - 1), np.sum((cells - expected) ** 2 / expected)))
