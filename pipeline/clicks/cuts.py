"""Train a cut and the full model over several seeds, and say what the cut costs and saves."""

from collections.abc import Sequence
from typing import Any

from fieldcut.pipeline.clicks.retraining import Pairs, Retraining
from fieldcut.pipeline.clicks.savings import footprint
from fieldcut.pipeline.clicks.warnings import data_warnings, trial_warnings
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.selection.judging.looks import Look


def try_cut(retraining: Retraining, looks: Sequence[Look], banned: list[str]) -> dict[str, Any]:
    """Judge a cut, and return its parts of `result.json`. The first seed's pruned model becomes the run's `model/`."""
    dataset, full, pruned, tolerance = (
        retraining.trials.dataset,
        retraining.full,
        retraining.pruned,
        retraining.tolerance,
    )
    unjudged: dict[str, Any] = {"full": {}, "pruned": {}, "verdict": None}
    first, judged = retraining.settle(looks) if looks[0].seeds else (Pairs(dataset, [], []), unjudged)
    result = {
        "kept": list(pruned.fields),
        "dropped": [name for name in full.fields if name not in pruned.fields],
        "banned": banned,
        "shrunk": _shrunk(full, pruned),
        **judged,
        "budget": {"limits": {}, "tolerance": tolerance.loss, "metric": tolerance.metric},
        "data": dataset.summary(),
        "warnings": data_warnings(dataset),
    }
    for name, schema, own in (("full", full, first.full), ("pruned", pruned, first.pruned)):
        result[name] |= footprint(schema, dataset, own)
        if own:
            result[name]["valid"] = [trial.record["valid"] for trial in own]
            result["warnings"] += trial_warnings(f"The {name} model", own[0])
    if first.pruned:
        retraining.trials.store.publish(first.pruned[0])
    return result


def _shrunk(full: Schema, pruned: Schema) -> list[dict[str, Any]]:
    forms = {table.name: (table.num_embeddings, table.embedding_dim, table.data_type) for table in full.tables}
    return [
        {
            "table": table.name,
            "fields": table.feature_names,
            "before": list(before[:2]),
            "after": [table.num_embeddings, table.embedding_dim],
            "data_types": [before[2], table.data_type],
        }
        for table in pruned.tables
        if (before := forms[table.name]) != (table.num_embeddings, table.embedding_dim, table.data_type)
    ]
