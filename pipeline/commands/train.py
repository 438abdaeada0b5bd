"""`fieldcut train`: one click model, on all fields or on a pruned table config."""

from fieldcut.configs.jobs import TrainJob
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.clicks.network import schema_for
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.clicks.warnings import data_warnings, trial_warnings
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.commands.dry_run import plan_elsewhere, show_estimate
from fieldcut.pipeline.commands.tracking import tracked
from fieldcut.pipeline.report.terminal import show_training
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.model_store import StoredModel
from fieldcut.selection.tables import embedding_bytes


def run(job: TrainJob, world: World) -> None:
    if job.plans_elsewhere:
        return plan_elsewhere(job, world)
    folder = RunFolder("train", job, job.out, world)
    start = StoredModel.open(job.warm_start, "train") if job.warm_start else None
    dataset = load_data(job, world, grow=start.schema if start and not job.tables else None)
    configs = schema_for(dataset.schema, vars(job.model)).configs()
    check_names(job.sharding, configs)
    if job.dry_run:
        return show_estimate(job, dataset, dataset.schema, world)
    with (
        tracked(folder.location, job.mlflow, world),
        folder.claimed(dataset.key + (start.manifest["id"] if start else "")),
    ):
        result = folder.load(RESULT)
        if result is None:
            save_inferred(dataset, folder)
            trials = Trials(dataset, job, world, [folder.location], start=start)
            trial = trials.get(dataset.schema, job.seed, "the model", with_model=True)
            trials.store.publish(trial)
            result = trial.record | {
                "fields": list(dataset.schema.fields),
                "embedding_bytes": embedding_bytes(configs),
                "data": dataset.summary(),
                "warnings": data_warnings(dataset) + trial_warnings("The model", trial),
                **folder.provenance(),
            }
            folder.save(RESULT, result)
            trials.store.tidy()
    show_training(result, folder.location)
