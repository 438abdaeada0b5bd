"""What a search in someone's own loop hands back: the curve, and the configs that a budget leaves."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Point, Search
from fieldcut.selection.tables import Cut, embedding_bytes, table_diff


@dataclass(frozen=True)
class Pruned:
    """A model's inputs after a cut.

    `tables` are the user's own configs, less the dropped fields. `diff` says what changed, a line per table.

    `collections` holds them by each collection's path, and `dense` the kept columns by their module's.
    """

    tables: list[Any]
    kept: list[str]
    dropped: list[str]
    diff: str
    collections: dict[str, list[Any]]
    dense: dict[str, list[str]]


@dataclass(frozen=True)
class Inputs:
    """A model's table configs and dense columns, each by the path of its module."""

    collections: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    dense: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [name for names in self.dense.values() for name in names]

    @property
    def tables(self) -> list[Any]:
        """All the table configs, with the collection's path before the name of any table that has a namesake."""
        uses = Counter(table.name for tables in self.collections.values() for table in tables)
        return [
            dataclasses.replace(table, name=f"{path}/{table.name}" if uses[table.name] > 1 else table.name)
            for path, tables in self.collections.items()
            for table in tables
        ]


@dataclass(frozen=True)
class Curve:
    """What one search found. It answers any budget."""

    search: Search
    costs: Costs
    budget: Budget
    inputs: Inputs

    @property
    def points(self) -> list[Point]:
        """The curve from the full model down to one field, each with its cost and its estimated loss of AUC."""
        return self.search.curve(self.costs)

    @property
    def ranking(self) -> list[str]:
        """The fields, from the last that would go to the first."""
        going = [name for step in reversed(self.search.steps) for name in step.move.fields]
        return [name for name in self.costs.fields if name not in going] + going

    def prune(self, **limits: float) -> Pruned:
        """Limits are `fields`, `memory` in bytes, `lookups` and `price`. By default they are those of the search."""
        budget = Budget(limits or self.budget.limits, self.budget.keep, self.budget.groups)
        if not budget.limits:
            raise FieldcutError("prune needs a limit, such as prune(fields=8).")
        cut = self.search.under(budget, self.costs).choose(budget, self.costs)
        full, tables, kept = self.costs.tables, cut.apply(self.costs.tables), set(cut.fields)
        dropped = [name for name in self.costs.fields if name not in kept]
        lines = table_diff(full, tables) + [f"{'=' if n in kept else '-'} {n}: dense" for n in self.costs.columns]
        summary = f"{len(kept)} of {len(self.costs.fields)} fields, "
        summary += f"{embedding_bytes(tables):,} of {embedding_bytes(full):,} bytes"
        # A collection that was not searched stays whole.
        collections = {
            path: Cut(tuple(name for table in own for name in table.feature_names if name not in dropped)).apply(own)
            for path, own in self.inputs.collections.items()
        }
        if list(full) == self.inputs.tables:
            tables = [table for own in collections.values() for table in own]
        dense = {path: [name for name in names if name in kept] for path, names in self.inputs.dense.items()}
        return Pruned(tables, list(cut.fields), dropped, "\n".join([*lines, summary]), collections, dense)
