"""Steps that several commands share."""

from fieldcut.configs.jobs import PrepareJob
from fieldcut.pipeline.cache import Cache
from fieldcut.pipeline.data.dataset import Dataset
from fieldcut.pipeline.data.preparation import prepare
from fieldcut.pipeline.report.terminal import show_data
from fieldcut.pipeline.run_folder import RunFolder
from fieldcut.pipeline.runtime.world import World


def load_data(job: PrepareJob, world: World) -> Dataset:
    dataset = prepare(job.data, job.tables, Cache(job.cache), world)
    show_data(dataset, generated=not job.data.locations())
    return dataset


def save_inferred(dataset: Dataset, folder: RunFolder) -> None:
    """`fields.yaml` can be edited and passed back as `data.fields=`."""
    if dataset.inferred:
        folder.save("fields.yaml", {"fields": dataset.inferred})
