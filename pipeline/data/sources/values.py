"""Read a column as ids, numbers or lists, whatever Arrow type it arrives in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fieldcut import FieldcutError

Array = NDArray[Any]
NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
MISSING_WORDS = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "-"], pa.large_string())


class BadValue(Exception):
    """A value that a column cannot hold. `blaming` adds which column, and the cure."""


@contextmanager
def blaming(column: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (BadValue, pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise FieldcutError(f"Column '{column}': {error}. {cure}") from None


def family(kind: pa.DataType) -> str:
    """Types of one family can stand for each other across files."""
    if pa.types.is_dictionary(kind):
        return family(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return family(kind.storage_type)
    tests = {
        "null": ("null",),
        "boolean": ("boolean",),
        "number": ("integer", "floating", "decimal"),
        "string": ("string", "large_string", "string_view", "binary", "large_binary", "fixed_size_binary"),
        "time": ("timestamp", "date"),
        "list": ("list", "large_list", "fixed_size_list"),
    }
    return next(
        (name for name, kinds in tests.items() if any(getattr(pa.types, f"is_{k}")(kind) for k in kinds)), "other"
    )


def plain(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One chunk, without dictionary or extension wrapping."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def per_distinct(values: pa.Array | pa.ChunkedArray, convert: Callable[[pa.Array], Array]) -> Array:
    """Convert each distinct value once, null included, and spread the results back over the rows."""
    encoded = plain(values).dictionary_encode(null_encoding="encode")
    return convert(encoded.dictionary)[encoded.indices.to_numpy()]


def as_text(values: pa.Array | pa.ChunkedArray) -> pa.LargeStringArray:
    """The one spelling of each id: 12, 12.0 and "12" are the same, and so are True and "true". "" is null."""
    values = plain(values)
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.large_string())
        return pc.if_else(np.isnan(numbers), None, pc.if_else(whole, integers, values.cast(pa.large_string())))
    if pa.types.is_fixed_size_binary(values.type):
        width = values.type.byte_width
        digits = pa.py_buffer(values.buffers()[1].hex().lower())
        values = pa.Array.from_buffers(
            pa.binary(2 * width), len(values), [values.buffers()[0], digits], offset=values.offset
        )
    text = values.cast(pa.large_string())
    if pa.types.is_integer(values.type):
        return text
    if pc.any(pc.ends_with(text, ".0")).as_py() or pa.types.is_decimal(values.type):
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
    shouted = pc.is_in(text, pa.array(["True", "TRUE", "False", "FALSE"], pa.large_string()))
    if pc.any(shouted).as_py():
        text = pc.if_else(shouted, pc.ascii_lower(text), text)
    return pc.if_else(pc.equal(pc.binary_length(text), 0), None, text)


def segment_names(values: pa.Array | pa.ChunkedArray) -> Array:
    return per_distinct(values, lambda distinct: np.array(as_text(distinct).fill_null("(null)").to_pylist(), object))


def without_missing_words(text: pa.Array) -> pa.LargeStringArray:
    text = pc.utf8_trim_whitespace(text.cast(pa.large_string()))
    return pc.if_else(pc.is_in(pc.ascii_lower(text), MISSING_WORDS), None, text)


def as_numbers(values: pa.Array | pa.ChunkedArray) -> NDArray[np.float64]:
    """Nulls become NaN."""
    values = plain(values)
    if family(values.type) == "string":
        return per_distinct(values, _parse_numbers)
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse_numbers(text: pa.Array) -> NDArray[np.float64]:
    text = pc.ascii_lower(without_missing_words(text))
    text = pc.replace_substring_regex(pc.replace_substring_regex(text, "^true$", "1"), "^false$", "0")
    bad = text.filter(pc.invert(pc.match_substring_regex(text, NUMBER_PATTERN)))
    if len(bad):
        raise BadValue(f"'{bad[0]}' is not a number")
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def as_lists(values: pa.Array | pa.ChunkedArray, delimiter: str | None) -> tuple[Array, pa.Array]:
    """Each row's length, and all rows' items end to end. A null row is empty, and a lone value is a list of one."""
    values = plain(values)
    if family(values.type) == "list":
        return pc.list_value_length(values).fill_null(0).to_numpy(), plain(values.flatten())
    text = as_text(values)
    if delimiter is None:
        return text.is_valid().to_numpy(zero_copy_only=False).astype(np.int32), text.drop_null()
    # Lists that were saved as text keep their brackets and quotes: ['a', 'b'].
    text = as_text(pc.replace_substring_regex(text, r"^\[(.*)\]$", r"\1"))
    lengths, items = as_lists(pc.split_pattern(text, delimiter), None)
    return lengths, pc.utf8_trim(items, " '\"")
