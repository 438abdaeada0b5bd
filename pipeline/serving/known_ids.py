"""Look up a request's ids in Python dicts, which for a few values is far quicker than a call to Arrow."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.data.fields.encode import NO_ID, encode_field
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID, UNSEEN_ID, plain_spelling
from fieldcut.pipeline.data.sources.values import python_column

PENDING = NO_ID - 1
# For each field: how many of its commonest values are loaded, and how many of the values of requests are remembered.
_LOADED, _REMEMBERED = 2**17, 2**16
_SIMPLE_TYPES = (str, int, float, bool, type(None))


class KnownIds(dict[Any, int]):
    """One field's row for each value, or with both views the second of its rows. Threads may share it.

    A value that needs Arrow gives `PENDING`. Hand all of those to `settle`, in one call.
    """

    def __init__(self, name: str, schema: Schema) -> None:
        self._name, self._schema, self._table = name, schema, schema.table_of[name]
        self._nulls, self._vocabulary = set(schema.fields[name].nulls or ()), schema.vocabularies.get(self._table.name)
        self._loaded = self._vocabulary.by_text(_LOADED) if self._vocabulary else {}
        self._loaded_all = self._vocabulary is not None and len(self._vocabulary) <= _LOADED
        self._exact_below = 2**53 if schema.fields[name].knots is not None else 2**64

    def __missing__(self, value: Any) -> int:
        text = self._text(value)
        if text is None or text in self._nulls:
            return self[None] if value != value else PENDING
        found = self._loaded.get(text, NULL_ID)
        if found < FIRST_ID and self._loaded_all and (spelling := plain_spelling(text)):
            found = self._loaded.get(spelling, UNSEEN_ID)
        if found != NULL_ID:
            return self._remember(value, found + self._table.knots)
        if self._table.ids == "given" and type(value) is int and 0 <= value < self._table.num_embeddings:
            return self._remember(value, value)
        return PENDING

    def settle(self, values: Sequence[Any]) -> list[int]:
        """The rows of values that gave `PENDING`."""
        texts = list(map(self._text, values))
        found = self._vocabulary.plain_ids(texts) if self._vocabulary and self._nulls.isdisjoint(texts) else None
        if found is not None:
            return list(map(self._remember, values, (found + self._table.knots).tolist()))
        # Each type by itself, so that no value's row depends on the values beside it.
        values, rows = [None if value != value else value for value in values], np.empty(len(values), int)
        for kind in set(map(type, values)):
            places = [place for place, value in enumerate(values) if type(value) is kind]
            rows[places] = self._encode([values[place] for place in places])
        return list(map(self._remember, values, rows.tolist()))

    def _text(self, value: Any) -> str | None:
        """Text as it stands, or a whole number as text if a float would not lose its digits."""
        if type(value) is str:
            return value
        if type(value) is float and value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        return str(value) if type(value) is int and abs(value) < self._exact_below else None

    def _encode(self, values: Sequence[Any]) -> list[int]:
        encoded = encode_field(self._name, self._schema, pa.table({self._name: python_column(values)}))
        return encoded.to_numpy().view(np.int32).reshape(len(values), -1)[:, -1].tolist()

    def _remember(self, value: Any, row: int) -> int:
        if len(self) >= _REMEMBERED:
            self.clear()
        if type(value) is str or self._stands_for_its_equals(value):
            self[value] = row
        return row

    def _stands_for_its_equals(self, value: Any) -> bool:
        """Whether all that a dict takes for this value has its row. To a dict, True is 1 and Decimal("0.50") is 0.5."""
        if type(value) is float and not value.is_integer():
            return self._schema.fields[self._name].kind == "numeric"
        return type(value) in _SIMPLE_TYPES and (value not in (0, 1) or self._takes_true_for_one)

    @functools.cached_property
    def _takes_true_for_one(self) -> bool:
        """A hashed field does not, nor one that has seen both."""
        return self._table.ids == "vocabulary" and self._encode([False, True]) == self._encode([0, 1])
