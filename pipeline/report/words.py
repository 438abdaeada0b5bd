"""Figures and findings in words, shared by the terminal and the page."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fieldcut.configs.checks import listed
from fieldcut.selection.judging.tolerance import Tolerance

_METRIC_NAMES = {"auc": "AUC", "gauc": "AUC per group", "ne": "normalised entropy"}


def size(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 4)
    return f"{count / 1024**power:,.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.4f}"


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def shape(sizes: Sequence[int]) -> str:
    return "{:,}x{}".format(*sizes)


def change(entry: Mapping[str, Any]) -> str:
    return "{:+z.4f} ({:+z.4f} to {:+z.4f})".format(entry["delta"], *entry["interval"])


def metric_name(key: str) -> str:
    return _METRIC_NAMES[key]


def tasks_of(figures: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each task's part of some figures, by its label. A lone task needs no name."""
    return figures.get("tasks") or {"": figures}


def of_task(name: str, label: str) -> str:
    return f"{name}, {label}" if label else name


def data_sentence(data: Mapping[str, Any]) -> str:
    def rates(split: str) -> str:
        return ", ".join(
            f"{task['positive_rate'][split]:.1%} {label or 'positive'}" for label, task in tasks_of(data).items()
        )

    splits = ", ".join(f"{name} {rows:,} rows ({rates(name)})" for name, rows in data["rows"].items())
    return f"Split {data['split']}. {splits[0].upper()}{splits[1:]}."


def cut_sentence(result: Mapping[str, Any]) -> str:
    full, pruned = result["full"], result["pruned"]
    if "added" in result:
        more = full["embedding_bytes"] - pruned["embedding_bytes"]
        return f"Adding {listed(result['added'], 8)} takes {size(more)} more of embeddings."
    if not result["dropped"] and not result["shrunk"]:
        cure = "Raise budget.tolerance, or set a budget."
        if result["budget"]["limits"]:
            return "The full model already meets the budget, so every field stays."
        return "No cut cleared the tolerance on validation rows, so every field stays. " + cure
    saved = 1 - pruned["embedding_bytes"] / full["embedding_bytes"]
    shrunk = f" and shrinking {count:,} table{'s' * (count > 1)}" if (count := len(result["shrunk"])) else ""
    return (
        f"Keeping {pruned['fields']:,} of {full['fields']:,} fields{shrunk} saves {saved:.1%} of the embedding bytes."
    )


def sides(result: Mapping[str, Any]) -> tuple[str, str]:
    """What to call the model before the change, and the one after it."""
    return ("Without", "With") if "added" in result else ("Full", "Pruned")


def _outcome(verdict: Mapping[str, Any]) -> str:
    return verdict["outcome"].replace("_", " ")


def deciding_change(verdict: Mapping[str, Any]) -> Mapping[str, Any]:
    return verdict["changes"][Tolerance(metric=verdict["metric"]).tallied]


def judged_rows(verdict: Mapping[str, Any] | None) -> str:
    """What the qualities beside a verdict are the mean of."""
    if verdict is None:
        return ""
    return f"Test rows, mean of {'folds' if verdict.get('folds', 1) > 1 else 'seeds'}"


def _measured(verdict: Mapping[str, Any], is_addition: bool) -> str:
    """A verdict's change in words. It leads with what is known: the most that the smaller model can be behind."""
    entry, name, seeds = deciding_change(verdict), metric_name(verdict["metric"]), verdict["seeds"]
    bound, folds, lead = verdict.get("bound") or 0, verdict.get("folds", 1), "test"
    if verdict["outcome"] not in ("worse", "helps") and bound > 0:
        lead = f"it {'gains' if is_addition else 'loses'} at most {math.ceil(bound * 1e4) / 1e4:.4f}. Test"
    if is_addition:
        entry = {"delta": -entry["delta"], "interval": sorted(-end for end in entry["interval"])}
    rows = f"{verdict['rows']:,} rows" + f" in {folds} folds" * (folds > 1)
    return (
        f"{lead} {name} changes by {change(entry)} over {seeds} seed{'s' * (seeds > 1)} and {rows}, "
        f"against a tolerance of {verdict['tolerance']:g}."
    )


def _next_steps(verdict: Mapping[str, Any]) -> list[str]:
    """The key that gets what it needs, if fieldcut trained the models."""
    if "looks" not in verdict:
        return []
    if "test_rows" not in verdict["needs"]:
        return [f"Set verdict.seeds={verdict['needs']['seeds']}."]
    return ["Leave out verdict.seeds, and more rows may judge in folds."] * (verdict["looks"] == 1)


