"""An expression drawn as a tree with its items along the bottom, or as clauses with what each recommends."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldcut.pipeline.report.drawing import BLUE, GREY, ORANGE, RED, styled, svg

_MAX_NAME = 14


def draw_example(example: Mapping[str, Any]) -> str:
    if "tree" in example:
        return _draw_tree(example["tree"], example["items"])
    return _draw_clauses(example["clauses"], example["recommended"], example["because"])


def _draw_clauses(clauses: Sequence[Sequence[str]], recommended: Sequence[str], because: Sequence[int]) -> str:
    with styled():
        figure = Figure((9.6, 2.2), layout="constrained")
        plot, colours = figure.subplots(), [(BLUE, ORANGE, GREY)[number % 3] for number in range(len(clauses))]
        for number, (clause, colour) in enumerate(zip(clauses, colours, strict=True)):
            _label(plot, (number + 0.5) / len(clauses), 1, "\nAND ".join(map(_short, clause)), colour, "white")
            if number:
                _label(plot, number / len(clauses), 1, "OR", "white", "black")
        for rank, (item, number) in enumerate(zip(recommended, because, strict=True)):
            place = (rank + 0.5) / len(recommended)
            plot.plot([(number + 0.5) / len(clauses), place], [1, 0], color=colours[number], linewidth=1.2)
            _label(plot, place, 0, f"{rank + 1}. {_short(item)}", "#f4f6f8", "black")
        plot.set(xlim=(0, 1), ylim=(-0.15, 1.45))
        plot.axis("off")
        return svg(figure)


def _short(name: str) -> str:
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 1]}…"


def _draw_tree(tree: Mapping[str, Any], names: Sequence[str]) -> str:
    with styled():
        figure = Figure((9.6, 2.6), layout="constrained")
        plot = figure.subplots()
        _, height, leaves = _draw(plot, tree, names, 0)
        plot.set(xlim=(-0.6, leaves - 0.4), ylim=(-0.25 * max(height, 1), 1.15 * max(height, 1)))
        plot.axis("off")
        return svg(figure)


def _draw(plot: Axes, node: Mapping[str, Any], names: Sequence[str], leaves: int) -> tuple[float, int, int]:
    """Draw a node and all below it.

    `leaves` are drawn already. Returns the node's position, and that number after it.
    """
    if not node["operands"]:
        name, age = _short(names[node["place"]]), len(names) - node["place"]
        _label(plot, leaves, 0, f"{name}\n{'newest' if age == 1 else f'{age - 1} back'}", "#f4f6f8", "black")
        return leaves, 0, leaves + 1
    below = []
    for operand in node["operands"]:
        *position, leaves = _draw(plot, operand, names, leaves)
        below.append(position)
    x, y = (below[0][0] + below[1][0]) / 2, 1 + int(max(below[0][1], below[1][1]))
    for operand, (from_x, from_y) in zip(node["operands"], below, strict=True):
        plot.plot([from_x, x], [from_y, y], color=RED if operand["negated"] else GREY, linewidth=1.2)
        if operand["negated"]:
            _label(plot, (from_x + x) / 2, (from_y + y) / 2, "NOT", RED, "white")
    _label(plot, x, y, node["word"].upper(), BLUE if node["word"] == "and" else ORANGE, "white")
    return x, y, leaves


def _label(plot: Axes, x: float, y: float, text: str, ground: str, colour: str) -> None:
    box = {"boxstyle": "round", "facecolor": ground, "linewidth": 0}
    plot.text(x, y, text, color=colour, fontsize=8, ha="center", va="center", bbox=box)
