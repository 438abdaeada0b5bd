"""The table of `data.items`: each item's categories, lists and numbers, as a few numbered attributes."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings, FieldSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.data.fields.encode import raw_bags
from fieldcut.pipeline.data.fields.fit import fit_field
from fieldcut.pipeline.data.fields.infer import infer_field
from fieldcut.pipeline.data.fields.times import as_seconds
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, UNSEEN_ID, Vocabulary
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array, as_text, blaming, joined
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.raw_log import RawLog, typed_ids

MOST_ATTRIBUTES, _QUANTILES = 16, 16
_LOW_HALF = 2**32 - 1


def read_columns(source: Source, columns: list[str]) -> pa.Table:
    """Some columns of a table that fits in memory."""
    chunks = [rows for unit in source.units for _, rows in source.read(unit, columns)]
    return pa.table({name: joined(name, [rows[name] for rows in chunks] or [pa.nulls(0)]) for name in columns})


def read_attributes(
    files: list[InputFile], log: RawLog, vocabulary: Vocabulary, cache: Cache, world: World
) -> tuple[Vocabulary, Array]:
    """The vocabulary with the items that the log lacks, and each id's attributes: [ids, any], from 1, padded with 0."""
    item = log.settings.item
    source = Source(files, DataSettings(label=item), cache, world)
    source.require([item], "data.item, which data.items must also have")
    rows = read_columns(source, list(source.types))
    names = log.ids(item, rows[item])
    if not (vocabulary.ids(names) >= FIRST_ID).any():
        raise FieldcutError(f"No '{item}' of data.items is in the log. Write the ids alike in both.")
    new = names.filter(vocabulary.ids(names) == UNSEEN_ID).unique().sort()
    with blaming(item, "Write the ids of data.items as those of the log are."):
        typed_ids(new, log.id_type(item))
    vocabulary = vocabulary.grown(
        Vocabulary(pa.table({"value": new, "count": np.zeros(len(new), np.int64)})), 2**31 - 3
    )
    ids, pairs, count = vocabulary.ids(names).astype(np.int64), [np.empty(0, np.int64)], 0
    unused = {name: None for name in rows.column_names if name != item}
    for name, owners, values in _values(rows.drop_columns(item), source):
        distinct = values.drop_null().unique().sort()
        numbers = pc.index_in(values, distinct).fill_null(-1).to_numpy()
        pairs.append(_shared(ids[owners], numbers) + count)
        count += len(distinct)
        if len(pairs[-1]):
            unused.pop(name, None)
    for name in unused:
        say(f"Not used: '{name}' of data.items, in which no two items share a category, a list item or a number.")
    return vocabulary, _matrix(np.concatenate(pairs), FIRST_ID + len(vocabulary))


def _values(rows: pa.Table, source: Source) -> Iterator[tuple[str, Array, pa.Array]]:
    """A column's name, some rows and a value of each. A number or a time has the value of its quantile."""
    every = np.arange(len(rows))
    for name in sorted(rows.column_names):
        values = rows[name].combine_chunks()
        spec = infer_field(name, values, name in source.untyped, FieldSettings())
        with blaming(name, "Mend the value, or leave the column out of data.items."):
            if spec.kind == "multi":
                lengths, items, _ = raw_bags(name, fit_field(name, spec, values, _QUANTILES, None), rows)
                yield name, np.repeat(every, lengths), as_text(items)
            if spec.kind == "categorical" or spec.both:
                yield name, every, as_text(values)
            if spec.kind in ("numeric", "time") or spec.both:
                numbers = as_seconds(values, spec.format, strict=False)
                known = np.sort(numbers[has_number := np.isfinite(numbers)])
                quantiles = np.searchsorted(known, numbers[has_number]) * _QUANTILES // max(len(known), 1)
                yield name, every[has_number], pa.array(quantiles)


def _shared(ids: Array, numbers: Array) -> Array:
    """The distinct pairs of an id, times 2^32, and an attribute's number. One that only one item has tells nothing."""
    pairs = np.unique((ids << 32 | numbers)[(numbers >= 0) & (ids >= FIRST_ID)])
    return pairs[np.bincount(attributes := pairs & _LOW_HALF)[attributes] > 1]


def _matrix(pairs: Array, ids: int) -> Array:
    """Each id's attribute numbers. Of too many, an item keeps those that fewest others have."""
    if not len(pairs):
        raise FieldcutError(
            "No two items of data.items share a category, a list item or a number. Leave data.items out."
        )
    owners = pairs >> 32
    _, attributes, sizes = np.unique(pairs & _LOW_HALF, return_inverse=True, return_counts=True)
    order = np.lexsort((attributes, sizes[attributes], owners))
    owners, numbers = owners[order], attributes[order] + 1
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    matrix = np.zeros((ids, min(places.max() + 1, MOST_ATTRIBUTES)), np.int32)
    kept = places < MOST_ATTRIBUTES
    matrix[owners[kept], places[kept]] = numbers[kept]
    return matrix
