"""Click probabilities for raw rows."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fieldcut import FieldcutError, Problems
from fieldcut.configs.checks import closest, suggest
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.clicks.network import load_click_model
from fieldcut.pipeline.data.fields.encode import Bags, encode_field
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.frames import as_table
from fieldcut.pipeline.data.sources.values import Array, python_column, without_views
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.serving.features import jagged
from fieldcut.pipeline.serving.quantised import load_quantised
from fieldcut.pipeline.serving.requests import Columns, RequestEncoder, request_columns
from fieldcut.pipeline.training.model_store import StoredModel

# Up to here, handing columns to threads takes longer than encoding them.
_FEW_ROWS, _REQUEST_ROWS = 4096, 2048


def encode_rows(rows: pa.Table, schema: Schema) -> dict[str, Bags]:
    encoded = Problems.each(
        lambda name: encode_field(name, schema, rows), schema.fields, threaded if len(rows) > _FEW_ROWS else map
    )
    return {name: Bags.of(column, schema.table_of[name].num_embeddings) for name, column in encoded.items()}


class Scorer:
    """A `model/` folder, or its int8 export, in this process. It needs no process group.

    Several threads may score at once. A model of the user's own class loads only if `allow_model` names that class.
    """

    def __init__(
        self,
        folder: str | Path | StoredModel,
        device: str = "cpu",
        allow_model: str | None = None,
        world: World | None = None,
    ) -> None:
        self.stored = StoredModel.open(folder, "train")
        world = world or World.alone(device)
        load = load_quantised if self.stored.manifest.get("quantised") else load_click_model
        self.network = load(self.stored, world, allow_model)
        self.network.set_training(False)
        self.schema, self.id = self.network.schema, self.stored.manifest["id"]
        self.labels = DataSettings(label=self.stored.manifest["reading"]["label"]).labels

    @property
    def columns(self) -> list[str]:
        """The raw columns that the model reads."""
        return self.schema.columns

    def score(self, rows: Any) -> Array:
        """One probability per row of a table or frame, or per dict. With several `labels`, [rows, labels]."""
        rows = rows if isinstance(rows, Sequence | pa.Table) else as_table(rows)
        if 0 < len(rows) <= _REQUEST_ROWS and self.network.world.size == 1:
            is_table = isinstance(rows, pa.Table)
            columns = request_columns(self._table(rows), self.schema) if is_table else self._columns_of(rows)
            with torch.inference_mode():
                scores = self.network.predict(self._requests(columns, len(rows)), len(rows)).cpu().numpy()
        else:
            batches = self.batches(self.encode(without_views(self._table(rows))), len(rows))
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

    @functools.cached_property
    def _requests(self) -> RequestEncoder:
        return RequestEncoder(self.schema, self.network.world.device)

    def _columns_of(self, rows: Sequence[Mapping[str, Any]]) -> Columns:
        names = self.columns
        try:
            # With one name, the getter would give no tuple.
            columns = zip(*map(operator.itemgetter(*names, names[0]), rows), strict=True)
            return dict(zip(names, columns if rows else [()] * len(names), strict=False))
        except KeyError:
            self._check_keys({frozenset(row) for row in rows})
            self._require({key for row in rows for key in row})
            return {name: [row.get(name) for row in rows] for name in names}

    def _table(self, rows: pa.Table | Sequence[Mapping[str, Any]]) -> pa.Table:
        if isinstance(rows, Sequence):
            return pa.table({name: python_column(own) for name, own in self._columns_of(rows).items()})
        given = rows.column_names
        self._require(given if len(rows) else self.columns)
        for name in set(self.columns).difference(given):
            rows = rows.append_column(name, pa.nulls(len(rows)))
        return rows.select(self.columns)

    def _require(self, given: Collection[str]) -> None:
        for name in sorted(set(self.columns).difference(given)):
            if name not in self.stored.manifest["reading"]["fields"]:
                raise FieldcutError(f"The rows have no column '{name}', which the model needs. {suggest(name, given)}")

    def _check_keys(self, key_sets: set[frozenset[str]]) -> None:
        """Refuse misspelled keys.

        A dict may leave out a null. But a key that never stands beside the column that it resembles is a mistake.
        """
        needed = set(self.columns)
        for keys in key_sets:
            for name in sorted(needed - keys):
                beside = {key for others in key_sets if name in others for key in others}
                strange = [str(key) for key in keys - needed - beside]
                if strange and (not keys & needed or (beside and closest(name, strange))):
                    raise FieldcutError(
                        f"A row has no column '{name}', which the model needs. {suggest(name, strange)}"
                    )
