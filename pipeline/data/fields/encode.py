"""Raw columns to ids. Training and prediction both go through here.

An encoded column has one of four types: int32, one id or -1 for none; int64, two such ids; float32, a position between
two neighbouring rows; or a list of (id, weight).
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.pipeline.data.fields.lists import as_lists, split_pairs
from fieldcut.pipeline.data.fields.schema import Field, Schema, Table
from fieldcut.pipeline.data.fields.times import DAY, as_seconds
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID
from fieldcut.pipeline.data.sources.hashing import hash_text, hash_values, mix
from fieldcut.pipeline.data.sources.values import (
    NULL_MARKERS,
    Array,
    BadValue,
    Column,
    as_numbers,
    as_text,
    blaming,
    family,
    marks,
    per_distinct,
    plain,
    require_all_digits,
    without_gaps,
)

NO_ID = -1
# A vector's components count up to this many standard deviations.
VECTOR_LIMIT = 10
# The rows of a time's table for midnight and for Monday. 1970 began on a Thursday, which is weekday 3.
FIRST_HOUR, FIRST_WEEKDAY, WEEKDAY_OF_1970 = 1, 25, 3
_CURES = {
    "numeric": "Mend the value, or set data.fields.{0}.kind=categorical.",
    "time": "Mend the value, or set data.fields.{0}.format, or list it in data.fields.{0}.nulls.",
}


@dataclass(frozen=True)
class Bags:
    """One field's ids for many rows. Row i holds ids[offsets[i]:offsets[i + 1]]. No `weights` means all 1."""

    ids: Array
    weights: Array | None
    offsets: Array

    @classmethod
    def of(cls, encoded: Column, table_rows: int) -> "Bags":
        encoded = plain(encoded)
        if family(encoded.type) == "list":
            lengths, items = as_lists(encoded)
            ids, weights = (part.to_numpy() for part in items.flatten())
            return cls(ids, weights, _offsets(lengths))
        values = encoded.to_numpy()
        if pa.types.is_integer(encoded.type):
            ids = values.view(np.int32).reshape(len(values), values.itemsize // 4)
            if ids.min(initial=0) == NO_ID:
                return cls(ids[ids != NO_ID], None, _offsets(np.sum(ids != NO_ID, axis=1)))
            return cls(ids.ravel(), None, _steps(*ids.shape))
        ids, weights = np.empty((len(values), 2), np.int32), np.empty((len(values), 2), np.float32)
        lower, above = blended(values, table_rows)
        ids[:, 0], ids[:, 1] = lower, lower + 1
        weights[:, 0], weights[:, 1] = 1 - above, above
        return cls(ids.ravel(), weights.ravel(), _steps(len(values), 2))

    @property
    def row_of_id(self) -> Array:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


def encode_field(name: str, schema: Schema, rows: pa.Table) -> pa.Array:
    spec, table = schema.fields[name], schema.table_of[name]
    with blaming(name, _CURES.get(spec.kind, "Mend the value, or change data.fields.{0}.").format(name)):
        if spec.kind == "multi":
            return _encode_bags(name, schema, rows)
        if spec.kind == "vector":
            return _encode_vectors(rows[name], spec)
        if spec.kind == "categorical" and not table.knots:
            return pa.array(_ids(id_values(name, spec, rows), table, schema))
        values = without_nulls(rows[name], spec.nulls)
        if spec.kind == "time":
            return _encode_times(as_seconds(values, spec.format))
        if schema.blends(name):
            return pa.array(_positions(as_numbers(values), spec))
        ids = _ids(id_values(name, spec, rows), table, schema)
        knots = np.round(_positions(as_numbers(values, strict=spec.kind == "numeric"), spec))
        return _pairs(knots, ids)


def has_gaps(encoded: pa.ChunkedArray) -> bool:
    """Whether rows may differ in their number of ids."""
    if pa.types.is_integer(encoded.type):
        return bool(encoded.to_numpy().view(np.int32).min() == NO_ID)
    return family(encoded.type) == "list"


def field_hashes(name: str, schema: Schema, rows: pa.Table, encoded: pa.Array) -> Array:
    """A number per row that tells the field's values apart, even those that share a row of its table."""
    spec = schema.fields[name]
    if spec.kind == "categorical":
        table, ids = schema.table_of[name], encoded.to_numpy().view(np.int32).reshape(len(rows), -1)[:, -1]
        hashes = ids.astype(np.uint64)
        if table.ids != "given":
            is_shared = ids == table.unseen_id if table.ids == "vocabulary" else ids != NULL_ID
            hashes[is_shared] = hash_values(rows[name].filter(is_shared))
        return hashes
    if spec.kind in ("numeric", "time"):
        numbers = np.nan_to_num(as_seconds(rows[name], spec.format, strict=False), nan=0.1)
        # A float32 comes back from text as another float64.
        return (
            numbers.clip(-1e38, 1e38).astype(np.float32).view(np.uint32)
            if schema.blends(name)
            else numbers.view(np.uint64)
        )
    bags = Bags.of(encoded, 0)
    sums = np.cumsum(mix(mix(bags.ids) + np.asarray(bags.weights).view(np.uint32)))
    return np.diff(np.r_[np.uint64(0), sums][bags.offsets])


def without_nulls(values: Column, nulls: list[str] | None) -> Column:
    """A column with null in place of the column's own spellings of it."""
    if not nulls:
        return values
    is_null = per_distinct(values, lambda distinct: marks(pc.is_in(as_text(distinct, ()), pa.array(nulls))))
    return values.take(pa.array(np.arange(len(values)), mask=is_null))


def id_values(name: str, spec: Field, rows: pa.Table) -> Column:
    """The raw values that a field looks up as ids. A number is one id however it is written."""
    if spec.kind == "multi":
        return raw_bags(name, dataclasses.replace(spec, weights=name if spec.weights == name else None), rows)[1]
    values = without_nulls(rows[name], spec.nulls)
    return pa.array(as_numbers(values, strict=False).clip(-(2**53), 2**53)) if spec.kind == "numeric" else values


def raw_bags(name: str, spec: Field, rows: pa.Table) -> tuple[Array, pa.Array, Array | None]:
    """A field's lengths, items and weights, without its padding and with only the last `max_length` items of a row."""
    (lengths, items), weights = as_lists(rows[name], spec.delimiter), None
    if spec.weights == name:
        items, weights = split_pairs(items)
    elif spec.weights:
        weight_lengths, weight_items = as_lists(rows[spec.weights], spec.delimiter)
        weights = as_numbers(weight_items) if np.array_equal(weight_lengths, lengths) else np.full(len(items), np.nan)
    kept, row_of_item = np.ones(len(items), bool), np.repeat(np.arange(len(lengths)), lengths)
    if spec.nulls:
        kept = per_distinct(
            items, lambda distinct: marks(as_text(distinct, [*NULL_MARKERS, *(spec.nulls or ())]).is_valid())
        )
        lengths = np.bincount(row_of_item[kept], minlength=len(lengths))
    if spec.max_length and lengths.max(initial=0) > spec.max_length:
        kept &= np.cumsum(lengths)[row_of_item] - np.cumsum(kept) < spec.max_length
        lengths = np.minimum(lengths, spec.max_length)
    if weights is not None and not np.isfinite(weights := weights[kept]).all():
        raise BadValue(f"each item needs exactly one finite weight in '{spec.weights}'")
    return lengths, items.filter(kept), weights


def raw_vectors(values: Column, delimiter: str | None, length: int | None) -> tuple[Array, Array]:
    """Which rows have a vector, and those vectors as a matrix."""
    lengths, items = as_lists(values, delimiter)
    present = lengths > 0
    length = length or int(lengths.max(initial=1))
    if len(wrong := lengths[present & (lengths != length)]):
        raise BadValue(f"a vector has {wrong[0]} numbers where others have {length}")
    return present, as_numbers(items).reshape(-1, length)


def _ids(values: Column, table: Table, schema: Schema) -> Array:
    def convert(distinct: pa.Array) -> Array:
        if table.ids == "vocabulary":
            ids = schema.vocabularies[table.name].ids(distinct)
            return np.where(ids == NULL_ID, ids, ids + table.knots)
        require_all_digits(distinct)
        if table.ids == "given":
            return _given_ids(without_gaps(as_text(distinct)), table)
        text = as_text(distinct, ())
        buckets = (hash_text(text) % np.uint64(table.num_embeddings - FIRST_ID)).astype(np.int32) + FIRST_ID
        return np.where(marks(text.is_null()), NULL_ID, buckets)

    if table.ids == "given" and pa.types.is_integer(values.type):
        low, high = pc.min_max(values).as_py().values()
        if low is None or (low >= 0 and high < table.num_embeddings):
            return plain(values).cast(pa.int32()).fill_null(NO_ID).to_numpy()
    return per_distinct(values, convert)


def _given_ids(text: pa.LargeStringArray, table: Table) -> Array:
    whole = pc.match_substring_regex(text, r"^\d{1,18}$")
    ids = pc.if_else(whole, text, str(table.num_embeddings)).cast(pa.int64()).fill_null(NO_ID).to_numpy()
    if len(outside := text.filter(ids >= table.num_embeddings)):
        raise BadValue(
            f"'{outside[0]}' is not an id of table '{table.name}', which has 0 to {table.num_embeddings - 1}"
        )
    return ids.astype(np.int32)


def _encode_bags(name: str, schema: Schema, rows: pa.Table) -> pa.Array:
    spec = schema.fields[name]
    lengths, items, weights = raw_bags(name, spec, rows)
    ids = _ids(items, schema.table_of[name], schema)
    weights = np.ones(len(ids)) if weights is None else weights
    if not (known := ids != NO_ID).all():
        lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[known], minlength=len(lengths))
        ids, weights = ids[known], weights[known]
    if spec.pooling == "mean":
        weights = weights / np.repeat(lengths, lengths)
    return _lists(lengths, ids, weights)


