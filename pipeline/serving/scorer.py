"""Click probabilities for raw rows."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError, Problems
from fieldcut.configs.checks import closest, suggest
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.network import load_click_model
from fieldcut.pipeline.data.fields.encode import Bags, encode_field
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.frames import as_table
from fieldcut.pipeline.data.sources.values import Array, python_column
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.serving.features import jagged
from fieldcut.pipeline.serving.quantised import load_quantised
from fieldcut.pipeline.training.model_store import StoredModel

# Up to here, handing columns to threads takes longer than encoding them.
_FEW_ROWS = 4096


def encode_rows(rows: pa.Table, schema: Schema) -> dict[str, Bags]:
    encoded = Problems.each(
        lambda name: encode_field(name, schema, rows), schema.fields, threaded if len(rows) > _FEW_ROWS else map
    )
    return {name: Bags.of(column, schema.table_of[name].num_embeddings) for name, column in encoded.items()}


class Scorer:
    """A `model/` folder, or its int8 export, in this process. It needs no process group.

    A model of the user's own class loads only if `allow_model` names that class.
    """

    def __init__(
        self, folder: str | Path, device: str = "cpu", allow_model: str | None = None, world: World | None = None
    ) -> None:
        self.stored = StoredModel.open(Location.of(folder), "train")
        world = world or World.alone(device)
        load = load_quantised if self.stored.manifest.get("quantised") else load_click_model
        self.network = load(self.stored, world, allow_model)
        self.schema, self.id = self.network.schema, self.stored.manifest["id"]
        self.labels = DataSettings(label=self.stored.manifest["reading"]["label"]).labels

    @property
    def columns(self) -> list[str]:
        """The raw columns that the model reads."""
        return self.schema.columns

    def score(self, rows: Any) -> Array:
        """One probability per row of a table or frame, or per dict. With several `labels`, [rows, labels]."""
        table = self._table(rows)
        batches = self.batches(self.encode(table), len(table))
        scores = np.concatenate([np.empty((0, len(self.labels))), *map(self.score_batch, batches)])
        return scores if self.labels[1:] else scores[:, 0]

    def encode(self, rows: pa.Table) -> dict[str, Bags]:
        return encode_rows(rows, self.schema)

    def batches(self, bags: Mapping[str, Bags], rows: int) -> Iterator[tuple[Mapping[str, Bags], int, int]]:
        size = self.network.scoring_rows
        return ((bags, start, min(start + size, rows)) for start in range(0, rows, size))

    def score_batch(self, batch: tuple[Mapping[str, Bags], int, int]) -> Array:
        (bags, start, stop), world = batch, self.network.world
        capacity = self.network.scoring_rows if world.size > 1 else stop - start
        features = jagged(bags, start, stop, capacity, self.schema.weighted, world.device)
        return self.network.predict(features, stop - start).cpu().numpy()

    def _table(self, rows: Any) -> pa.Table:
        if isinstance(rows, Sequence):
            self._check_keys({frozenset(row) for row in rows})
            given = {key for row in rows for key in row}
            columns = {
                name: python_column([row.get(name) for row in rows]) for name in given.intersection(self.columns)
            }
        else:
            rows = as_table(rows)
            columns = {name: rows[name] for name in rows.column_names}
            given = set(columns)
        for name in self.columns:
            if name not in given and len(rows) and name not in self.stored.manifest["reading"]["fields"]:
                raise FieldcutError(f"The rows have no column '{name}', which the model needs. {suggest(name, given)}")
        return pa.table({name: columns.get(name, pa.nulls(len(rows))) for name in self.columns})

    def _check_keys(self, key_sets: set[frozenset[str]]) -> None:
        """A dict may leave out a null. But a key that never stands beside the column that it resembles is a mistake."""
        needed = set(self.columns)
        for keys in key_sets:
            for name in sorted(needed - keys):
                beside = {key for others in key_sets if name in others for key in others}
                strange = [str(key) for key in keys - needed - beside]
                if strange and (not keys & needed or (beside and closest(name, strange))):
                    raise FieldcutError(
                        f"A row has no column '{name}', which the model needs. {suggest(name, strange)}"
                    )
