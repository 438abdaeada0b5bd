"""Find the feature fields that a TorchRec click model can stop paying for."""

import importlib.util
import re

__version__ = "0.1.0"


class FieldcutError(Exception):
    """A problem that the user can cure. The message names the cause and the cure."""


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Name the extra to install, without importing anything."""
    if importlib.util.find_spec(module) is None:
        raise FieldcutError(f"{needed_by} needs {module}. Install fieldcut again with its extra [{extra}].")


def redact(text: str) -> str:
    """Remove the keys from any URL in the text."""
    return re.sub(r"://[^\s/@:]+:[^\s@]+@", "://", text)
