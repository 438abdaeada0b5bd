"""Read a column as ids or numbers, whatever Arrow type it arrives in."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fieldcut import FieldcutError

Array = NDArray[Any]
Column: TypeAlias = pa.Array | pa.ChunkedArray
NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# What pandas, NumPy, Spark, Hive and spreadsheets write for null. These are null in every kind of column.
NULL_MARKERS = ("", "\\N", "NULL", "null", "nan", "NaN", "<NA>", "NaT", "#N/A")
# These, in any case, are null among numbers and times. In a category they may be values: NA is also Namibia.
GAPS: tuple[str, ...] = (
    *map(str.lower, NULL_MARKERS),
    "na",
    "n/a",
    "none",
    "?",
    "-",
    "0000-00-00",
    "0000-00-00 00:00:00",
)
GAPS += ("#div/0!", "#value!", "#num!", "#ref!")
WHOLE_DECIMAL = r"^(-?\d+)\.0+$"
BYTES_MARK = "\\x"
_FAMILIES = {
    "null": ("null",),
    "boolean": ("boolean",),
    "number": ("integer", "floating", "decimal", "duration", "time"),
    "string": ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary"),
    "time": ("timestamp", "date"),
    "list": ("list", "large_list", "fixed_size_list", "map"),
}


class BadValue(Exception):
    """A value that a column cannot hold. `blaming` adds which column, and the cure."""


@contextmanager
def blaming(column: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (BadValue, pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise FieldcutError(f"Column '{column}': {error}. {cure}", subject=column) from None


def family(kind: pa.DataType) -> str:
    """The name of a type's family. Types of one family can stand for each other across files."""
    if pa.types.is_dictionary(kind):
        return family(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return family(kind.storage_type)
    return _family_of_plain(kind)


@functools.lru_cache(256)
def _family_of_plain(kind: pa.DataType) -> str:
    found = (name for name, kinds in _FAMILIES.items() if any(getattr(pa.types, f"is_{k}")(kind) for k in kinds))
    return next(found, "other")


def is_binary(kind: pa.DataType) -> bool:
    return family(kind) == "string" and "binary" in str(kind)


def plain(values: Column) -> pa.Array:
    """One chunk, without dictionary or extension wrapping."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def type_without_views(kind: pa.DataType) -> pa.DataType:
    """A type with ordinary text and bytes in place of views.

    Few of Arrow's functions take the views in which Polars holds text and bytes.
    """
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, type_without_views(kind.value_type), kind.ordered)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return kind if (inner := type_without_views(kind.value_type)) == kind.value_type else pa.large_list(inner)
    return pa.large_string() if kind == pa.string_view() else pa.large_binary() if kind == pa.binary_view() else kind


def without_views(rows: Any) -> Any:
    """A table or a batch, cast to types without views."""
    schema = pa.schema([column.with_type(type_without_views(column.type)) for column in rows.schema])
    return rows if schema == rows.schema else rows.cast(schema)


def per_distinct(values: Column, convert: Callable[[pa.Array], Array]) -> Array:
    """Convert each distinct value once, null included, and spread the results back over the rows."""
    encoded = plain(values).dictionary_encode(null_encoding="encode")
    return convert(encoded.dictionary)[encoded.indices.to_numpy()]


def marks(booleans: pa.Array) -> Array:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> Array:
    return marks(pc.match_substring_regex(text, pattern))


def text_column(values: Sequence[Any]) -> pa.StringArray:
    """Python's values as a text file would hold them, with lists and maps as JSON."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple | dict | np.ndarray):
            return json.dumps(
                value, default=lambda inner: float(inner) if isinstance(inner, Decimal) else inner.tolist()
            )
        return str(value).lower() if isinstance(value, bool) else str(value)

    return pa.array([value if value is None or type(value) is str else text(value) for value in values], pa.string())


def python_column(values: Sequence[Any]) -> pa.Array:
    """Python's values as an Arrow column.

    Values of several types become text, since Arrow would turn some of them into the type of others.
    """
    types = {type(value) for value in values if value is not None}
    has_pairs = types == {list} and any(isinstance(value[0], tuple) for value in values if value)
    if len(types) == 1 and types != {dict} and not has_pairs:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return text_column(values)


def spelled(values: Column) -> pa.LargeStringArray:
    """Values as text: text as it stands, a whole float as an integer, and bytes that are not text in hexadecimal."""
    values = plain(values)
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.large_string())
        return pc.if_else(np.isnan(numbers), None, pc.if_else(whole, integers, values.cast(pa.large_string())))
    if pa.types.is_fixed_size_binary(values.type):
        return pa.array([value and value.hex() for value in values.to_pylist()], pa.large_string())
    if is_binary(values.type):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.large_string())
        return pa.array([_readable(data) for data in values.to_pylist()], pa.large_string())
    return values.cast(pa.large_string())


