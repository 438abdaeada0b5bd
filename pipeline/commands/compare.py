"""`fieldcut compare`: judge a cut that the user names, or some columns that they might add, with no search."""

from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.jobs import CompareJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.base.storage import Location, digest
from fieldcut.pipeline.clicks.budgeting import check_fields, full_schema
from fieldcut.pipeline.clicks.cuts import try_cut
from fieldcut.pipeline.clicks.folds import Folds
from fieldcut.pipeline.clicks.results import tolerance_of
from fieldcut.pipeline.clicks.retraining import Retraining
from fieldcut.pipeline.clicks.search import folds_left_by
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.commands.dry_run import Work, plan_elsewhere, show_estimate
from fieldcut.pipeline.commands.tracking import tracked
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_selection
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.judging.looks import plan_looks
from fieldcut.selection.tables import Cut

# Columns help if dropping them is worse, and give no gain if that is safe.
_OUTCOMES_OF_ADDING = {"worse": "helps", "safe": "no_gain", "inconclusive": "inconclusive"}


def run(job: CompareJob, world: World) -> None:
    if job.plans_elsewhere:
        return plan_elsewhere(job, world)
    folder = RunFolder("compare", job, job.out, world)
    stored_cut = Schema.load(Location.of(job.cut)) if job.cut else None
    dataset = load_data(job, world)
    check_names(job.sharding, dataset.schema.configs())
    named = {"drop=": job.drop, "add=": job.add, "cut=": list(stored_cut.table_of) if stored_cut else []}
    check_fields(dataset.schema, named, job.budget.ban)
    full = full_schema(dataset, job.budget, job.model)
    pruned = _cut_like(stored_cut, full) if stored_cut else full.cut(_without([*job.drop, *job.add], full))
    if pruned.fingerprint == full.fingerprint:
        raise FieldcutError(f"{job.cut} drops and shrinks nothing of this data, so there is nothing to compare.")
    # A training is stored under all that decides it, so those of the cut's own run are found only if they fit.
    earlier = [Location.of(job.from_run)] if job.from_run else []
    earlier += [Location.of(job.cut).parent] if job.cut else []
    tolerance = tolerance_of(job.budget)
    folds = Folds(dataset, job.data, job.verdict, tolerance, Cache(job.cache), world)
    count = world.from_leader(lambda: min([folds.count, *folds_left_by(earlier, dataset, full)]))
    looks = plan_looks(job.verdict.seeds, count)
    if job.dry_run:
        return show_estimate(job, dataset, full, world, Work(looks))
    trials = Trials(dataset, job, world, [folder.location, *earlier], full=full)
    with tracked(folder.location, job.mlflow, world), folder.claimed(dataset.key + digest(pruned.fingerprint)):
        result = folder.load(RESULT)
        if result is None:
            save_inferred(dataset, folder)
            world.from_leader(lambda: pruned.save(folder / "pruned.yaml"))
            retraining = Retraining(trials, folds, full, pruned, tolerance, job.seed, job.spread)
            result = try_cut(retraining, looks, job.budget.ban) | folder.provenance()
            result = _as_addition(result) if job.add else result
            world.from_leader(lambda: write_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            trials.store.tidy()
    show_selection(result, folder.location)


def _without(names: list[str], full: Schema) -> Cut:
    if kept := tuple(name for name in full.fields if name not in names):
        return Cut(kept)
    raise FieldcutError("That would leave no field to compare with. Leave at least one out of the list.")


def _cut_like(stored: Schema, full: Schema) -> Schema:
    tables = {table.name: table for table in full.tables}
    for table in stored.tables:
        today = tables.get(table.name)
        if today is None or today.embedding_dim < table.embedding_dim or (table.shrunk and today.ids != table.ids):
            raise FieldcutError(
                f"The full model has no table that '{table.name}' of cut= could be cut from. "
                "Give the data.width, data.fields and tables= of the cut's run, or its folder as from_run=."
            )
    return full.cut_like(stored)


def _as_addition(result: dict[str, Any]) -> dict[str, Any]:
    verdict = result["verdict"]
    for each in (verdict, *verdict.get("tasks", {}).values()):
        gain = None if each["auc_delta"] is None else -each["auc_delta"]
        each |= {"outcome": _OUTCOMES_OF_ADDING[each["outcome"]], "auc_gain": gain}
    return result | {"added": result["dropped"]}
