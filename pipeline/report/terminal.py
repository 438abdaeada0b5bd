"""The short version of each result."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from fieldcut.configs.checks import listed
from fieldcut.pipeline.base.console import console, say
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.report import words

_MAX_LISTED = 60
OUTCOME_COLOURS = {"safe": "green", "worse": "red", "inconclusive": "yellow", "helps": "green", "no_gain": "red"}


def show_data(dataset: Dataset, generated: bool) -> None:
    if generated:
        say("No data was given, so this runs on generated demo clicks.")
    say(words.data_sentence(dataset.summary()))
    sizes = {name: table.bytes for name, table in dataset.schema.table_of.items()}
    shown = set(sorted(dataset.profile, key=lambda name: (not dataset.profile[name].flags, -sizes[name]))[:_MAX_LISTED])
    rows = [
        (
            name,
            profile.kind + ", both views" * bool(dataset.schema.table_of[name].knots),
            "" if profile.distinct is None else f"{profile.distinct:,}",
            words.share(profile.null_share),
            words.share(profile.unseen_share),
            words.size(sizes[name]),
            "; ".join(profile.flags),
        )
        for name, profile in dataset.profile.items()
        if name in shown
    ]
    _table(["Field", "Kind", "Distinct>", "Null>", "Unseen>", "Table>", "Note"], rows)
    if len(shown) < len(dataset.profile):
        say(f"Shown: the flagged and the largest of {len(dataset.profile):,} fields. The run folder lists them all.")
    if ignored := [name for name, spec in dataset.inferred.items() if spec["kind"] == "ignore"]:
        say(f"Not used: {listed(ignored, _MAX_LISTED)}")


def show_training(result: Mapping[str, Any], folder: Location) -> None:
    _table(["", "Validation>", "Test>"], words.training_rows(result))
    _show_warnings(result)
    say(f"Wrote model/ and result.json to {folder}")


def show_selection(result: Mapping[str, Any], folder: Location) -> None:
    say()
    say(words.cut_sentence(result), "bold")
    if "added" not in result:
        say(f"Kept: {listed(result['kept'], _MAX_LISTED)}")
        if "fields" not in result and result["dropped"]:
            say(f"Dropped: {listed(result['dropped'], _MAX_LISTED)}")
    by_reason: dict[str, list[str]] = {}
    for field in result.get("fields", ()):
        if not field["kept"]:
            reason, *other = re.split(r"(?<=^covered by) |(?<=^helps only with) ", field["reason"], maxsplit=1)
            named = other and other != ["other fields"]
            by_reason.setdefault(reason + " others" * bool(other), []).append(
                field["name"] + (f" ({other[0]})" if named else "")
            )
    for reason, names in by_reason.items():
        say(f"Dropped, {reason}: {listed(names, _MAX_LISTED)}")
    resized = [table for table in result["shrunk"] if table["after"] != table["before"]]
    if shrunk := [f"{'/'.join(table['fields'])} ({words.shape(table['after'])})" for table in resized]:
        say(f"Shrunk, to rows x width: {listed(shrunk, _MAX_LISTED)}")
    changes = (table.get("data_types", ()) for table in result["shrunk"])  # Format version 1 has none.
    if rounded := Counter(change[1] for change in changes if len(set(change)) > 1):
        say("Rounded " + ", ".join(f"{n} table{'s' * (n > 1)} to {kind}" for kind, n in rounded.items()))
    show_verdict(result, folder)


def show_verdict(result: Mapping[str, Any], folder: Location) -> None:
    verdict = result["verdict"]
    _table(
        [words.judged_rows(verdict), *(f"{side}>" for side in words.sides(result)), "Change>"],
        words.comparison_rows(result),
    )
    _show_warnings(result)
    say(
        words.verdict_sentence(verdict),
        f"bold {OUTCOME_COLOURS[verdict['outcome']]}" if verdict else None,
    )
    say(f"Report: {folder / 'report.html'}")


def show_tables(tables: Iterable[Mapping[str, Any]]) -> None:
    for table in tables:
        say()
        say(table["title"], "bold")
        headers = [header + ">" * bool(form) for header, form in table["columns"].items()]
        _table(headers, [[cell.replace(" ± ", "±") for cell in row] for row in words.cells(table)])
        if table["note"]:
            say(table["note"], "dim")


def _show_warnings(result: Mapping[str, Any]) -> None:
    for warning in result.get("warnings", [])[-10:]:
        say(f"Warning: {warning}", "yellow")


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A header that ends in > is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header.rstrip(">"), justify="right" if header.endswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)
