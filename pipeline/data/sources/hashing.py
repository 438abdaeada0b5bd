"""Hashes of whole arrays that are the same on every machine and release. Stored models depend on them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fieldcut.pipeline.data.sources.values import Column, as_text, per_distinct

_BYTE_MASKS = np.array([2 ** (8 * count) - 1 for count in range(9)], dtype=np.uint64)


def mix(keys: NDArray[np.integer]) -> NDArray[Any]:
    """One step of SplitMix64."""
    mixed = keys.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)


def unit_interval(hashes: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (hashes >> 11) / 2**53


def hash_text(values: pa.LargeStringArray) -> NDArray[np.uint64]:
    """Start from mix(length in bytes); for each little-endian 8-byte word, zero-padded, take mix(hash ^ word)."""
    if not len(values):
        return np.empty(0, np.uint64)
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[values.offset : values.offset + len(values) + 1]
    padded = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    padded[:-8] = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))

    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes, active = mix(left), np.arange(len(values))
    while (unfinished := left > 0).any():
        if not unfinished.all():
            active, starts, left = active[unfinished], starts[unfinished], left[unfinished]
        hashes[active] = mix(hashes[active] ^ (word_at[starts] & _BYTE_MASKS[np.minimum(left, 8)]))
        starts, left = starts + 8, left - 8
    return hashes


def hash_values(values: Column) -> NDArray[np.uint64]:
    """Hashes that are equal for values that are one id, whatever their type."""
    return per_distinct(values, lambda distinct: hash_text(as_text(distinct).fill_null("")))
