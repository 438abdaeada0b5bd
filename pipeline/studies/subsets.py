"""Train every subset of the fields, and place each selector's choice among them."""

import itertools
from typing import Any

from fieldcut import FieldcutError
from fieldcut.pipeline.studies.click_lab import ClickLab
from fieldcut.pipeline.studies.findings import Chart, Findings, Series, Table
from fieldcut.selection.tables import Cut

MAX_FIELDS = 12


def check_subsets(lab: ClickLab) -> None:
    if (fields := len(lab.everything.fields)) > MAX_FIELDS:
        raise FieldcutError(
            f"study=subsets trains every subset, so it takes at most {MAX_FIELDS} fields, not {fields}. "
            "Leave some out with budget.ban=."
        )


def subsets(lab: ClickLab) -> Findings:
    names, seed = lab.everything.fields, lab.job.seed
    every = [fields for count in range(len(names)) for fields in itertools.combinations(names, count + 1)]
    aucs = {fields: lab.record(Cut(fields), seed)["test"]["auc"] for fields in every}
    counts = sorted(set(lab.counts) if lab.job.counts else range(1, len(names)))
    peers = {count: [auc for fields, auc in aucs.items() if len(fields) == count] for count in counts}
    rows: list[tuple[Any, ...]] = [
        ("best subset", *(f"{max(peers[count]):.4f} of {len(peers[count])}" for count in counts), 0.0)
    ]
    series = [Series("every subset", [len(fields) for fields in aucs], list(aucs.values()), "cloud")]
    kept = {}
    for name, selection in lab.selectors().items():
        kept[name] = [lab.choice(selection, seed, fields=count).cut.fields for count in counts]
        chosen = {count: aucs[fields] for count, fields in zip(counts, kept[name], strict=True)}
        places = [f"{auc:.4f} #{1 + sum(other > auc for other in peers[count])}" for count, auc in chosen.items()]
        rows.append((name, *places, max((max(peers[count]) - auc for count, auc in chosen.items()), default=0.0)))
        series.append(Series(name, [len(fields) for fields in kept[name]], list(chosen.values()), "marks"))
    title = f"All {len(every):,} subsets"
    columns = {"Selector": ""} | {f"{count} fields": "" for count in counts} | {"Worst gap": ".4f"}
    note = "Test AUC with one seed, and its place among the subsets of that size. The gap is to the best of them."
    details = {"subsets": [{"fields": list(fields), "auc": auc} for fields, auc in aucs.items()], "kept": kept}
    table = Table(title, columns, sorted(rows, key=lambda row: row[-1]), note)
    return Findings([table], [Chart(title, "Fields", "Test AUC", series)], details)