def verdict_sentence(verdict: Mapping[str, Any] | None) -> str:
    if verdict is None:
        return "No verdict: the cut was not retrained (verdict.seeds=0)."
    sentences, is_addition = [f"{_outcome(verdict).capitalize()}:"], "auc_gain" in verdict
    if "tasks" in verdict:
        outcomes = ", ".join(f"'{label}': {_outcome(each)}" for label, each in verdict["tasks"].items())
        sentences.append(f"{outcomes}. For '{verdict['task']}',")
    if verdict["changes"]:
        sentences.append(_measured(verdict, is_addition))
    if verdict["blockers"] and verdict["outcome"] not in ("worse", "helps"):
        more = f" (and {len(verdict['blockers']) - 3} more)" * (len(verdict["blockers"]) > 3)
        subject = "Doing without" if is_addition else "It"
        sentences.append(f"{subject} cannot be called safe: {'; '.join(verdict['blockers'][:3])}{more}.")
    if needs := [f"{count:,} {what.replace('_', ' ')}" for what, count in verdict["needs"].items()]:
        sentences.append(f"About {' and '.join(needs)} would settle it.")
        sentences += _next_steps(verdict)
    elif verdict["outcome"] == "inconclusive" and not verdict["blockers"]:
        sentences.append(
            "The measured change lies too close to the tolerance to say how many more seeds or rows would settle it."
        )
    return " ".join(sentences)


_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "fields": ("Fields", "{:,}".format),
    "embedding_bytes": ("Embedding tables", size),
    "optimizer_bytes": ("Optimiser state", size),
    "lookups_per_row": ("Lookups per row", "{:,.1f}".format),
    "exchanged_bytes_per_row": ("Exchanged per row when sharded", size),
    "read_bytes_per_row": ("Read per row", "{:,.1f} B".format),
    "train_rows_per_second": ("Training, rows/s", "{:,.0f}".format),
    "predict_rows_per_second": ("Prediction, rows/s", "{:,.0f}".format),
}
QUALITIES = {
    "auc": "AUC",
    "group_auc": "AUC per group",
    "logloss": "Log loss",
    "normalised_entropy": "Normalised entropy",
    "click_ratio": "Predicted / observed clicks",
    "calibration_error": "Calibration error",
}


def _ratio(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 2 else f"{ratio - 1:+z.{1 if ratio < 0.02 else 0}%}"


def retrained_rows(result: Mapping[str, Any]) -> list[tuple[str, str, str, str, str, str]]:
    """For each cut that was retrained: its fields and bytes, the rows, the estimate, the change, and if they agree."""
    return [
        (
            f"{each['totals']['fields']:,.0f}",
            size(each["totals"]["memory"]),
            each["rows"],
            f"{each['estimate']:+z.4f}",
            change(each),
            "yes" if each["interval"][0] <= each["estimate"] <= each["interval"][1] else "no",
        )
        for each in result.get("curve", {}).get("retrained", ())
    ]


def training_rows(result: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each quality of one model, on validation and on test rows."""
    return [
        (of_task(name, label), figure(tasks_of(result["valid"])[label][key]), figure(test[key]))
        for label, test in tasks_of(result["test"]).items()
        for key, name in QUALITIES.items()
        if key in test
    ]


def comparison_rows(result: Mapping[str, Any]) -> list[tuple[str, str, str, str]]:
    """Name, the two `sides` and the change, for every quality and cost that the result has."""
    full, pruned, rows = result["full"], result["pruned"], []
    if "added" in result:
        full, pruned = pruned, full
    for (label, of_full), (key, name) in itertools.product(tasks_of(full).items(), QUALITIES.items()):
        if key in of_full:
            before, after = of_full["mean"][key], tasks_of(pruned)[label]["mean"][key]
            difference = "" if before is None else f"{after - before:+.4f}"
            rows.append((of_task(name, label), figure(before), figure(after), difference))
    for key, (name, show) in _MEASURES.items():
        if full.get(key):
            rows.append((name, show(full[key]), show(pruned[key]), _ratio(pruned[key] / full[key])))
    return rows


def cells(table: Mapping[str, Any]) -> list[list[str]]:
    """A study's table as text. Each column names the format of its numbers, and a pair is a mean and its deviation."""

    def cell(value: Any, form: str) -> str:
        if isinstance(value, list | tuple):
            return " ± ".join(cell(part, form.lstrip("+") if index else form) for index, part in enumerate(value))
        return "" if value is None else format(value, form)

    return [[cell(*pair) for pair in zip(row, table["columns"].values(), strict=True)] for row in table["rows"]]
