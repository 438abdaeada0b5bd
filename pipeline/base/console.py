"""The terminal. Only rank 0 prints, and users' text is never read as markup."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

console = Console(markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)


@functools.cache
def say_once(text: str) -> None:
    say(text, "dim")


@contextmanager
def progress(title: str | None, total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(note=None)`. The bar shows on a terminal only, and goes when the work is done."""
    if title is None or console.quiet or not console.is_terminal:
        yield lambda note=None: None
        return
    note_column = TextColumn("{task.fields[note]}", markup=False)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn(), note_column)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda note=None: bar.update(task, advance=1, **({"note": note} if note else {}))
