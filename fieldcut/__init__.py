"""Find the feature fields that a TorchRec click model can stop paying for."""

import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from fieldcut.pipeline.commands.from_python import Result as Result
    from fieldcut.pipeline.commands.from_python import compare as compare
    from fieldcut.pipeline.commands.from_python import select as select
    from fieldcut.pipeline.commands.from_python import train as train

__version__ = "0.1.0"

T = TypeVar("T")
R = TypeVar("R")
_MAX_REPORTED = 20


def __getattr__(name: str) -> Any:
    """The Python interface is imported when it is first used, so that `import fieldcut` takes no time."""
    if name not in ("select", "train", "compare", "Result"):
        raise AttributeError(f"module 'fieldcut' has no attribute '{name}'")
    return getattr(importlib.import_module("fieldcut.pipeline.commands.from_python"), name)


class FieldcutError(Exception):
    """A problem that the user can cure. The message names the cause and the cure. `subject` is the column at fault."""

    def __init__(self, message: str, subject: str | None = None) -> None:
        super().__init__(message)
        self.subject = subject or message


class Problems(dict[str, str]):
    """The first error about each subject, kept so that one message can report them all."""

    @classmethod
    def each(cls, function: Callable[[T], R], items: Iterable[T], apply: Callable[..., Iterable[Any]] = map) -> dict[T, R]:
        """The result for every item, or one error that names all the items that failed. `apply` works as `map` does."""
        problems = cls()
        results = problems.of_sound(function, items, apply)
        problems.report()
        return results

    def of_sound(self, function: Callable[[T], R], items: Iterable[T], apply: Callable[..., Iterable[Any]] = map) -> dict[T, R]:
        """The results for the items that do not fail. The others' errors are kept, in the order of the items."""

        def attempt(item: T) -> tuple[T, Any]:
            try:
                return item, function(item)
            except FieldcutError as error:
                return item, error

        results = dict(apply(attempt, items))
        for item in [item for item, result in results.items() if isinstance(result, FieldcutError)]:
            error = results.pop(item)
            self.setdefault(error.subject, str(error))
        return results

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except FieldcutError as error:
            self.setdefault(error.subject, str(error))

    def report(self) -> None:
        if len(self) == 1:
            raise FieldcutError(*reversed(self.popitem()))
        if self:
            rest = list(self)[_MAX_REPORTED:]
            lines = [*list(self.values())[:_MAX_REPORTED], *[f"And {len(rest):,} more."] * bool(rest)]
            raise FieldcutError(f"{len(self):,} problems:" + "".join(f"\n- {line}" for line in lines))


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Name the extra to install, without importing anything."""
    if importlib.util.find_spec(module) is None:
        raise FieldcutError(f"{needed_by} needs {module}. Install fieldcut again with its extra [{extra}].")


def redact(text: str) -> str:
    """Remove the keys from any URL in the text."""
    return re.sub(r"://[^\s/@:]+:[^\s@]+@", "://", text)
