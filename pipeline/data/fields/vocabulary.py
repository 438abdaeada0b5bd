"""The values that have a row of their own in a table."""

import hashlib
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.hashing import hash_text
from fieldcut.pipeline.data.sources.values import Array, plain

NULL_ID, UNSEEN_ID, FIRST_ID = 0, 1, 2


class Vocabulary:
    """Values from common to rare, with their counts in the training rows. Value i has id FIRST_ID + i."""

    def __init__(self, entries: pa.Table) -> None:
        self.entries = entries
        self._values = plain(entries["value"].cast(pa.large_string()))

    def __len__(self) -> int:
        return len(self.entries)

    @classmethod
    def load(cls, location: Location) -> "Vocabulary":
        try:
            with location.open() as file:
                return cls(pq.ParquetFile(file).read(["value", "count"]))
        except (OSError, pa.ArrowInvalid) as error:
            raise FieldcutError(f"Cannot read the vocabulary {location}: {error}. Keep it beside its config.") from None

    def save(self, location: Location) -> None:
        with location.writing() as stream:
            pq.write_table(self.entries, stream, use_dictionary=False)

    def head(self, size: int) -> "Vocabulary":
        return self if size >= len(self) else Vocabulary(self.entries.slice(0, size))

    def grown(self, newer: "Vocabulary", max_size: int) -> "Vocabulary":
        """Every value keeps its id and gains its newer count. New values follow, as far as there is room."""
        ids, counts = self.ids(newer._values), self.entries["count"].to_numpy().copy()
        counts[ids[ids >= FIRST_ID] - FIRST_ID] += newer.entries["count"].to_numpy()[ids >= FIRST_ID]
        added = newer.entries.filter(ids < FIRST_ID).slice(0, max(0, max_size - len(self)))
        return Vocabulary(pa.concat_tables([pa.table({"value": self._values, "count": counts}), added]))

    def ids(self, text: pa.LargeStringArray) -> Array:
        ids = np.full(len(text), UNSEEN_ID, np.int32)
        if len(self):
            # Arrow's own lookup would rebuild a hash table of the whole vocabulary on every call.
            order, hashes = self._index
            nearest = order[np.searchsorted(hashes, hash_text(text)).clip(max=len(self) - 1)]
            found = pc.equal(self._values.take(nearest), text).fill_null(False).to_numpy(zero_copy_only=False)
            ids[found] = nearest[found] + FIRST_ID
        ids[text.is_null().to_numpy(zero_copy_only=False)] = NULL_ID
        return ids

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(hash_text(self._values).tobytes()).hexdigest()

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        hashes = hash_text(self._values)
        order = np.argsort(hashes)
        return order.astype(np.int32), hashes[order]
