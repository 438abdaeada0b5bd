"""The look of every chart, and its way into a page: SVG that needs no script."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fieldcut.pipeline.report import words

BLUE, ORANGE, GREY, RED = "#1f62b0", "#d9730d", "#9aa3ad", "#c0392b"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A field may be named $x$.
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.unicode_minus": False,
    "grid.color": "#eceff2",
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, in fonts that may have glyphs which matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph")
        yield


def svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def bytes_scale(plot: Axes) -> None:
    plot.set_xscale("log", base=2)
    plot.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
    plot.xaxis.set_major_formatter(FuncFormatter(lambda value, _: words.size(value).replace(".0", "")))
    plot.xaxis.set_minor_formatter(NullFormatter())
