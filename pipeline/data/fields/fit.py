"""Fit a schema to training rows: knots, vocabularies and table sizes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings, FieldSettings
from fieldcut.pipeline.data.fields.counting import count_values
from fieldcut.pipeline.data.fields.encode import id_values, raw_vectors, without_nulls
from fieldcut.pipeline.data.fields.schema import (
    MAX_LIST_LENGTH,
    MAX_TABLE_BYTES,
    TIME_ROWS,
    Field,
    Schema,
    Table,
    table_name,
)
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.data.sources.values import Array, BadValue, as_numbers, as_text, blaming, plain
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.pipeline.runtime.world import World

_ID_KINDS = ("categorical", "multi")
_DEFAULT_MAX_LENGTH = 100


def fit_field(name: str, given: FieldSettings, values: pa.Array, knots: int, own: Table | None) -> Field:
    """Fit one field to its training values. `own` is the table that a team brought for it."""
    kind, nulls = str(given.kind), given.nulls or None
    if kind not in _ID_KINDS and (given.table or given.buckets or given.weights or own):
        raise FieldcutError(f"'{name}' is {kind}, but only ids can have a shared table, buckets or weights.")
    with blaming(name, f"Mend the value, or set data.fields.{name}.kind."):
        if kind == "numeric" or (given.both and kind == "categorical"):
            numbers = as_numbers(without_nulls(values, nulls), strict=kind == "numeric")
            return Field(kind, knots=_knots(numbers, knots), nulls=nulls)
        if kind == "vector":
            vectors = np.ma.masked_invalid(raw_vectors(values, given.delimiter, None)[1])
            _check_length(name, vectors.shape[1])
            mean, scale = vectors.mean(axis=0).filled(0), vectors.std(axis=0).filled(1)
            return Field(kind, given.delimiter, mean=mean.tolist(), scale=np.where(scale > 0, scale, 1).tolist())
        if kind == "multi":
            max_length = given.max_length or (MAX_LIST_LENGTH if own else _DEFAULT_MAX_LENGTH)
            _check_length(name, max_length)
            pooling = given.pooling or (own.pooling.lower() if own else "mean")
            return Field(kind, given.delimiter, pooling, given.weights, max_length, nulls=nulls)
        as_text(values[:1])  # Fails now, by name, if the column's type cannot be an id.
    return Field(kind, format=given.format if kind == "time" else None, nulls=nulls)


def outline_schema(
    fields: dict[str, Field], given: Mapping[str, FieldSettings], width: int, own: Schema | None
) -> Schema:
    """Everything but the vocabularies. `own` holds the tables that a team brought."""
    members: dict[str, list[str]] = {}
    for name in fields:
        if not (own and name in own.table_of):
            members.setdefault(given[name].table or name, []).append(name)
    tables = [_new_table(shared, names, fields, given, width) for shared, names in members.items()]
    return Schema(fields, [*(own.tables if own else []), *tables])


def with_vocabularies(
    outline: Schema,
    read: Callable[[list[str]], Iterable[pa.Table]],
    settings: DataSettings,
    scratch: Path,
    world: World,
) -> tuple[Schema, dict[str, int]]:
    """The finished schema, and the number of distinct training values of each table that has a vocabulary.

    `read` gives columns of this rank's training rows.
    A vocabulary that the outline already has keeps its ids, and grows unless it was shrunk to a budget.
    """
    wanting = [table for table in outline.tables if table.ids == "vocabulary" and not table.shrunk]
    names = [(number, name) for number, table in enumerate(wanting) for name in table.feature_names]

    def chunks() -> Iterator[tuple[int, pa.Array, pa.Array]]:
        for rows in read([name for _, name in names]) if names else ():
            yield from filter(None, threaded(functools.partial(counted_in, rows), names))

    def counted_in(rows: pa.Table, entry: tuple[int, str]) -> tuple[int, pa.Array, pa.Array] | None:
        number, name = entry
        # Encoding meets a bad value again, and names it along with those of the other columns.
        with suppress(BadValue, pa.ArrowException):
            distinct, counts = plain(id_values(name, outline.fields[name], rows)).value_counts().flatten()
            return number, as_text(distinct, ()), counts
        return None

    counts = count_values(chunks(), len(wanting), settings.min_count, settings.max_vocabulary, scratch, world)
    counted = {table.name: count for table, count in zip(wanting, counts, strict=True)}
    vocabularies = dict(outline.vocabularies)
    for name, count in counted.items():
        earlier = vocabularies.get(name)
        vocabularies[name] = (
            count.vocabulary if earlier is None else earlier.grown(count.vocabulary, settings.max_vocabulary)
        )
    tables = [
        dataclasses.replace(table, num_embeddings=table.unseen_id + 1 + len(vocabularies[table.name]))
        if table.name in counted
        else table
        for table in outline.tables
    ]
    schema = Schema(outline.fields, tables, vocabularies)
    check_sizes(schema)
    return schema, {name: count.distinct for name, count in counted.items()}


def check_sizes(schema: Schema) -> None:
    for table in schema.tables:
        if table.bytes > MAX_TABLE_BYTES or table.num_embeddings >= 2**31:
            raise FieldcutError(
                f"The table of '{table.feature_names[0]}' has {table.num_embeddings:,} rows of width "
                f"{table.embedding_dim}, past the limit of {MAX_TABLE_BYTES >> 30} GiB and 2^31 rows. "
                "Give it fewer rows or a smaller width."
            )


def _check_length(name: str, length: int) -> None:
    if length > MAX_LIST_LENGTH:
        raise FieldcutError(f"'{name}' has {length:,} items per row, past the limit of {MAX_LIST_LENGTH:,}. Use fewer.")


def _knots(numbers: Array, count: int) -> list[float]:
    """Quantiles. Where common values take up many of them, the spare knots go to the other values."""
    numbers = numbers[np.isfinite(numbers)]
    knots = np.unique(numbers)
    if len(knots) > count:
        knots = np.unique(np.quantile(numbers, np.linspace(0, 1, count), method="nearest"))
        if len(knots) < count // 2:
            others = numbers[~np.isin(numbers, knots)]
            knots = np.union1d(knots, np.quantile(others, np.linspace(0, 1, count - len(knots)), method="nearest"))
    return knots.tolist()


def _new_table(
    shared: str,
    names: list[str],
    fields: Mapping[str, Field],
    given: Mapping[str, FieldSettings],
    width: int,
) -> Table:
    def agreed(option: str) -> int | None:
        values = {getattr(given[name], option) for name in names} - {None}
        if len(values) > 1:
            raise FieldcutError(f"{', '.join(names)} share a table, so they need the same {option}.")
        return values.pop() if values else None

    specs, buckets = [fields[name] for name in names], agreed("buckets")
    knots = max(len(specs[0].knots or []), 1) if given[names[0]].both and specs[0].knots is not None else 0
    if knots or all(spec.kind in _ID_KINDS for spec in specs):
        rows, ids = FIRST_ID + (buckets or knots), "hash" if buckets else "vocabulary"
    elif len(names) > 1:
        raise FieldcutError(f"{', '.join(names)} share a table, so each must be categorical or multi.")
    else:
        sizes = {
            "numeric": 1 + max(len(specs[0].knots or []), 1),
            "time": TIME_ROWS,
            "vector": len(specs[0].mean or []),
        }
        rows, ids = sizes[specs[0].kind], "computed"
    # The mean of one id is that id, so single-valued fields fit either pooling.
    pooling = "MEAN" if {spec.pooling for spec in specs} - {None} == {"mean"} else "SUM"
    return Table(table_name(shared), rows, agreed("width") or width, names, pooling, ids=ids, knots=knots)
