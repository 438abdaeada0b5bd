"""Encode the few rows of one request. Arrow takes a fixed time for each column, which would be most of it.

So ids are remembered, and numbers are placed for all fields at once. All else goes to `encode_field`.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from fieldcut import Problems
from fieldcut.pipeline.data.fields.encode import NO_ID, Bags, blended, encode_field, knot_positions, knot_scale
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID, is_plain
from fieldcut.pipeline.data.sources.values import Array, python_column, without_views

# Each field remembers up to this many of its commonest values, and as many others.
_REMEMBERED = 2**17
# As keys, True and 1.0 would stand for 1, which as ids they need not.
_ID_TYPES, _NUMBER_TYPES = frozenset[type]((str, int, type(None))), frozenset[type]((float, int, type(None)))
Columns = Mapping[str, Any]


def request_columns(rows: pa.Table, schema: Schema) -> Columns:
    """A request's columns. Those that Python's values stand for exactly become lists."""

    def is_exact(name: str, kind: pa.DataType) -> bool:
        if pa.types.is_floating(kind):
            return name in schema.fields and schema.fields[name].kind == "numeric"
        return pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.null())

    pairs = zip(rows.column_names, rows.columns, strict=True)
    return {name: column.to_pylist() if is_exact(name, column.type) else column for name, column in pairs}


def _encoded(name: str, schema: Schema, columns: Columns) -> pa.Array:
    needed = {column: columns[column] for column in filter(None, (name, schema.fields[name].weights))}
    arrays = {key: own if isinstance(own, pa.ChunkedArray) else python_column(own) for key, own in needed.items()}
    return encode_field(name, schema, without_views(pa.table(arrays)))


class _Ids(dict[Any, int]):
    """One field's row for each value, or with both views the second of its rows. Threads may share it."""

    def __init__(self, name: str, schema: Schema) -> None:
        self._name, self._schema, self._table = name, schema, schema.table_of[name]
        self._nulls, vocabulary = schema.fields[name].nulls or (), schema.vocabularies.get(self._table.name)
        self._known = vocabulary.by_text(_REMEMBERED) if vocabulary else {}
        self._knows_all = vocabulary is not None and len(vocabulary) <= _REMEMBERED
        self._exact_below = 2**53 if schema.fields[name].knots is not None else 2**64

    def __missing__(self, value: Any) -> int:
        whole = int(value) if type(value) is float and value.is_integer() else value
        text = str(whole) if type(whole) is int and abs(whole) < self._exact_below else value
        if type(text) is not str or text in self._nulls:
            found = self._encode(value)
        elif self._known.get(text, NULL_ID) >= FIRST_ID:
            found = self._known[text] + self._table.knots
        elif self._knows_all and is_plain(text):
            return self._table.unseen_id
        elif self._table.ids == "given" and type(whole) is int and 0 <= whole < self._table.num_embeddings:
            return whole
        else:
            found = self._encode(value)
        # NaN is never equal to the one that was remembered.
        if len(self) < 2 * _REMEMBERED and value == value:
            self[value] = found
        return found

    def _encode(self, value: Any) -> int:
        if value != value:
            return self[None]
        return int(_encoded(self._name, self._schema, {self._name: [value]}).to_numpy().view(np.int32)[-1])


class RequestEncoder:
    """Encodes the rows of one request.

    Fields that have one or two ids a row are filled into a matrix, [fields, rows, 2]. Lists come after them.
    """

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._schema, self._device, self._weighted = schema, device, schema.weighted
        kinds = {name: spec.kind for name, spec in schema.fields.items()}
        self._lists = [name for name, kind in kinds.items() if kind in ("multi", "vector")]
        self._singles = [name for name in kinds if name not in self._lists]
        self._places = {name: place for place, name in enumerate(self._singles)}
        specs = {name: schema.fields[name] for name in self._singles if kinds[name] != "time"}
        # A number that may be one of the column's own spellings of null takes the long way.
        self._scales = {
            name: knot_scale(spec) for name, spec in specs.items() if spec.knots is not None and not spec.nulls
        }
        self._texts = [name for name, spec in specs.items() if spec.knots is None]
        self._ids = {name: _Ids(name, schema) for name in specs if not schema.blends(name)}
        self._blends = np.flatnonzero([schema.blends(name) for name in self._singles])
        table_rows = [schema.table_of[name].num_embeddings for name in self._singles]
        self._blended_rows = np.array(table_rows, np.float32)[self._blends, None]

    def __call__(self, columns: Columns, rows: int) -> KeyedJaggedTensor:
        ids, weights = self._matrix(columns, rows)
        used = ids != NO_ID
        parts = [(ids[used], weights[used], used.sum(2, np.int32).ravel())]
        for name in self._lists:
            bags = Bags.of(_encoded(name, self._schema, columns), 0)
            parts.append((bags.ids, bags.weights, np.diff(bags.offsets).astype(np.int32)))
        values, weights, lengths = (np.concatenate(each) for each in zip(*parts, strict=True))
        return KeyedJaggedTensor(
            self._singles + self._lists,
            torch.from_numpy(values).to(self._device),
            torch.from_numpy(weights).to(self._device) if self._weighted else None,
            torch.from_numpy(lengths).to(self._device),
            stride=rows,
            length_per_key=lengths.reshape(-1, rows).sum(1).tolist(),
        )

    def _matrix(self, columns: Columns, rows: int) -> tuple[Array, Array]:
        """The ids and their weights. Both views have their knot first, and a lone id stands second."""
        ids = np.full((len(self._singles), rows, 2), NO_ID)
        positions, weights = np.zeros(ids.shape[:2], np.float32), np.ones(ids.shape, np.float32)
        numbers, texts = _holding(_NUMBER_TYPES, self._scales, columns), _holding(_ID_TYPES, self._texts, columns)
        if numbers:
            values, places = np.array([columns[name] for name in numbers], np.float64), self._places_of(numbers)
            positions[places] = own = knot_positions(values, [self._scales[name] for name in numbers])
            ids[places, :, 0] = own.round()
        if looked_up := texts + [name for name in numbers if name in self._ids]:
            found = itertools.chain.from_iterable(map(self._ids[name].__getitem__, columns[name]) for name in looked_up)
            ids[self._places_of(looked_up), :, 1] = np.fromiter(found, np.int64).reshape(-1, rows)
        if len(numbers) + len(texts) < len(self._singles):
            others = sorted(self._places.keys() - {*numbers, *texts})
            for name, encoded in Problems.each(lambda name: _encoded(name, self._schema, columns), others).items():
                if self._schema.blends(name):
                    positions[self._places[name]] = encoded.to_numpy()
                else:
                    pairs = encoded.to_numpy().view(np.int32).reshape(rows, -1)
                    ids[self._places[name], :, : pairs.shape[1]] = pairs
        lower, above = blended(positions[self._blends], self._blended_rows)
        ids[self._blends], weights[self._blends] = lower[..., None] + (0, 1), np.abs(above[..., None] - (1, 0))
        return ids, weights

    def _places_of(self, names: Sequence[str]) -> Array:
        return np.fromiter(map(self._places.__getitem__, names), np.intp)


def _holding(types: frozenset[type], names: Collection[str], columns: Columns) -> list[str]:
    """The named columns that hold no other types. Usually all do."""
    if types.issuperset(map(type, itertools.chain.from_iterable(map(columns.__getitem__, names)))):
        return list(names)
    return [name for name in names if types.issuperset(map(type, columns[name]))]
