"""Studies that compare selectors: at one budget, along the whole curve, and with parts of AutoField taken out."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fieldcut.configs.selection_settings import SelectionSettings
from fieldcut.pipeline.studies.click_lab import Choice, ClickLab
from fieldcut.pipeline.studies.findings import Chart, Findings, Series, Table, spread

_ALL = "all fields"
_SEEDS_NOTE = "Mean ± standard deviation over {} seeds, each with its own search and training."


def selectors(lab: ClickLab) -> Findings:
    return _at_one_count(lab, "Selectors", lab.selectors())


def ablations(lab: ClickLab) -> Findings:
    return _at_one_count(lab, "Ablations", lab.selectors(["autofield", "al1", "al2", "al3", "idarts"]))


def sweep(lab: ClickLab) -> Findings:
    choices = {count: lab.choices(lab.job.selection, fields=count) for count in lab.counts}
    choices[len(lab.everything.fields)] = lab.full
    valid, test = ([spread(lab.aucs(cuts, split)) for cuts in choices.values()] for split in ("valid", "test"))
    title = f"The number of fields, with {lab.job.selection.name}"
    columns = {"Fields": "d", "Validation AUC": ".4f", "Test AUC": ".4f"}
    table = Table(title, columns, list(zip(choices, valid, test, strict=True)), _SEEDS_NOTE.format(len(lab.seeds)))
    series = [Series("validation", list(choices), valid), Series("test", list(choices), test)]
    return Findings([table], [Chart(title, "Fields", "AUC", series)])


def curves(lab: ClickLab) -> Findings:
    parts = [_curve(lab, "fields", {f"{count} fields": count for count in lab.counts})]
    if lab.job.memories:
        parts.append(_curve(lab, "memory", {memory: memory for memory in lab.job.memories}))
    return Findings([table for table, _ in parts], [chart for _, chart in parts])


def _at_one_count(lab: ClickLab, title: str, compared: Mapping[str, SelectionSettings]) -> Findings:
    choices = {_ALL: lab.full} | {name: lab.choices(each, fields=lab.count) for name, each in compared.items()}
    rows = [
        (
            name,
            statistics.fmean(len(choice.cut.fields) for choice in cuts),
            statistics.fmean(lab.costs.of(choice.cut)["memory"] for choice in cuts) / lab.costs.of()["memory"],
            spread(lab.aucs(cuts, "valid"))[0],
            spread(lab.aucs(cuts)),
            statistics.fmean(lab.record(choice.cut, choice.seed)["test"]["logloss"] for choice in cuts),
            None if name == _ALL else _agreement(cuts),
        )
        for name, cuts in choices.items()
    ]
    title = f"{title}, at most {lab.count} of {len(lab.everything.fields)} fields"
    columns = {"Selector": "", "Fields": ".3g", "Bytes": ".0%", "Validation AUC": ".4f", "Test AUC": ".4f"}
    columns |= {"Log loss": ".4f", "Agreement": ".2f"}
    note = _SEEDS_NOTE.format(len(lab.seeds)) + " Agreement is the mean Jaccard overlap of two seeds' fields."
    chart = Chart(title, "", "Test AUC", [Series("", list(choices), [row[4] for row in rows], "marks")], "names")
    kept = {name: [list(choice.cut.fields) for choice in cuts] for name, cuts in choices.items()}
    return Findings([Table(title, columns, rows, note)], [chart], {"kept": kept})


def _agreement(choices: Sequence[Choice]) -> float | None:
    pairs = list(itertools.combinations([set(choice.cut.fields) for choice in choices], 2))
    return statistics.fmean(len(a & b) / len(a | b) for a, b in pairs) if pairs else None


def _curve(lab: ClickLab, dimension: str, limits: Mapping[str, int | str]) -> tuple[Table, Chart]:
    def losses(points: Sequence[Sequence[Choice]], split: str) -> list[float]:
        of_seeds = zip(*(lab.aucs(cuts, split) for cuts in points), strict=True)
        return [full - statistics.fmean(aucs) for full, aucs in zip(lab.aucs(lab.full, split), of_seeds, strict=True)]

    rows: list[tuple[Any, ...]] = []
    series = []
    for name, selection in lab.selectors().items():
        points = [lab.choices(selection, **{dimension: limit}) for limit in limits.values()]
        aucs = [statistics.fmean(lab.aucs(cuts)) for cuts in points]
        seconds = max(statistics.fmean(choice.seconds for choice in cuts) for cuts in points)
        rows.append((name, *aucs, spread(losses(points, "valid")), spread(losses(points, "test")), seconds))
        costs = [statistics.fmean(lab.costs.of(choice.cut)[dimension] for choice in cuts) for cuts in points]
        ends = [*zip(costs, aucs, strict=True), (lab.costs.of()[dimension], statistics.fmean(lab.aucs(lab.full)))]
        x, y = zip(*sorted(ends), strict=True)
        series.append(Series(name, x, y))
    cost = "Fields" if dimension == "fields" else "Embedding bytes"
    title = f"Test AUC by {cost.lower()}"
    columns = {"Selector": ""} | dict.fromkeys([*limits, "Mean loss, validation", "Mean loss, test"], ".4f")
    training = statistics.fmean(lab.record(lab.everything, seed)["training"]["seconds"] for seed in lab.seeds)
    note = f"{_SEEDS_NOTE.format(len(lab.seeds))} Loss is against all fields, whose training takes {training:.1f} s."
    table = Table(title, columns | {"Search, s": ".1f"}, sorted(rows, key=lambda row: row[-3][0]), note)
    return table, Chart(title, cost, "Test AUC", series, "log" if dimension == "fields" else "bytes")
