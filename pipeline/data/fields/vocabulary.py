"""The values that have a row of their own in a table."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.hashing import hash_text
from fieldcut.pipeline.data.sources.values import (
    GAPS,
    WHOLE_DECIMAL,
    Array,
    Column,
    as_numbers,
    as_text,
    is_binary,
    marks,
    matches,
    plain,
    require_all_digits,
    spelled,
    without_gaps,
)

NULL_ID, UNSEEN_ID, FIRST_ID = 0, 1, 2
_LONG_NUMBER = r"^-?\d+\.(\d+[eE][-+]?\d+|\d{9,})$"
_UUID = r"(?i)^([\da-f]{8})-([\da-f]{4})-([\da-f]{4})-([\da-f]{4})-([\da-f]{12})$"
_RESPELLINGS = {
    '^"(.*)"$': r"\1",
    "^true$": "1",
    "^false$": "0",
    r"^0+(\d+)$": r"\1",
    _UUID: r"\1\2\3\4\5",
    r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.0+)?(Z|\+00:?00)?$": r"\1 \2",
}
_ODD = "|".join(f"(?:{pattern})" for pattern in (_LONG_NUMBER, *_RESPELLINGS))
_ODD_IN_PYTHON = re.compile(f"{_ODD.replace('(?i)', '')}|{WHOLE_DECIMAL}", re.IGNORECASE | re.ASCII)
_RESPELLINGS_IN_PYTHON = {pattern: re.compile(pattern, re.ASCII) for pattern in _RESPELLINGS}
_GAPS = frozenset(GAPS)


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
        """This vocabulary with newer rows counted in.

        Every value keeps its id and gains its newer count. New values follow, as far as there is room.
        """
        ids, counts = self._exact.find(newer._values) + FIRST_ID, self.entries["count"].to_numpy().copy()
        counts[ids[ids >= FIRST_ID] - FIRST_ID] += newer.entries["count"].to_numpy()[ids >= FIRST_ID]
        added = newer.entries.filter(ids < FIRST_ID).slice(0, max(0, max_size - len(self)))
        return Vocabulary(pa.concat_tables([pa.table({"value": self._values, "count": counts}), added]))

    def ids(self, values: Column) -> Array:
        """Each value's id.

        A value that is not there as it stands may be there in another spelling, or be a word for null.
        """
        require_all_digits(values := plain(values))
        ids = self._exact.find(spelled(values))
        if len(missing := np.flatnonzero(ids < 0)):
            text = as_text(values := values.take(missing), ())
            found = self._exact.find(text)
            # Bytes of one length are stored in hexadecimal, and Python's bytes do not say that they were.
            loose = (
                pa.array([data and data.hex() for data in values.to_pylist()], text.type)
                if is_binary(values.type)
                else _loose(text)
            )
            found = np.where(found < 0, self._find_loose(loose), found)
            is_null = marks(without_gaps(values).is_null())
            ids[missing] = np.where(found < 0, np.where(is_null, NULL_ID, UNSEEN_ID) - FIRST_ID, found)
        return ids + FIRST_ID

    def plain_ids(self, texts: Sequence[str | None]) -> Array | None:
        """The same as `ids`, and much quicker for a few texts.

        It is None if some text is not there as it stands, and has no `plain_spelling`.
        """
        found = self._exact.find(pa.array(texts, pa.large_string()))
        if missing := np.flatnonzero(found < 0).tolist():
            if not all(spellings := [(text := texts[place]) and plain_spelling(text) for place in missing]):
                return None
            found[missing] = self._find_loose(pa.array(spellings, pa.large_string()))
        return np.where(found < 0, UNSEEN_ID, found + FIRST_ID)

    def by_text(self, size: int) -> dict[str, int]:
        """The ids of the first values, as they are spelled and in their loose spelling."""
        spellings = pa.concat_arrays([self._values[:size], _loose(self._values[:size])]).drop_null().unique()
        return dict(zip(spellings.to_pylist(), self.ids(spellings).tolist(), strict=True))

    @cached_property
    def counted(self) -> int:
        """The number of values that some row has. They come first."""
        return int(np.count_nonzero(self.entries["count"]))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(hash_text(self._values).tobytes()).hexdigest()

    def _find_loose(self, loose: pa.LargeStringArray) -> Array:
        """The place of the value that has each spelling, as it stands or loosely, or -1."""
        found, (places, respelled) = self._exact.find(loose), self._respelled
        return np.where(found < 0, places[respelled.find(loose)], found)

    @cached_property
    def _exact(self) -> "_Index":
        return _Index(self._values)

    @cached_property
    def _respelled(self) -> tuple[Array, "_Index"]:
        """The places of the values whose loose spelling is another, then -1 for none, and those spellings."""
        loose = _loose(self._values)
        places = np.flatnonzero(marks(pc.not_equal(loose, self._values)))
        return np.r_[places, -1], _Index(loose.take(places))


class _Index:
    """A hash index of values. Arrow's own lookup would rebuild a hash table of the whole vocabulary on every call."""

    def __init__(self, values: pa.LargeStringArray) -> None:
        hashes = hash_text(values)
        self._values, self._order = values, np.argsort(hashes, kind="stable").astype(np.int32)
        self._hashes = hashes[self._order]

    def find(self, text: pa.LargeStringArray) -> Array:
        """Each value's place, or -1."""
        if not len(self._order):
            return np.full(len(text), -1, np.int32)
        nearest = self._order[np.searchsorted(self._hashes, hash_text(text)).clip(max=len(self._order) - 1)]
        return np.where(marks(pc.equal(self._values.take(nearest), text)), nearest, -1)


def plain_spelling(text: str) -> str | None:
    """The loose spelling of one text, without the cost of a call to Arrow.

    It is None where more than the table of respellings applies: to spaces, words for null and long numbers.
    """
    if text != text.strip():
        return None
    if _ODD_IN_PYTHON.match(text):
        text = text.lower() if _RESPELLINGS_IN_PYTHON[_UUID].match(text) else text
        for pattern, plainer in _RESPELLINGS.items():
            text = _RESPELLINGS_IN_PYTHON[pattern].sub(plainer, text)
        if _ODD_IN_PYTHON.match(text) or text != text.strip():
            return None
    return None if text.lower() in _GAPS else text


def _loose(text: pa.LargeStringArray) -> pa.LargeStringArray:
    """One spelling for the ways in which formats write the same boolean, number, UUID or timestamp."""
    text = as_text(text)
    if not (odd := matches(text, _ODD)).any():
        return text
    respelled = text.filter(odd)
    numbers = as_numbers(pc.if_else(is_long := matches(respelled, _LONG_NUMBER), respelled, None))
    singles = numbers.clip(-1e38, 1e38).astype(np.float32)
    respelled = pc.if_else(
        is_long, pc.if_else(singles == numbers, spelled(pa.array(singles)), spelled(pa.array(numbers))), respelled
    )
    respelled = pc.if_else(matches(respelled, _UUID), pc.ascii_lower(respelled), respelled)
    for pattern, plainer in _RESPELLINGS.items():
        respelled = pc.replace_substring_regex(respelled, pattern, plainer)
    return pc.replace_with_mask(text, odd, respelled)
