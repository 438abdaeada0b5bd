"""Tell integer codes, whose order means nothing, from quantities."""

import numpy as np

from fieldcut.pipeline.data.times import name_words
from fieldcut.pipeline.data.values import Array

_CODE_WORDS = {"id", "uid", "uuid", "guid", "code", "key", "hash", "zip", "sku", "type", "category", "cat"}
_QUANTITY_WORDS = {
    *("count", "cnt", "num", "n", "total", "sum", "avg", "mean", "max", "min", "amount", "price", "cost", "age"),
    *("days", "hours", "minutes", "seconds", "duration", "size", "length", "score", "rate", "ratio", "rank"),
}
# Up to here a numeric field gives every value a row of its own, so a wrong guess costs little.
_FEW_VALUES = 24


def holds_codes(name: str, numbers: Array, labels: Array) -> bool:
    """By the name if it tells, then by how click rates and counts vary between neighbouring values."""
    known = np.isfinite(numbers)
    numbers, labels = numbers[known], labels[known]
    if not len(numbers) or (numbers % 1).any():
        return False
    words = name_words(name)
    if bool(words & _CODE_WORDS) != bool(words & _QUANTITY_WORDS):
        return bool(words & _CODE_WORDS)
    values, index, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(values) <= 2 or np.abs(values).max() > 2**53:
        return True
    if (np.diff(numbers) > 0).all():
        return True  # A row number.
    by_clicks = _clicks_jump(np.bincount(index, labels), counts)
    if by_clicks is not None:
        return by_clicks
    return len(values) > _FEW_VALUES and not _thins_out(values, counts)


def _clicks_jump(clicks: Array, counts: Array) -> bool | None:
    """True if neighbours' click rates differ as much as any two values' do, False if they follow a trend,
    and None if the labels cannot tell."""
    rate = clicks.sum() / counts.sum()
    if rate in (0, 1):
        return None
    surprise = (clicks - counts * rate) / np.sqrt(counts * rate * (1 - rate))
    # Capping keeps a few very common values, such as a quantity's 0, from deciding alone.
    surprise = surprise.clip(-6, 6)
    spread, trend = np.mean(surprise**2) - 1, np.mean(surprise[1:] * surprise[:-1])
    noise = 1 / np.sqrt(len(counts))
    if spread > 6 * noise and trend < 0.3 * spread:
        return True
    tenths = np.cumsum(counts) * 10 // (counts.sum() + 1)
    rows = np.bincount(tenths, counts)
    deviations = (np.bincount(tenths, clicks) - rows * rate) ** 2 / (rows.clip(1) * rate * (1 - rate))
    return False if deviations.sum() > 40 * (1 + max(spread, 0)) or trend > 4 * noise * (1 + abs(spread)) else None


def _thins_out(values: Array, counts: Array) -> bool:
    """Quantities have a tail, where codes fill their range."""
    position = (np.repeat(values, counts) - values[0]) / (values[-1] - values[0])
    return bool(np.mean(position > 0.9) < 0.01 and np.mean(np.diff(values) == 1) < 0.995) or values[0] < -1