def knot_scale(spec: Field) -> Array:
    """A field's knots on the scale that they are blended on.

    Between knots a position is linear in asinh, so a long tail does not crush the rest.
    """
    return np.arcsinh(spec.knots or [0.0])


def knot_positions(numbers: Array, scales: Sequence[Array]) -> Array:
    """Where each number lies among its field's knots.

    `numbers` is [fields, rows], and `scales` has each field's `knot_scale`. Knot k has row k + 1.
    """
    pairs = zip(np.arcsinh(numbers), scales, strict=True)
    positions = [np.interp(own, knots, _knot_rows(len(knots))) for own, knots in pairs]
    return np.where(np.isnan(numbers), NULL_ID, positions).astype(np.float32)


@functools.cache
def _knot_rows(knots: int) -> Array:
    return np.arange(1.0, knots + 1)


def _positions(numbers: Array, spec: Field) -> Array:
    return knot_positions(numbers[None], [knot_scale(spec)])[0]


def blended(positions: Array, table_rows: Array | int) -> tuple[Array, Array]:
    """The row below each position, and the weight of the row above it."""
    lower = np.minimum(np.floor(positions), table_rows - 2)
    return lower, positions - lower


def _encode_times(seconds: Array) -> pa.Array:
    known = np.isfinite(seconds)
    hours = (np.where(known, seconds, 0) // 3600).astype(np.int64)
    weekdays = (hours * 3600 // DAY + WEEKDAY_OF_1970) % 7
    return _pairs(np.where(known, FIRST_HOUR + hours % 24, NULL_ID), np.where(known, FIRST_WEEKDAY + weekdays, NO_ID))


def _encode_vectors(values: pa.ChunkedArray, spec: Field) -> pa.Array:
    """Encode vectors. A row per component, weighted by its standardised value: a learned linear map."""
    length = len(spec.mean or [])
    present, vectors = raw_vectors(values, spec.delimiter, length)
    standard = np.nan_to_num((vectors - np.array(spec.mean)) / np.array(spec.scale))
    weights = standard.clip(-VECTOR_LIMIT, VECTOR_LIMIT) / np.sqrt(length)
    return _lists(present * length, np.tile(np.arange(length), len(vectors)), weights.ravel())


@functools.lru_cache(4)
def _steps(rows: int, ids: int) -> Array:
    """The offsets of rows that all have as many ids. Fields share them."""
    return np.arange(0, rows * ids + 1, ids, dtype=np.int32)


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _pairs(first: Array, second: Array) -> pa.Array:
    return pa.array(np.stack([first, second], axis=1).astype(np.int32).view(np.int64).ravel())


def _lists(lengths: Array, ids: Array, weights: Array) -> pa.Array:
    items = pa.StructArray.from_arrays([ids.astype(np.int32), weights.astype(np.float32)], ["id", "weight"])
    return pa.LargeListArray.from_arrays(_offsets(lengths), items)
