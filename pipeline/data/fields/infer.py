"""Tell what kind of field each column is, from a sample of training rows."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import FieldSettings
from fieldcut.pipeline.data.fields.codes import holds_codes
from fieldcut.pipeline.data.fields.times import time_format
from fieldcut.pipeline.data.sources.values import (
    NUMBER_PATTERN,
    Array,
    as_lists,
    as_numbers,
    as_text,
    blaming,
    family,
    plain,
    without_missing_words,
)
from fieldcut.pipeline.data.splits.clock import date_format_cure

_DELIMITERS = "|;,^"
_PEEK_ROWS = 2048
# Decimal commas, thousands separators, currency and per cent signs.
_WRITTEN_NUMBER = r"^[-+(]?[$€£]?\s?-?(\d+|\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+)([.,]\d+)?\s?[%$€£)]?$"


def infer_field(
    name: str, column: pa.ChunkedArray, labels: Array, untyped: bool, given: FieldSettings
) -> FieldSettings:
    """The user's settings, completed. `untyped` says that strings may be numbers, as in a CSV file."""
    values = plain(column)
    with blaming(name, date_format_cure(name)):
        form = given.format or (
            time_format(name, values, given.kind == "time") if given.kind in (None, "time") else None
        )
    kind = given.kind or _implied_kind(given, form) or _kind(name, values, labels, untyped)
    if given.kind is None and kind == "categorical" and (given.weights or given.pooling or given.max_length):
        kind = "multi"
    delimiter = given.delimiter
    if kind in ("multi", "vector") and family(values.type) == "string":
        delimiter = delimiter or _delimiter(as_text(values), " " + _DELIMITERS, share=0)
    if kind == "time" and form is None:
        raise FieldcutError(f"Column '{name}' does not read as times. {date_format_cure(name)}")
    return dataclasses.replace(given, kind=kind, delimiter=delimiter, format=form)


def _implied_kind(given: FieldSettings, form: str | None) -> str | None:
    return "time" if form else "multi" if given.delimiter else None


def _kind(name: str, values: pa.Array, labels: Array, untyped: bool) -> str:
    kind = family(values.type)
    if kind == "list":
        return _list_kind(*as_lists(values, None))
    if kind == "number":
        return "categorical" if holds_codes(name, as_numbers(values), labels) else "numeric"
    if kind == "string":
        with blaming(name, f"Set data.fields.{name}.kind=ignore."):
            return _string_kind(name, as_text(values), labels, untyped)
    return "ignore" if kind == "other" else "categorical"


def _list_kind(lengths: Array, items: pa.Array) -> str:
    if family(items.type) in ("list", "other", "time"):
        return "ignore"
    if pa.types.is_floating(items.type) and (np.nan_to_num(as_numbers(items), posinf=0, neginf=0) % 1).any():
        return "vector" if len(np.unique(lengths[lengths > 0])) == 1 else "ignore"
    return "multi"


def _string_kind(name: str, text: pa.Array, labels: Array, untyped: bool) -> str:
    peek = without_missing_words(text.drop_null()[:_PEEK_ROWS]).drop_null()
    if _share(peek, NUMBER_PATTERN) > 0.9:
        return _number_text_kind(name, without_missing_words(text), labels, untyped)
    if untyped and _share(peek, _WRITTEN_NUMBER) == 1:
        example = peek.filter(pc.invert(pc.match_substring_regex(peek, NUMBER_PATTERN)))[0]
        raise FieldcutError(
            f"Column '{name}' holds values such as '{example}', which can be read in several ways. Write plain "
            f"numbers, set 'data.text.decimal=,' for decimal commas, or set data.fields.{name}.kind=categorical."
        )
    if delimiter := _delimiter(peek, _DELIMITERS, share=0.1):
        lengths, items = as_lists(peek, delimiter)
        if _share(items, NUMBER_PATTERN) == 1 and _share(items, r"\.") > 0.5:
            return _list_kind(lengths, pa.array(as_numbers(items)))
        return "multi"
    return "categorical"


def _number_text_kind(name: str, text: pa.Array, labels: Array, untyped: bool) -> str:
    is_number = pc.match_substring_regex(text, NUMBER_PATTERN)
    numbers = as_numbers(pc.if_else(is_number, text, None))
    written_as_ids = _share(text, r"^0\d") > 0 or not (untyped or _share(text, r"\.") > 0)
    if written_as_ids or holds_codes(name, numbers, labels):
        return "categorical"
    # A stray word among quantities is an error, which the encoder reports with the word.
    return "numeric" if untyped or pc.all(is_number).as_py() else "categorical"


def _delimiter(text: pa.Array, candidates: str, share: float) -> str | None:
    if _share(text, r"^\[.*\]$") > 0.9:
        return ","
    # A comma followed by a space is prose, as in "Paris, France".
    spaced = "" if share == 0 else r"\S"
    shares = {mark: _share(text, rf"[\{mark}]" + ("" if mark == "|" else spaced)) for mark in reversed(candidates)}
    best = max(shares, key=lambda mark: (shares[mark] > share and mark != " ", shares[mark]))
    return best if shares[best] > share else None


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0
