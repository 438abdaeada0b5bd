"""Checks and parsers that the settings share."""

import dataclasses
import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from fieldcut import FieldcutError

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise FieldcutError(f"{key}={value} is not valid: it must be {expected}.")


def require_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    require(value is None or value in choices, key, value, f"one of {', '.join(choices)}")


def require_positive(prefix: str, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value is None or value > 0, f"{prefix}{name}", value, "above 0")


def closest(name: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    return next((by_lower[close] for close in difflib.get_close_matches(name.lower(), by_lower, n=1)), None)


def suggest(name: str, choices: Collection[str]) -> str:
    """A sentence that offers the nearest choice, or else the first few."""
    if close := closest(name, choices):
        return f"Did you mean '{close}'?"
    return f"There are: {listed(list(choices), 12)}."


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def parse_bytes(key: str, text: str, whole: int) -> float:
    """Read a size such as `2GiB`, or a share of `whole` such as `25%`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*|%)", text.strip().lower())
    units = {**_UNITS, "%": whole / 100}
    if not match or match[2] not in units or float(match[1]) <= 0:
        raise FieldcutError(f"{key}={text} is not valid: it must be a size such as 2GiB or a share such as 25%.")
    return float(match[1]) * units[match[2]]


def added(default: Any = None) -> Any:
    """A key that format version 1 lacks. It knew a training by the `repr` of its settings, so the key stays out."""
    return dataclasses.field(default=default, repr=False)


def added_values(*settings: Any) -> list[tuple[str, Any]]:
    """The keys that were added after format version 1 and are set, with their values."""
    keys = ((key.name, each) for each in settings for key in dataclasses.fields(each) if not key.repr)
    return [(name, getattr(each, name)) for name, each in keys if getattr(each, name) is not None]
