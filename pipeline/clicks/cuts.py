"""Train a cut and the full model over several seeds, and say what the cut costs and saves."""

from collections.abc import Sequence
from typing import Any

from fieldcut.configs.jobs import CompareJob, SelectJob
from fieldcut.pipeline.clicks.results import judged, over_tasks, tolerance_of
from fieldcut.pipeline.clicks.savings import footprint
from fieldcut.pipeline.clicks.trials import Trials, Wanted
from fieldcut.pipeline.clicks.warnings import data_warnings, trial_warnings
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.training.trial_store import Trial
from fieldcut.selection.judging.comparison import tally
from fieldcut.selection.judging.verdict import Tolerance


def wanted(schema: Schema, full: Schema, seed: int, with_model: bool = False) -> Wanted:
    title = "the full model" if schema.fingerprint == full.fingerprint else f"a cut of {len(schema.fields)} fields"
    return Wanted(schema, seed, title, with_model)


def try_cut(trials: Trials, full: Schema, pruned: Schema, job: SelectJob | CompareJob) -> dict[str, Any]:
    """Its parts of `result.json`. The first seed's pruned model becomes the run's `model/`."""
    dataset, seeds = trials.dataset, range(job.seed, job.seed + job.verdict.seeds)
    models = [
        wanted(each, full, seed, each is pruned and seed == job.seed) for each in (pruned, full) for seed in seeds
    ]
    trained = trials.get_all(models, job.spread)
    after, before = trained[: len(seeds)], trained[len(seeds) :]
    unjudged: dict[str, Any] = {"full": {}, "pruned": {}, "verdict": None}
    result = {
        "kept": list(pruned.fields),
        "dropped": [name for name in full.fields if name not in pruned.fields],
        "banned": job.budget.ban,
        "shrunk": _shrunk(full, pruned),
        **(_judge(trials, before, after, tolerance_of(job.budget)) if seeds else unjudged),
        "budget": {"limits": {}, "tolerance": job.budget.tolerance, "metric": job.budget.metric},
        "data": dataset.summary(),
        "warnings": data_warnings(dataset),
    }
    for name, schema, own in (("full", full, before), ("pruned", pruned, after)):
        result[name] |= footprint(schema, dataset, own)
        if own:
            result[name]["valid"] = [trial.record["valid"] for trial in own]
            result["warnings"] += trial_warnings(f"The {name} model", own[0])
    if after:
        trials.store.publish(after[0])
    return result


def _judge(trials: Trials, full: Sequence[Trial], pruned: Sequence[Trial], tolerance: Tolerance) -> dict[str, Any]:
    labels, scores = trials.dataset.labels, [[trial.test_scores for trial in side] for side in (full, pruned)]
    of_tasks = (trials.test.scored(scores[0], scores[1], task) for task in range(len(labels)))
    result = over_tasks(labels, [judged(parts, tally(parts), tolerance) for parts in of_tasks])
    verdict = result["verdict"]
    for each in [verdict, *verdict.get("tasks", {}).values()] if trials.dataset.test_reused else ():
        if each["outcome"] != "worse":
            each["outcome"] = "inconclusive"
            each["blockers"].append("the test rows were also the validation rows that chose the cut")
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
