"""The change that a cut makes within each value of a column, such as each country or each day."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fieldcut.selection.judging.comparison import Slices, differences, tally_slices
from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.metrics import Array
from fieldcut.selection.judging.scored import Categories, Parts, Scored

_MIN_ROWS = 50
# The scores that are sampled of one value, and of all the values and models that are measured at once.
_SAMPLED_ROWS, _SAMPLED_AT_ONCE = 2**15, 2**22
Column = Callable[[Scored], Categories]


@dataclass(frozen=True)
class Segment:
    value: str
    rows: int
    changes: dict[str, Difference]


def compare_segments(parts: Parts, column: Column, metrics: Sequence[str]) -> list[Segment]:
    """The change within each value that has enough rows to judge, in the order of their names."""
    sizes = _judged_values(parts, column)
    sampled = np.cumsum(np.minimum(list(sizes.values()), _SAMPLED_ROWS)) * len(parts.form.models)
    turns, found = dict(zip(sizes, sampled // _SAMPLED_AT_ONCE, strict=True)), []
    for _, of_turn in itertools.groupby(sizes, turns.get):
        numbers = {value: number for number, value in enumerate(of_turn)}
        cut = functools.partial(_cut, column, numbers)
        slices = Slices([sizes[value] for value in numbers], cut, _SAMPLED_ROWS, with_group_auc="group_auc" in metrics)
        changes = differences(parts, slices, tally_slices(parts, slices), metrics)
        found += [Segment(value, sizes[value], own) for value, own in zip(numbers, changes, strict=True)]
    return [segment for segment in found if not any(math.isnan(each.delta) for each in segment.changes.values())]


def _judged_values(parts: Parts, column: Column) -> dict[str, int]:
    """The values that have enough rows to judge, with their numbers of rows."""
    own: dict[str, Array] = {}
    for part in parts.read():
        values = column(part)
        amounts = (None, part.weights * part.labels, part.weights * (1 - part.labels))
        sums = np.stack([np.bincount(values.codes, amount, len(values.names)) for amount in amounts], axis=1)
        own |= {name: own.get(name, 0) + of_value for name, of_value in zip(values.names, sums, strict=True)}
    of_ranks = parts.gather(own)
    names = sorted(set().union(*of_ranks))
    totals = {name: np.sum([each[name] for each in of_ranks if name in each], axis=0) for name in names}
    return {name: int(rows) for name, (rows, *classes) in totals.items() if rows >= _MIN_ROWS and all(classes)}


def _cut(column: Column, numbers: dict[str, int], part: Scored) -> Iterator[tuple[int, Scored]]:
    values = column(part)
    of_rows = np.array([numbers.get(name, -1) for name in values.names])[values.codes]
    rows = np.flatnonzero(of_rows >= 0)
    rows = rows[np.argsort(of_rows[rows], kind="stable")]
    present, starts = np.unique(of_rows[rows], return_index=True)
    for number, own in zip(present.tolist(), np.split(rows, starts[1:]), strict=False):
        yield number, part.take(own)
