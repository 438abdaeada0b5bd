"""Labels and row weights."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.data.sources.values import (
    Array,
    BadValue,
    as_numbers,
    as_text,
    blaming,
    per_distinct,
    without_gaps,
)

# The label of a row that has none for a task.
MISSING = -1


def read_labels(rows: pa.Table, settings: DataSettings) -> Array:
    """The labels, [rows, tasks] of 0 and 1. With several tasks, a label may also be MISSING."""
    return np.stack([read_label(rows, name, settings) for name in settings.labels], axis=1)


def read_label(rows: pa.Table, name: str, settings: DataSettings) -> Array:
    values = rows[name]
    cure = "Name the positive value with data.positive=, or cut with data.threshold=."
    with blaming(name, cure if settings.positive is None else "Spell each label one way."):
        if settings.positive is not None:
            numbers = per_distinct(values, lambda distinct: _equal_to(distinct, str(settings.positive)))
        elif settings.threshold is not None:
            numbers = as_numbers(values)
            numbers = np.where(np.isnan(numbers), np.nan, numbers > settings.threshold)
        else:
            numbers = as_numbers(values)
            if len(other := numbers[(numbers != 0) & (numbers != 1) & ~np.isnan(numbers)]):
                raise BadValue(f"a label must be 0 or 1, and one is {other[0]:g}")
    with blaming(name, "Remove those rows, or give them a label."):
        if len(settings.labels) == 1 and np.isnan(numbers).any():
            raise BadValue("some rows have no label")
    return np.nan_to_num(numbers, nan=MISSING).astype(np.int8)


def read_weights(rows: pa.Table, settings: DataSettings) -> Array:
    if settings.weight is None:
        return np.ones(len(rows), np.float32)
    with blaming(settings.weight, "Every row needs a finite weight of 0 or more."):
        weights = as_numbers(rows[settings.weight])
        if len(bad := weights[~(np.isfinite(weights) & (weights >= 0))]):
            raise BadValue(f"a weight is {'missing' if np.isnan(bad[0]) else bad[0]}")
    return weights.astype(np.float32)


def negative_weight(settings: DataSettings, split: str) -> float:
    """How many real rows each of a split's rows stands for if its first label is 0."""
    return 1 / settings.negative_rate if split in settings.downsampled else 1.0


def _equal_to(values: pa.Array, positive: str) -> Array:
    """Marks the values that count as positive. Words such as `none` and `-` can be real negative labels."""
    text, wanted = as_text(values), as_text(pa.array([positive]), ())[0].as_py()
    is_word = pc.is_in(pc.utf8_lower(text), pa.array(["none", "-", (wanted or "").lower()]))
    text = pc.if_else(is_word, text, without_gaps(text))
    for label in set(text.drop_null().to_pylist()) - {wanted}:
        if _gist(label) == _gist(wanted or ""):
            raise BadValue(f"'{label}' is almost the positive value, '{positive}', and would count as a negative")
    return as_numbers(pc.equal(text, wanted))


def _gist(label: str) -> str:
    label = label.casefold().strip(" .'\"")
    return "1" if label in ("true", "yes", "y", "t", "+1") else label
