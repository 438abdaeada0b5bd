"""What is said about a log and about a trained next-item model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.sequences.log_dataset import LogDataset
from fieldcut.pipeline.sequences.protocols import NAMES
from fieldcut.pipeline.sequences.ranking import CANDIDATES, METRICS
from fieldcut.pipeline.studies.findings import Chart, Findings, Table, validation_series


def show_log(dataset: LogDataset, generated: bool) -> None:
    if generated:
        say("No data was given, so this runs on a generated log.")
    counts, rows = dataset.counts, dataset.summary()["rows"]
    say(
        f"{counts['interactions']:,} interactions of {counts['users']:,} users with {len(dataset.vocabulary):,} items. "
        f"Under {NAMES[dataset.protocol]}: {rows['train']:,} training, {rows['reward'] + rows['valid']:,} validation "
        f"and {rows['test']:,} test rows."
    )
    if counts["repeats"]:
        say(f"Left out {counts['repeats']:,} repeats of a user's earlier item; data.repeats=keep keeps them.")
    if counts["dislikes"]:
        say(f"{counts['dislikes']:,} of them are dislikes, which stand in histories and are no targets.")
    if dataset.attributes is not None:
        described, new = np.count_nonzero(dataset.attributes[:, 0]), dataset.vocabulary.entries["count"].to_numpy() == 0
        say(f"{described:,} items share {dataset.attributes.max():,} attributes. {new.sum():,} are new to the log.")
    if counts["incomplete"]:
        say(f"Left out {counts['incomplete']:,} rows that lack a user or an item.")
    if (tied := counts["tied"] / counts["interactions"]) > 0.05:
        say(f"Warning: {tied:.0%} of the interactions tie with the one before, and take an arbitrary order.", "yellow")


def test_tables(result: Mapping[str, Any]) -> list[Table]:
    """A table of test metrics for each protocol, since their figures do not compare."""
    tables = [_test_table(f"{result['model']} on test rows, under {NAMES[result['protocol']]}", result["test"])]
    if refit := result.get("refit"):
        table = _test_table("The same, refitted with the validation items", refit["test"])
        note = "Compare this only with other refitted models. model/ was then refitted on all the items."
        tables.append(dataclasses.replace(table, note=note))
    return tables


def _test_table(title: str, test: Mapping[str, Any]) -> Table:
    rows: list[list[Any]] = [[label, *(test[key][name] for name in METRICS)] for key, label in CANDIDATES.items()]
    note = ""
    if draws := test.get("sampled_architectures"):
        rows.append([f"the same, {draws['draws']} draws", *(list(draws[name].values()) for name in METRICS)])
        note = "The first two rows use each user's likeliest expression. The last samples them: mean ± deviation."
    columns = {"Ranked among": ""} | dict.fromkeys(map(str.upper, METRICS), ".4f")
    return Table(title, columns, rows, note)


def sequence_findings(result: Mapping[str, Any]) -> Findings:
    tables = test_tables(result)
    if "laws" in (found := result.get("expressions", {})):
        note = (
            "0 means that a law holds, 1 that its sides are unrelated, and 2 that they are opposed. Of the "
            "steps {or_share:.0%} are OR, and {not_share:.0%} of the operands are negated. {rows:,} histories of "
            "{items} items got {expressions:,} different expressions."
        ).format(**found, **found["variety"])
        tables.append(Table("Laws of logic", {"Law": "", "Violation": ".2f"}, list(found["laws"].items()), note))
    series = [
        validation_series(label, result, f"{key}/ndcg@10")
        for key, label in CANDIDATES.items()
        if f"{key}/ndcg@10" in result["valid"]
    ]
    return Findings(
        tables,
        [
            Chart(
                f"Validation rows, {series[0].label}" + ", before pair counts" * bool(result.get("count_weight")),
                "Epoch",
                "NDCG@10",
                series[:1],
            )
        ],
    )
