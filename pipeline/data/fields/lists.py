"""Read a column as lists of items, from Arrow's lists and maps or from any of the ways that they are printed."""

import ast
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.pipeline.data.sources.values import (
    Array,
    BadValue,
    Column,
    as_numbers,
    family,
    marks,
    matches,
    plain,
    trimmed,
)

BRACKETED = r"(?s)^(\[.*\]|\{.*\}|\(.*,.*\))$"
# Hive puts Ctrl-B between items, and Ctrl-C between a key and its value.
DELIMITERS, KEY_MARK = "|;,^\x02", "\x03"
_MIN_PADDED = 4
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ITEM = re.compile(rf"{_QUOTED}|(?:None|null|nan)\b|[^,\s][^,]*")
_PAIR = re.compile(rf"[\s,(\[]*({_QUOTED}|[^,:]+?)\s*(?::|->|,)\s*([^,)\]]+)[)\]]?")
_NUMBERS = re.compile(r"(?:[-+\d.e\s]|nan)*")


def as_lists(values: Column, delimiter: str | None = None) -> tuple[Array, pa.Array]:
    """A column as lists.

    Each row's length, and all rows' items end to end. A null row is empty, and a lone value is a list of one.

    Text is cut at the `delimiter`, or with none read as a list is printed.
    """
    values = plain(values)
    if pa.types.is_map(values.type):
        values = values.cast(pa.list_(values.type.field(0)))
    elif family(values.type) != "list":
        text = trimmed(values)
        if delimiter == "," or (delimiter and not matches(text, BRACKETED).any()):
            text = trimmed(pc.replace_substring_regex(text, r"^\[(.*)\]$", r"\1")) if delimiter == "," else text
            lengths, items = as_lists(
                pc.utf8_split_whitespace(text) if delimiter == " " else pc.split_pattern(text, delimiter)
            )
            return lengths, pc.utf8_trim(items, " '\"")
        values = pa.array([row and _items(row, delimiter) for row in text.to_pylist()], pa.large_list(text.type))
    return pc.list_value_length(values).fill_null(0).to_numpy(), plain(values.flatten())


def split_pairs(items: pa.Array) -> tuple[pa.Array, Array]:
    """The keys and the weights of a map's items."""
    if not pa.types.is_struct(items.type):
        pairs = pc.extract_regex(items.cast(pa.large_string()), rf"(?s)^(?P<key>.*)[:{KEY_MARK}](?P<weight>[^:]*)$")
        if pairs.null_count:
            raise BadValue(f"'{items.filter(pairs.is_null())[0]}' is not an id with its weight")
        items = pairs
    keys, weights = items.flatten()
    return keys, as_numbers(weights)


def padding_of(lengths: Array, text: pa.Array) -> list[str]:
    """The item that fills lists up: it repeats, and stands only at their ends, or only at their starts."""
    inner = np.diff(np.repeat(np.arange(len(lengths)), lengths)) == 0
    candidates = ["0", "-1", "<pad>", "<PAD>", "[PAD]"]
    one_length = len(np.unique(lengths[lengths > 0])) == 1
    if one_length and lengths.max() >= _MIN_PADDED and len(counts := text.drop_null().value_counts()):
        candidates.append(counts[int(np.argmax(counts.field("counts")))]["values"].as_py())
    for item in candidates:
        found = marks(pc.equal(text, item))
        before, after = found[:-1][inner], found[1:][inner]
        leads, trails = (before > after).any(), (before < after).any()
        # Lists of many lengths that begin with their least item may just be sorted.
        if (before & after).any() and leads != trails and (one_length or trails):
            return [item]
    return []


def _items(row: str, delimiter: str | None) -> list[str | None] | list[str]:
    if not re.match(BRACKETED, row) or (row[0] == "(" and delimiter):
        spaced = delimiter == " " or (not delimiter and _NUMBERS.fullmatch(row))
        parts = row.split() if spaced else re.split(re.escape(delimiter) if delimiter else f"[{DELIMITERS}]", row)
        return [part.strip(" '\"") for part in parts]
    inner = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", row[1:-1].strip())
    if re.search(r" \.\.\.,?\s", inner):
        raise BadValue(f"a list was cut short in printing: '{row[:40]}'")
    if inner.startswith(("(", "[")) or (row[0] == "{" and re.search(":|->", inner)):
        return [f"{_unquoted(key)}{KEY_MARK}{weight.strip()}" for key, weight in _PAIR.findall(inner)]
    if _NUMBERS.fullmatch(inner):
        return inner.split()
    if delimiter not in (None, " ") and delimiter in inner and "," not in inner:
        return _items(inner, delimiter)
    return list(map(_unquoted, _ITEM.findall(inner) if re.search("['\"Nn]", inner) else inner.split(",")))


def _unquoted(item: str) -> str | None:
    item = item.strip()
    if len(item) < 2 or item[0] != item[-1] or item[0] not in "'\"":
        return None if item in ("None", "null") else item
    try:
        return item[1:-1] if "\\" not in item else (json.loads if item[0] == '"' else ast.literal_eval)(item)
    except (ValueError, SyntaxError):
        raise BadValue(f"the item {item} has an escape that cannot be read") from None
