"""Draws the charts that a study describes."""

from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from fieldcut.pipeline.report.drawing import GREY, bytes_scale, styled, svg

_MARKERS = "osD^vP*X"
# The part of the gap between two x values that several series' marks spread over.
_FAN = 0.6


def draw_chart(chart: Mapping[str, Any]) -> str:
    with styled():
        figure = Figure((9.6, 4.4), layout="constrained")
        plot = figure.subplots()
        marked = [series for series in chart["series"] if series["style"] != "cloud"]
        colours = mpl.colormaps["tab10"]
        for series in chart["series"]:
            x = np.arange(len(series["x"])) if chart["scale"] == "names" else np.array(series["x"], float)
            y, error = np.array([[*np.atleast_1d(value), 0][:2] for value in series["y"]]).reshape(-1, 2).T
            if series["style"] == "cloud":
                plot.plot(x, y, "_", color=GREY, markersize=50, alpha=0.6)
                plot.plot([], [], color=GREY, label=series["label"])
                continue
            index, is_line = marked.index(series), series["style"] == "line"
            x = x if is_line else x + _FAN * ((index + 0.5) / len(marked) - 0.5)
            look: Any = {"marker": _MARKERS[index % len(_MARKERS)], "color": colours(index % 10), "markersize": 4.5}
            plot.errorbar(x, y, error, linestyle="-" if is_line else "", linewidth=1.2, label=series["label"], **look)
        plot.set(title=chart["title"], xlabel=chart["x_label"], ylabel=chart["y_label"])
        _scale(plot, chart)
        if len(chart["series"]) > 1:
            figure.legend(loc="outside right upper", fontsize=9)
        return svg(figure)


def _scale(plot: Axes, chart: Mapping[str, Any]) -> None:
    if chart["scale"] == "names":
        names = chart["series"][0]["x"]
        plot.set_xticks(range(len(names)), names, rotation=30, horizontalalignment="right")
    elif chart["scale"] == "bytes":
        bytes_scale(plot)
    elif chart["scale"] == "log":
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter(ScalarFormatter())
        plot.xaxis.set_minor_formatter(NullFormatter())
    else:
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))
