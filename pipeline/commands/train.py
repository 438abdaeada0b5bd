"""`fieldcut train`: one click model, on all fields or on a pruned table config."""

from fieldcut.configs.jobs import TrainJob
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.report.terminal import show_training
from fieldcut.pipeline.report.warnings import data_warnings, model_warnings
from fieldcut.pipeline.run_folder import RESULT, RunFolder
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.network import schema_for
from fieldcut.pipeline.training.trials import Trials
from fieldcut.selection.tables import embedding_bytes


def run(job: TrainJob, world: World) -> None:
    folder = RunFolder("train", job, job.out, world)
    dataset = load_data(job, world)
    with folder.claimed(dataset.key):
        result = folder.load(RESULT)
        if result is None:
            save_inferred(dataset, folder)
            trials = Trials(dataset, job, world, [folder.location])
            trial = trials.get(dataset.schema, job.seed, "the model", with_model=True)
            trials.store.publish(trial)
            result = trial.record | {
                "fields": list(dataset.schema.fields),
                "embedding_bytes": embedding_bytes(schema_for(dataset.schema, vars(job.model)).configs()),
                "data": dataset.summary(),
                "warnings": data_warnings(dataset) + model_warnings("The model", trial),
                **folder.provenance(),
            }
            folder.save(RESULT, result)
            trials.store.tidy()
    show_training(result, folder.location)
