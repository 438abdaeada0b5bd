"""Tell integer codes, whose order means nothing, from quantities."""

import numpy as np

from fieldcut.pipeline.data.fields.times import name_words
from fieldcut.pipeline.data.sources.values import Array

_CODE_WORDS = {"id", "uid", "uuid", "guid", "code", "key", "hash", "zip", "sku", "type", "category", "cat"}
_QUANTITY_WORDS = {
    *("count", "cnt", "num", "n", "total", "sum", "avg", "mean", "max", "min", "amount", "price", "cost", "age"),
    *("days", "hours", "minutes", "seconds", "duration", "size", "length", "score", "rate", "ratio", "rank"),
}
# Up to here a numeric field gives every value a row of its own, so a wrong guess costs little.
_FEW_VALUES = 128


def holds_codes(name: str, numbers: Array, labels: Array) -> bool:
    """By the name if it tells, then by how click rates vary between neighbouring values, then by their counts."""
    known = np.isfinite(numbers)
    numbers, labels = numbers[known], labels[known]
    if not len(numbers) or (numbers % 1).any():
        return False
    words = name_words(name)
    if bool(words & _CODE_WORDS) != bool(words & _QUANTITY_WORDS):
        return bool(words & _CODE_WORDS)
    values, index, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    is_row_number = (np.diff(numbers) > 0).all()
    if len(values) <= 2 or np.abs(values).max() > 2**53 or is_row_number:
        return True
    is_dense = np.mean(np.diff(values) == 1) > 0.8
    if not is_dense and np.mean(numbers == 0) > 0.5:
        return False  # An amount that most rows do not have.
    by_clicks = _clicks_jump(np.bincount(index, labels), counts)
    if by_clicks is not None:
        return by_clicks
    if is_dense and _counts_jump(counts):
        return True
    return len(values) > _FEW_VALUES and not _thins_out(values, counts)


def _clicks_jump(clicks: Array, counts: Array) -> bool | None:
    """True if click rates differ mostly within runs of neighbouring values, False if they differ mostly between
    those runs, and None if the labels cannot tell."""
    runs = min(max(len(counts) // 3, 1), 16)
    reach = np.cumsum(np.sqrt(counts))
    run_of = np.unique(((reach - np.sqrt(counts) / 2) * runs // reach[-1]), return_inverse=True)[1]
    run_clicks, run_counts = np.bincount(run_of, clicks), np.bincount(run_of, counts)
    within = _chi_square(clicks, counts, (run_clicks / run_counts)[run_of])
    between = _chi_square(run_clicks, run_counts, clicks.sum() / counts.sum())
    within_freedom, between_freedom = max(len(counts) - len(run_counts), 1), len(run_counts) - 1
    if not between_freedom:
        return None
    excess = within - within_freedom
    if excess > 5 * np.sqrt(2 * within_freedom) and excess > between:
        return True
    return False if between / between_freedom > 5 * max(within / within_freedom, 1) else None


def _chi_square(clicks: Array, counts: Array, rates: Array) -> float:
    # The floor keeps one click on a rare value, where clicks are rare, from passing for an effect.
    return float(np.sum((clicks - counts * rates) ** 2 / (counts * rates * (1 - rates)).clip(0.2)))


def _counts_jump(counts: Array) -> bool:
    """A quantity's counts rise and fall smoothly."""
    common = np.minimum(counts[2:], counts[:-2]) >= 20
    bends = np.abs(np.diff(np.log(counts), 2))[common]
    return len(bends) >= 8 and bool(np.median(bends) > 0.8)


def _thins_out(values: Array, counts: Array) -> bool:
    """Quantities have a tail or go below zero, where codes fill their range."""
    near_top = values > values[0] + 0.9 * (values[-1] - values[0])
    has_gaps = np.mean(np.diff(values) == 1) < 0.995
    return bool((counts[near_top].sum() < 0.01 * counts.sum() and has_gaps) or values[0] < -1)
