"""What a study reports, as plain data that the terminal and the page both draw."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Table:
    """A table of findings. `columns` maps each header to the format of its numbers, or to "" for text."""

    title: str
    columns: dict[str, str]
    rows: Sequence[Sequence[Any]]
    note: str = ""


@dataclass(frozen=True)
class Series:
    """One set of points in a chart.

    `style` is `line`, `marks`, or `cloud` for grey points behind the others. `y` holds values or `spread`s.
    """

    label: str
    x: Sequence[Any]
    y: Sequence[Any]
    style: str = "line"


@dataclass(frozen=True)
class Chart:
    """A chart of findings. `scale` is that of the x axis: `linear`, `log`, `bytes` or `names`."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    scale: str = "linear"


@dataclass(frozen=True)
class Findings:
    """All that one study reports. `details` go to `result.json` alone."""

    tables: Sequence[Table]
    charts: Sequence[Chart]
    details: dict[str, Any] = field(default_factory=dict)


def spread(values: Iterable[float]) -> list[float]:
    """The mean, and the standard deviation if there is more than one value."""
    values = list(values)
    return [statistics.fmean(values), *([statistics.stdev(values)] if len(values) > 1 else [])]


def validation_series(label: str, record: Mapping[str, Any], metric: str) -> Series:
    history = record["training"]["history"]
    return Series(label, [point["epoch"] for point in history], [point[metric] for point in history])
