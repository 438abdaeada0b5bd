"""Test rows with the scores of a full and a pruned model: some in memory, or any number in parts over the ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldcut.selection.judging.metrics import Array


@dataclass(frozen=True)
class Categories:
    """A column whose row i holds names[codes[i]]."""

    names: Sequence[str]
    codes: Array

    def take(self, rows: Array) -> "Categories":
        return Categories(self.names, self.codes[rows])


@dataclass(frozen=True)
class Scored:
    """Test rows, and one array of click probabilities per seed for each model, all in the same row order.

    `whole_groups` is false if the rows were drawn one by one, so that a group of any size is sure to be among them.
    `folds` numbers each row's fold, if there are several. Every fold has its scores from trainings of its own.
    """

    labels: Array
    weights: Array
    full: Sequence[Array]
    pruned: Sequence[Array]
    groups: Array | None = None
    whole_groups: bool = True
    segments: Mapping[str, Categories] = field(default_factory=dict)
    days: Categories | None = None
    folds: Array | None = None

    @property
    def models(self) -> list[Array]:
        return [*self.full, *self.pruned]

    @property
    def draws_groups(self) -> bool:
        return self.groups is not None and self.whole_groups

    @functools.cached_property
    def group_numbers(self) -> Array:
        return np.unique(np.asarray(self.groups), return_inverse=True)[1]

    def by_draw(self, values: Array) -> Array:
        """One value per row, added up within each group if there are groups."""
        return values if self.groups is None else np.bincount(self.group_numbers, values)

    def take(self, rows: Array) -> "Scored":
        return Scored(
            self.labels[rows],
            self.weights[rows],
            [scores[rows] for scores in self.full],
            [scores[rows] for scores in self.pruned],
            None if self.groups is None else self.groups[rows],
            self.whole_groups,
            {name: column.take(rows) for name, column in self.segments.items()},
            self.days and self.days.take(rows),
            None if self.folds is None else self.folds[rows],
        )

    def by_fold(self) -> Iterator[tuple[int, Array | slice, "Scored"]]:
        """Each fold's number, the places of its rows, and those rows."""
        if self.folds is None:
            yield 0, slice(None), self
        for fold in () if self.folds is None else np.unique(self.folds).tolist():
            yield fold, (places := np.flatnonzero(self.folds == fold)), self.take(places)


@dataclass(frozen=True)
class Parts:
    """Scored rows in parts that fit in memory. No group lies in two parts. Every rank must do the same with it.

    `read` gives this rank's parts, as often as it is called, and `form` is a part without rows.
    `gather` lists a value of each rank, and `add_up` replaces arrays by their sums over the ranks.
    `inflation` is the factor that the sampling variance may grow by because folds train on each other's rows.
    """

    read: Callable[[], Iterable[Scored]]
    form: Scored
    fold_rows: Sequence[int]
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    add_up: Callable[[Sequence[Array]], None] = lambda _: None
    inflation: float = 1.0

    @property
    def rows(self) -> int:
        return sum(self.fold_rows)

    @classmethod
    def of(cls, rows: "Scored | Parts") -> "Parts":
        if isinstance(rows, Parts):
            return rows
        return cls(lambda: [rows], rows.take(np.arange(0)), [len(own.labels) for *_, own in rows.by_fold()])

    def between(self, before: int, after: int) -> "Parts":
        """The same parts, with two of the `models` as the full and the pruned one."""

        def pair(part: Scored) -> Scored:
            return replace(part, full=[part.models[before]], pruned=[part.models[after]])

        return replace(self, read=lambda: map(pair, self.read()), form=pair(self.form))