def _readable(data: bytes | None) -> str | None:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError as error:
        return BYTES_MARK + error.object.hex()


def trimmed(values: Column, nulls: Sequence[str] = NULL_MARKERS) -> pa.LargeStringArray:
    text = spelled(values) if is_binary(values.type) else pc.utf8_trim_whitespace(spelled(values))
    return pc.if_else(pc.is_in(text, pa.array(["", *nulls], text.type)), None, text)


def as_text(values: Column, nulls: Sequence[str] = NULL_MARKERS) -> pa.LargeStringArray:
    """The one spelling of each id: 12, 12.0 and "12" are the same, and so are True and "true"."""
    text = trimmed(values, nulls)
    if pc.match_substring(text, ".0").true_count:
        text = pc.replace_substring_regex(text, WHOLE_DECIMAL, r"\1")
    shouted = pc.is_in(text, pa.array(["True", "TRUE", "False", "FALSE"], text.type))
    return pc.if_else(shouted, pc.ascii_lower(text), text) if shouted.true_count else text


def require_all_digits(ids: pa.Array) -> None:
    if (
        pa.types.is_floating(ids.type)
        and (np.abs(as_numbers(ids)) > 2 ** (53 if ids.type == pa.float64() else 24)).any()
    ):
        raise BadValue("its ids are floats too large to hold every digit, where integers or text would")


def without_gaps(values: Column) -> pa.LargeStringArray:
    text = trimmed(values)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(GAPS, text.type)), None, text)


def as_numbers(values: Column, strict: bool = True) -> NDArray[np.float64]:
    """A column as floats.

    Nulls become NaN, and so do words unless `strict`. Durations and times of day are in seconds.
    """
    values = plain(values)
    if family(values.type) == "string":
        return per_distinct(values, lambda distinct: _parse_numbers(without_gaps(distinct), strict))
    if pa.types.is_duration(values.type) or pa.types.is_time(values.type):
        ticks = as_numbers(values.cast(f"int{values.type.bit_width}"))
        return ticks / 1000 ** ("s", "ms", "us", "ns").index(values.type.unit)
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse_numbers(text: pa.Array, strict: bool) -> NDArray[np.float64]:
    is_number, truth = matches(text, NUMBER_PATTERN), pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"]))
    if strict and len(words := text.filter(~is_number & marks(truth.is_null())).drop_null()):
        raise BadValue(f"'{words[0]}' is not a number")
    return np.fmax(pc.if_else(is_number, text, None).cast(pa.float64()).to_numpy(False), truth.to_numpy(False))


def joined(name: str, pieces: Sequence[Column]) -> pa.Array:
    """One array from the columns of parts whose types may differ."""
    arrays = [plain(piece) for piece in pieces]
    types = {array.type for array in arrays} - {pa.null()}
    families = {family(kind) for kind in types}
    with blaming(name, "Give it one type in every file."):
        if len(types) > 1 and families == {"time"}:
            arrays = [array.cast(pa.timestamp("us"), safe=False) for array in arrays]
        elif len(types) > 1 and families != {"list"}:
            # Text loses no digit, where a common number type could.
            arrays = [text_column(a.to_pylist()) if family(a.type) == "list" else spelled(a) for a in arrays]
        return plain(pa.concat_tables([pa.table([a], ["x"]) for a in arrays], promote_options="permissive")["x"])
