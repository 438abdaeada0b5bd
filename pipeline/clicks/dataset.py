"""A prepared data set: a schema, three encoded splits and what was learned about them, in one folder."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from fieldcut.pipeline.base.storage import Location, load_document, save_document
from fieldcut.pipeline.data.fields.profile import FieldProfile
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.tasks import TaskTotals, by_task, label_columns
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.data.stream.pieces import FIELD, EncodedSplit
from fieldcut.pipeline.runtime.world import World

MANIFEST = "dataset.json"


@dataclass(frozen=True)
class Dataset:
    """Prepared data in a folder.

    `key` changes with the input and the settings. `reading` holds the settings that raw rows are read with, `inferred`
    every column's field settings, and `extras` the encoded columns beside fields, label and weight. `test_reused` says
    that a test file is also a validation file.
    """

    folder: Location
    schema: Schema
    key: str
    split: str
    splits: dict[str, EncodedSplit]
    negative_weights: dict[str, float]
    test_reused: bool
    extras: list[str]
    profile: dict[str, FieldProfile]
    inferred: dict[str, dict[str, Any]]
    reading: dict[str, Any]
    bytes_per_row: dict[str, float]

    @classmethod
    def load(cls, folder: Location) -> "Dataset":
        manifest = load_document(folder / MANIFEST)
        label = manifest["reading"]["label"]
        manifest["splits"] = {name: _split(split, label) for name, split in manifest["splits"].items()}
        manifest["profile"] = {name: FieldProfile(**profile) for name, profile in manifest["profile"].items()}
        return cls(folder, Schema.load(folder / "schema.yaml"), **manifest)

    @property
    def labels(self) -> list[str]:
        """The label columns, one for each task."""
        return [task.label for task in self.splits["train"].tasks]

    def save(self) -> None:
        self.schema.save(self.folder / "schema.yaml")
        manifest = dataclasses.asdict(dataclasses.replace(self, folder=None, schema=None))  # type: ignore[arg-type]
        del manifest["folder"], manifest["schema"]
        save_document(self.folder / MANIFEST, manifest)

    def copy_to(self, folder: Location) -> None:
        """Write a copy that does not depend on the cache."""
        splits = {}
        for name, split in self.splits.items():
            files = [(f"{name}/{number}.parquet", rows) for number, (_, rows) in enumerate(split.files)]
            for (source, _), (target, _) in zip(split.files, files, strict=True):
                (self.folder / source).copy_to(folder / target)
            splits[name] = dataclasses.replace(split, files=files)
        dataclasses.replace(self, folder=folder, splits=splits).save()

    def lanes(self, split: str, world: World, room: int) -> Lanes:
        columns = [*label_columns(len(self.labels)), "weight", *(FIELD + name for name in self.schema.fields)]
        return Lanes(self.folder, self.splits[split], columns, world, room)

    def weighted(self, schema: Schema) -> bool:
        """Whether a cut's tables must take weights. A missing id has weight 0, so that batches keep their shape."""
        may_lack = [
            name
            for name, spec in schema.fields.items()
            if spec.kind in ("multi", "time") or schema.table_of[name].ids == "given"
        ]
        gaps = (may_lack if split.gaps is None else split.gaps for split in self.splits.values())
        return schema.weighted or any(name in schema.fields for names in gaps for name in names)

    def click_rates(self, split: str) -> list[float]:
        """Each task's click rate in a split: weighted, and corrected for downsampling."""
        return [task.rate(self.negative_weights[split]) for task in self.splits[split].tasks]

    def expected(self, schema: Schema) -> dict[str, dict[str, float | None]]:
        """The shares of null and of unseen values that a model of this schema can expect in new rows."""
        shares = {name: self.profile[name] for name in schema.fields}
        return {
            name: {"null": profile.null_share, "unseen": _unseen_share(name, profile, self.schema, schema)}
            for name, profile in shares.items()
        }

    def summary(self) -> dict[str, Any]:
        """What a result says about its data."""
        rates = [
            {
                "positive_rate": {
                    name: split.tasks[task].positives / split.tasks[task].rows for name, split in self.splits.items()
                }
            }
            for task in range(len(self.labels))
        ]
        return {
            "split": self.split,
            "rows": {name: split.rows for name, split in self.splits.items()},
            **by_task(self.labels, rates),
            "fields": {name: dataclasses.asdict(profile) for name, profile in self.profile.items()},
        }


def _split(stored: dict[str, Any], label: str) -> EncodedSplit:
    if "tasks" in stored:
        tasks = [TaskTotals(**task) for task in stored.pop("tasks")]
        return EncodedSplit(**stored, tasks=tasks)
    # Format version 1 has one task.
    positives, weight, positive_weight = map(stored.pop, ("positives", "weight", "positive_weight"))
    task = TaskTotals(label, stored["rows"], positives, [weight - positive_weight, 0], [0, positive_weight])
    return EncodedSplit(**stored, tasks=[task])


def _unseen_share(name: str, profile: FieldProfile, whole: Schema, cut: Schema) -> float | None:
    """The share of a field's values that a cut's table has not seen.

    A shrunk table no longer knows its rarer values.
    """
    table = whole.table_of[name].name
    if profile.unseen_share is None or table not in whole.vocabularies:
        return None
    before, after = (schema.vocabularies[table].entries["count"].to_numpy().sum() for schema in (whole, cut))
    known = 1 - profile.unseen_share - profile.null_share
    return float(profile.unseen_share + known * (1 - after / before if before else 0))
