"""The charts of a cut's report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from fieldcut.pipeline.report import words
from fieldcut.pipeline.report.drawing import BLUE, GREY, ORANGE, RED, bytes_scale, styled, svg
from fieldcut.selection.judging.tolerance import Tolerance

Result = Mapping[str, Any]
_MAX_ROWS = 30
_COST_AXES = {"fields": "Fields", "memory": "Embedding bytes", "lookups": "Lookups per row", "price": "Price"}


def draw_charts(result: Result) -> dict[str, str]:
    """The charts that this result has the data for, by name."""
    verdict = result["verdict"] or {}
    drawers: dict[str, tuple[Any, Callable[[Result], Figure]]] = {
        "curve": (result.get("curve"), _curve),
        "worth": (any(field["worth"] is not None for field in result.get("fields", ())), _worth),
        "gates": (result.get("search"), _gates),
        "calibration": (verdict, _calibration),
        "segments": (verdict.get("segments"), lambda _: _slices(verdict, _notable(verdict["segments"]))),
        "days": (verdict.get("days"), lambda _: _slices(verdict, verdict["days"][-_MAX_ROWS:])),
    }
    with styled():
        return {name: svg(draw(result)) for name, (present, draw) in drawers.items() if present}


def _curve(result: Result) -> Figure:
    curve, tolerance = result["curve"], Tolerance(result["budget"]["tolerance"], result["budget"]["metric"])
    points = curve["points"]
    dimensions = [key for key in _COST_AXES if key in ("fields", "memory") or key in curve["rates"]]
    figure = Figure((9.6, 3.8), layout="constrained")
    axes = figure.subplots(1, len(dimensions), sharey=True)
    for plot, key in zip(axes, dimensions, strict=True):
        costs, estimates = [point["totals"][key] for point in points], [point["estimate"] for point in points]
        plot.plot(costs, estimates, ".-" if len(points) < 80 else "-", color=GREY, label="Estimated by the search")
        plot.axhline(0, color="black", linewidth=0.6)
        plot.axhline(tolerance.gain(-tolerance.loss), color=RED, linestyle=":", label="Tolerance")
        plot.axvline(curve["chosen"][key], color=BLUE, linewidth=0.8, linestyle="--", label="Chosen cut")
        for rows, marker, colour in (("validation", "s", ORANGE), ("test", "o", BLUE)):
            if own := [each for each in curve["retrained"] if each["rows"] == rows]:
                places, deltas = [each["totals"][key] for each in own], [each["delta"] for each in own]
                plot.errorbar(
                    places, deltas, _margins(own), fmt=marker, color=colour, capsize=3, label=f"Retrained, {rows} rows"
                )
        plot.set_xlabel(_COST_AXES[key])
        _cost_scale(plot, key, len(points))
    axes[0].set_yscale("symlog", linthresh=0.002)
    axes[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:+.2g}" if value else "0"))
    axes[0].set_ylabel(f"Change in {words.metric_name(tolerance.metric)}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize=9)
    return figure


def _margins(changes: Sequence[Result]) -> Any:
    """Error bars, [2, changes]: how far each interval reaches below its delta, and above it."""
    return np.abs([np.subtract(each["interval"], each["delta"]) for each in changes]).T


def _cost_scale(plot: Axes, key: str, points: int) -> None:
    if key == "memory":
        bytes_scale(plot)
    elif key == "fields" and points > 100:
        plot.set_xscale("log")
        plot.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    else:
        plot.xaxis.set_major_locator(MaxNLocator(integer=key == "fields"))
    plot.xaxis.set_minor_formatter(NullFormatter())


def _worth(result: Result) -> Figure:
    fields = [field for field in result["fields"] if field["worth"] is not None][:_MAX_ROWS]
    figure, (worth, memory) = _rows_figure([field["name"] for field in fields], columns=2)
    colours, rows = [BLUE if field["kept"] else GREY for field in fields], range(len(fields))
    worth.barh(
        rows,
        [field["worth"] for field in fields],
        xerr=[field["error"] for field in fields],
        color=colours,
        error_kw={"linewidth": 0.8},
    )
    worth.set_xscale("symlog", linthresh=0.001)
    worth.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.2g}"))
    worth.set_xlabel("Worth: rise in log loss when it goes")
    memory.barh(rows, [max(field["cost"]["memory"], 1) for field in fields], color=colours)
    memory.set_xlabel("Embedding bytes that it alone holds")
    _cost_scale(memory, "memory", 0)
    return figure


def _gates(result: Result) -> Figure:
    steps, gates, kept = result["search"]["gate_steps"], result["search"]["gates"], set(result["kept"])
    figure = Figure((9.6, 3), layout="constrained")
    plot = figure.subplots()
    for label, colour in (("Dropped", GREY), ("Kept", BLUE)):
        lines = [np.column_stack([steps, line]) for name, line in gates.items() if (name in kept) == (label == "Kept")]
        # Hundreds of lines would add weight and nothing to see.
        plot.add_collection(
            LineCollection(lines[:: len(lines) // 100 + 1], colors=colour, linewidths=1, alpha=0.7, label=label)
        )
    plot.set(
        xlabel="Search step", ylabel="Chance that the gate is open", xlim=(0, max(steps[-1], 1)), ylim=(-0.03, 1.03)
    )
    figure.legend(loc="outside right upper")
    return figure


def _calibration(result: Result) -> Figure:
    figure = Figure((9.6, 3.2), layout="constrained")
    plot = figure.subplots()
    for name, colour in (("full", GREY), ("pruned", BLUE)):
        bins = result[name]["calibration"]
        plot.plot(
            bins["predicted"],
            np.subtract(bins["observed"], bins["predicted"]),
            "o-",
            color=colour,
            label=name.capitalize(),
        )
    plot.axhline(0, color="black", linewidth=0.6)
    plot.set(xlabel="Predicted click rate, in ten bins of equal size", ylabel="Observed minus predicted")
    figure.legend(loc="outside right upper")
    return figure


def _notable(segments: Sequence[Result]) -> list[Result]:
    return sorted(segments, key=lambda segment: (not segment["harmed"], -segment["rows"]))[:_MAX_ROWS]


def _slices(verdict: Result, parts: Sequence[Result]) -> Figure:
    figure, (plot,) = _rows_figure([f"{part['column']}={part['value']}" for part in parts], columns=1)
    for row, part in enumerate(parts):
        plot.errorbar(
            part["delta"], row, xerr=_margins([part]), fmt="o", capsize=3, color=RED if part["harmed"] else BLUE
        )
    plot.axvline(0, color="black", linewidth=0.6)
    plot.axvline(Tolerance(metric=verdict["metric"]).gain(-verdict["tolerance"]), color=RED, linestyle=":")
    plot.set_xlabel(
        f"Change in {words.metric_name(verdict['metric'])}, pruned minus full; the dotted line is the tolerance"
    )
    return figure


def _rows_figure(labels: Sequence[str], columns: int) -> tuple[Figure, Any]:
    figure = Figure((9.6, 0.9 + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    axes[0].set_yticks(range(len(labels)), [label if len(label) < 32 else f"{label[:30]}…" for label in labels])
    axes[0].set_ylim(len(labels) - 0.4, -0.6)
    return figure, axes
