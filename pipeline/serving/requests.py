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
from fieldcut.pipeline.data.sources.values import Array, python_column, without_views
from fieldcut.pipeline.serving.known_ids import PENDING, KnownIds

_NUMBER_TYPES = frozenset[type]((float, int, type(None)))
_EXACT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())
Columns = Mapping[str, Any]


def request_columns(rows: pa.Table, schema: Schema) -> Columns:
    """A request's columns. Those that Python's values stand for exactly become lists."""

    def is_exact(name: str, kind: pa.DataType) -> bool:
        if pa.types.is_dictionary(kind):
            return is_exact(name, kind.value_type)
        if pa.types.is_floating(kind):
            return name in schema.fields and schema.fields[name].kind == "numeric"
        return pa.types.is_integer(kind) or kind in _EXACT_TYPES

    pairs = zip(rows.column_names, rows.columns, strict=True)
    return {name: column.to_pylist() if is_exact(name, column.type) else column for name, column in pairs}


def _encoded(name: str, schema: Schema, columns: Columns) -> pa.Array:
    needed = {column: columns[column] for column in filter(None, (name, schema.fields[name].weights))}
    arrays = {key: own if isinstance(own, pa.ChunkedArray) else python_column(own) for key, own in needed.items()}
    return encode_field(name, schema, without_views(pa.table(arrays)))


class RequestEncoder:
    """Encodes the rows of one request.

    Fields that have one or two ids a row are filled into a matrix, [2, fields, rows]. Lists come after them.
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
        self._categories = [name for name, spec in specs.items() if spec.knots is None]
        self._ids = {name: KnownIds(name, schema) for name in specs if not schema.blends(name)}
        self._blends = np.flatnonzero([schema.blends(name) for name in self._singles])
        table_rows = [schema.table_of[name].num_embeddings for name in self._singles]
        self._blended_rows = np.array(table_rows, np.float32)[self._blends, None]

    def __call__(self, columns: Columns, rows: int) -> KeyedJaggedTensor:
        ids, weights = self._matrix(columns, rows)
        used = ids != NO_ID
        # TorchRec wants a row's two ids side by side.
        order = used.transpose(1, 2, 0).ravel().nonzero()[0]
        order = (order >> 1) + (order & 1) * ids[0].size
        parts = [(ids.take(order), weights.take(order), np.add(used[0], used[1], dtype=np.int32).ravel())]
        for name in self._lists:
            bags = Bags.of(_encoded(name, self._schema, columns), 0)
            parts.append((bags.ids, bags.weights, np.diff(bags.offsets).astype(np.int32)))
        values, weights, lengths = map(np.concatenate, zip(*parts, strict=True)) if self._lists else parts[0]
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
        ids = np.full((2, len(self._singles), rows), NO_ID)
        positions, weights = np.zeros(ids.shape[1:], np.float32), np.ones(ids.shape, np.float32)
        if numbers := _holding_numbers(self._scales, columns):
            values, places = np.array([columns[name] for name in numbers], np.float64), self._places_of(numbers)
            positions[places] = own = knot_positions(values, [self._scales[name] for name in numbers])
            ids[0, places] = own.round()
        categories = [name for name in self._categories if type(columns[name]) is not pa.ChunkedArray]
        looked_up = categories + [name for name in numbers if name in self._ids]
        try:
            ids[1, self._places_of(looked_up)] = self._look_up(looked_up, columns, rows)
            done = numbers + categories
        except TypeError:  # Some value cannot be a dict's key.
            done = []
        if len(done) < len(self._singles):
            others = sorted(self._places.keys() - done)
            for name, encoded in Problems.each(lambda name: _encoded(name, self._schema, columns), others).items():
                if self._schema.blends(name):
                    positions[self._places[name]] = encoded.to_numpy()
                else:
                    own = encoded.to_numpy().view(np.int32).reshape(rows, -1).T
                    ids[-len(own) :, self._places[name]] = own
        lower, above = blended(positions[self._blends], self._blended_rows)
        ids[:, self._blends], weights[:, self._blends] = (lower, lower + 1), (1 - above, above)
        return ids, weights

    def _look_up(self, names: Sequence[str], columns: Columns, rows: int) -> Array:
        """The ids of the named fields, [fields, rows]."""
        lookups = (map(self._ids[name].__getitem__, columns[name]) for name in names)
        ids = np.fromiter(itertools.chain.from_iterable(lookups), np.int64, len(names) * rows).reshape(-1, rows)

        def settle(place: int) -> None:
            pending, values = np.flatnonzero(ids[place] == PENDING), columns[names[place]]
            ids[place, pending] = self._ids[names[place]].settle([values[row] for row in pending.tolist()])

        if ids.min(initial=0) == PENDING:
            Problems.each(settle, np.flatnonzero(ids.min(1) == PENDING).tolist())
        return ids

    def _places_of(self, names: Sequence[str]) -> Array:
        return np.fromiter(map(self._places.__getitem__, names), np.intp)


def _holding_numbers(names: Collection[str], columns: Columns) -> list[str]:
    """The named columns that hold only Python's numbers and None. Usually all do."""
    if _NUMBER_TYPES.issuperset(map(type, itertools.chain.from_iterable(map(columns.__getitem__, names)))):
        return list(names)
    return [name for name in names if _NUMBER_TYPES.issuperset(map(type, columns[name]))]
