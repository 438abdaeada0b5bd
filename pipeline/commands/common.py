"""Steps that several commands share."""

import dataclasses
from typing import TYPE_CHECKING

from fieldcut import FieldcutError
from fieldcut.configs.compose import from_plain
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.jobs import Job, PrepareJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RunFolder
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.preparation import prepare
from fieldcut.pipeline.commands.migration import earlier_click_run
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.files import InputFile, find_files
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.report.terminal import show_data
from fieldcut.pipeline.runtime.world import World

if TYPE_CHECKING:
    from fieldcut.pipeline.training.model_store import StoredModel


def load_data(job: PrepareJob, world: World, grow: Schema | None = None) -> Dataset:
    """Prepare a job's data. The machines share the work, and each ends with all the encoded rows in its cache."""
    earlier = earlier_click_run(job, grow)
    dataset = prepare(job.data, job.tables, Cache(job.cache), world, grow, earlier.fields if earlier else None)
    if len(set(world.gather(digest(dataset.schema.fingerprint, dataset.summary())))) > 1:
        raise FieldcutError("The machines read different data. Give them the same files, on shared storage.")
    dataset = dataclasses.replace(dataset, key=world.gather(earlier.key if earlier else dataset.key)[0])
    show_data(dataset, generated=not job.data.locations())
    return dataset


def input_files(given: str, stored: "StoredModel") -> list[InputFile]:
    """The files to score. The training's pattern applies if any file matches it."""
    pattern = stored.manifest["reading"]["pattern"]
    return find_files(given, pattern and f"{pattern}|*")


def open_rows(files: list[InputFile], stored: "StoredModel", job: Job, world: World) -> Source:
    """Raw rows, read as the model's training rows were."""
    settings = from_plain(DataSettings, stored.manifest["reading"])
    source = Source(files, settings, Cache(job.cache), world.machine, stored.schema.columns)
    source.require(stored.schema.columns, "the model needs it")
    return source


def save_inferred(dataset: Dataset, folder: RunFolder) -> None:
    """Write the inferred fields. `fields.yaml` can be edited and passed back as `data.fields=`."""
    if dataset.inferred and not folder.has("fields.yaml"):
        folder.save("fields.yaml", {"fields": dataset.inferred})
