"""Tell what kind of field each column is, from a sample of training rows."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import FieldSettings
from fieldcut.pipeline.data.fields.lists import BRACKETED, DELIMITERS, KEY_MARK, as_lists, padding_of, split_pairs
from fieldcut.pipeline.data.fields.times import as_seconds, name_words, time_format
from fieldcut.pipeline.data.sources import values as raw
from fieldcut.pipeline.data.sources.values import (
    NULL_MARKERS,
    NUMBER_PATTERN,
    Array,
    as_numbers,
    blaming,
    family,
    matches,
)

_PEEK_ROWS = 2048
# Up to here either kind gives every value a row of its own, so one view is enough.
_FEW_VALUES = 128
_ID_WORDS = {"id", "uid", "uuid", "guid", "code", "key", "hash", "zip", "sku", "type", "category"}
# Decimal commas, thousands separators, currency and per cent signs.
_WRITTEN_NUMBER = r"^[-+(]?[$€£]?\s?-?(\d+|\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+)([.,]\d+)?[\s\x{a0}]?[%$€£)]?$"


def date_format_cure(column: str) -> str:
    return f"Give its format, such as data.fields.{column}.format=%d/%m/%Y, or set its .kind=categorical."


def infer_field(
    name: str, values: pa.Array, untyped: bool, given: FieldSettings, strays: Sequence[str] = ()
) -> FieldSettings:
    """The user's settings, completed. `untyped` says that strings may be numbers, as in a CSV file.

    `strays` are words that other rows hold, in a column whose sample holds numbers or times.
    """
    spec = dataclasses.replace(given)
    with blaming(name, date_format_cure(name)):
        if given.kind in (None, "time") and not given.format:
            spec.format = time_format(name, values, given.kind == "time")
    if given.kind == "time" and not spec.format:
        raise FieldcutError(f"Column '{name}' does not read as times. {date_format_cure(name)}")
    with blaming(name, f"Mend the value, or set data.fields.{name}.kind."):
        peek, lists = values.drop_null()[:_PEEK_ROWS], given.weights or given.pooling or given.max_length
        if spec.format:
            spec.kind = given.kind or "time"
        elif given.kind in ("multi", "vector") or (not given.kind and (lists or given.delimiter)):
            spec.kind, spec.delimiter = given.kind or "multi", given.delimiter or _delimiter(values, sure=True)
        elif not given.kind:
            spec.kind, both = _scalar_kind(name, values, untyped, strays)
            spec.both = given.both if given.both is not None else both or None
            if spec.kind == "list" or (
                spec.kind == "categorical" and not both and (_is_printed_list(peek) or _delimiter(peek))
            ):
                spec.delimiter = _delimiter(peek)
                spec.kind = _list_kind(*as_lists(peek, spec.delimiter))
        if spec.kind == "multi" and not spec.weights and _holds_pairs(as_lists(peek, spec.delimiter)[1]):
            spec.weights = name
        found = _nulls(name, values, spec) + [
            word for word in strays if spec.format and not any(map(str.isdigit, word))
        ]
    return dataclasses.replace(spec, nulls=list(dict.fromkeys([*(given.nulls or ()), *found])) or None)


def strays_in(values: raw.Column, spec: FieldSettings) -> list[str]:
    """Some of the values that a field of numbers or times cannot hold."""
    text = raw.without_gaps(raw.plain(values).unique()).drop_null()
    odd = np.isnan(as_seconds(text, spec.format, strict=False)) & ~np.isin(text, spec.nulls or [])
    return text.filter(odd)[:16].to_pylist()


def _scalar_kind(name: str, values: pa.Array, untyped: bool, strays: Sequence[str]) -> tuple[str, bool]:
    """The kind, and whether the values may be either ids or quantities, so that the model gets both views."""
    kind = family(values.type)
    if kind not in ("number", "string"):
        return {"list": "list", "other": "ignore"}.get(kind, "categorical"), False
    is_text, padded = False, False
    if kind == "string":
        text = raw.without_gaps(values).drop_null()
        if _share(text[:_PEEK_ROWS], f"{NUMBER_PATTERN}|{_WRITTEN_NUMBER}") <= 0.5:
            return "categorical", False
        spellings = pa.concat_arrays([raw.as_text(text.unique()).unique(), pa.array(strays, text.type)])
        words = spellings.filter(~matches(spellings, NUMBER_PATTERN))
        if untyped and _share(words, _WRITTEN_NUMBER) > 0.5:
            raise FieldcutError(
                f"Column '{name}' holds values such as '{words[0]}', which can be read in several ways. Write plain "
                f"numbers, set 'data.text.decimal=,' for decimal commas, or set data.fields.{name}.kind=categorical."
            )
        if len(words) and _delimiter(text[:_PEEK_ROWS]):
            return "categorical", False
        # 1.1 and 1.10 are one number, so a column that holds both is not just numbers.
        is_text = len(np.unique(as_numbers(spellings, strict=False))) < len(spellings) or len(words) > 0
        is_text, padded = is_text or not (untyped or _share(text, r"\.")), _share(spellings, r"^0\d") > 0
    numbers = as_numbers(values, strict=False)
    numbers = numbers[np.isfinite(numbers)]
    whole, distinct = not (numbers % 1).any(), len(np.unique(numbers))
    exact = np.abs(numbers).max(initial=0) <= 2 ** (24 if values.type == pa.float32() else 53)
    if padded or _ID_WORDS.intersection(name_words(name)[-1:]):
        return "categorical", False
    if is_text:
        return "categorical", bool(exact and distinct > _FEW_VALUES)
    if not whole or not distinct or (not exact and pa.types.is_floating(values.type)):
        return "numeric", False
    if not exact or distinct <= 2 or (np.diff(numbers) > 0).all():
        return "categorical", False
    return "numeric", distinct > _FEW_VALUES


def _is_printed_list(values: pa.Array) -> bool:
    return family(values.type) == "string" and _share(raw.trimmed(values).drop_null(), BRACKETED) > 0.9


def _delimiter(values: pa.Array, sure: bool = False) -> str | None:
    """What separates the items of lists that were saved as text. If `sure` that they are lists, one sign will do."""
    if family(values.type) != "string" or raw.is_binary(values.type) or _is_printed_list(values):
        return None
    text = raw.trimmed(values).drop_null()
    # A comma followed by a space is prose, as in "Paris, France".
    shares = {mark: _share(text, f"[\\x{ord(mark):02x}]" + r"\S" * (mark != "|" and not sure)) for mark in DELIMITERS}
    if max(shares.values()) > (0 if sure else 0.1):
        return max(shares, key=shares.__getitem__)
    if _share(text, " ") <= (0 if sure else 0.1):
        return None
    # Words between spaces are items if they look like ids, or if few of them make up many different values.
    lengths, words = as_lists(text, " ")
    like_ids = _share(words, r"^[\w.:+-]*\d[\w.:-]*$") == 1 and lengths.max() > 2 and _share(words, r":\d\d:") == 0
    return " " if sure or like_ids or (lengths.max() > 2 and 4 * len(words.unique()) < len(text.unique())) else None


def _holds_pairs(items: pa.Array) -> bool:
    if pa.types.is_struct(items.type):
        return items.type.num_fields == 2 and family(items.type[1].type) == "number"
    return family(items.type) == "string" and _share(items, rf"{KEY_MARK}|^[^:]+:-?\d*\.\d+$") > 0.5


def _list_kind(lengths: Array, items: pa.Array) -> str:
    one_length = len(np.unique(lengths[lengths > 0])) == 1
    if _holds_pairs(items) and family(items.type) == "string":
        # A JSON object is a record, not a map, if every row has the same keys or a value is no number.
        is_map = _share(items, rf"[:{KEY_MARK}][-+\d.eE]+$") == 1
        return "multi" if is_map and len(split_pairs(items)[0].unique()) > lengths[lengths > 0].min() else "ignore"
    if family(items.type) in ("list", "other", "time") or _share(raw.spelled(items[:64]), r"^[\[{]") > 0.5:
        return "multi" if _holds_pairs(items) else "ignore"
    numbers = as_numbers(items, strict=False)
    if (np.nan_to_num(numbers, posinf=0, neginf=0) % 1).any() and not strays_in(items, FieldSettings()):
        return "vector" if one_length else "ignore"
    return "multi"


def _nulls(name: str, values: pa.Array, spec: FieldSettings) -> list[str]:
    """The column's own spellings of null among its ids: markers, and in lists the padding."""
    padding = []
    if spec.kind == "multi":
        lengths, values = as_lists(values[: 8 * _PEEK_ROWS], spec.delimiter)
        values = raw.as_text(split_pairs(values)[0] if spec.weights == name else values, ()).fill_null("")
        padding = padding_of(lengths, values) if spec.nulls is None else []
    if spec.kind not in ("categorical", "multi") or not (spec.buckets or family(values.type) == "string"):
        return []
    seen = raw.marks(pc.is_in(pa.array(NULL_MARKERS), pc.utf8_trim_whitespace(raw.spelled(values.unique()))))
    return [
        marker
        for marker, found in zip(NULL_MARKERS, seen, strict=True)
        if spec.buckets or (found and (marker or spec.kind == "multi"))
    ] + padding


def _share(text: pa.Array, pattern: str) -> float:
    return float(matches(text, pattern).mean()) if len(text) else 0.0
