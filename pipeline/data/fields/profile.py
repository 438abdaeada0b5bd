"""A look at every field before training: its size, its gaps, and signs that it should not be there."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.data.fields.encode import Bags, encode_field, id_values
from fieldcut.pipeline.data.fields.labels import MISSING, read_labels
from fieldcut.pipeline.data.fields.leaks import LEAK_AUC
from fieldcut.pipeline.data.fields.schema import Schema, Table
from fieldcut.pipeline.data.fields.vocabulary import NULL_ID
from fieldcut.pipeline.data.sources.values import Array, as_numbers, as_text
from fieldcut.pipeline.runtime.threads import threaded
from fieldcut.selection.judging.metrics import Estimate, auc

_LEAK = "gives away the label"
_MIN_ROWS_PER_CLASS = 10


@dataclass
class FieldProfile:
    """What was measured of one field.

    `distinct` is exact for a field with a vocabulary of its own. All else is measured on the samples.
    """

    kind: str
    distinct: int | None
    null_share: float
    unseen_share: float | None
    lookups: float
    auc_alone: float | None
    worth_alone: float
    flags: list[str] = field(default_factory=list)

    @property
    def leak(self) -> str | None:
        return next((flag for flag in self.flags if flag.startswith(_LEAK)), None)

    @property
    def idle(self) -> str | None:
        """Why the field can tell nothing about any row, if that is so."""
        return (
            "constant"
            if "constant" in self.flags
            else "row id"
            if "row id" in self.flags and not self.null_share
            else None
        )

    def flag_leak(self, reason: str, has_knots: bool) -> None:
        """Mark the field as a leak. Ids that later rows do not have cannot leak into them."""
        if not self.leak and (has_knots or (self.unseen_share or 0) < 0.9):
            self.flags.append(f"{_LEAK} ({reason})")


def profile_fields(
    schema: Schema, samples: Mapping[str, pa.Table], distinct_in_table: Mapping[str, int], settings: DataSettings
) -> dict[str, FieldProfile]:
    labels = {split: read_labels(rows, settings) for split, rows in samples.items()}

    def measure(name: str) -> tuple[FieldProfile, bytes]:
        spec, table, train = schema.fields[name], schema.table_of[name], samples["train"]
        bags = {
            split: Bags.of(encode_field(name, schema, rows), table.num_embeddings) for split, rows in samples.items()
        }
        values = _values(name, schema, train)
        in_sample = None if values is None else pc.count_distinct(values).as_py()
        distinct = distinct_in_table.get(table.name, in_sample) if len(table.feature_names) == 1 else in_sample
        new, alone = unseen(bags["valid"], table), _best_alone(bags, labels)
        profile = FieldProfile(
            kind=spec.kind,
            distinct=distinct,
            null_share=null_share(bags["train"], name, schema),
            unseen_share=float(new.mean()) if table.ids == "vocabulary" and len(new) else None,
            lookups=len(bags["train"].ids) / len(train),
            auc_alone=alone.value if alone else None,
            worth_alone=_worth(alone, np.mean(labels["valid"][:, 0] == 1)),
        )
        if distinct is not None and distinct + (profile.null_share > 0) <= 1:
            profile.flags.append("constant")
        elif (
            (spec.kind == "categorical" or (table.knots and not profile.worth_alone))
            and (in_sample or 0) > 0.98 * len(train)
            and table.ids != "given"
            and (profile.unseen_share is None or profile.unseen_share > 0.98)
        ):
            profile.flags.append("row id")
        return profile, _pattern(bags["train"], values)

    profiles = {}
    first_with: dict[bytes, str] = {}
    for name, (profile, pattern) in zip(schema.fields, threaded(measure, schema.fields), strict=True):
        profiles[name] = profile
        if not profile.flags and (original := first_with.setdefault(pattern, name)) != name:
            profile.flags.append(f"copy of {original}")
        if (profile.auc_alone or 0) >= LEAK_AUC:
            profile.flags.append(f"{_LEAK} (AUC {profile.auc_alone:.3f} alone)")
    return profiles


def _values(name: str, schema: Schema, rows: pa.Table) -> pa.Array | None:
    spec = schema.fields[name]
    if spec.kind == "vector":
        return None
    values = id_values(name, spec, rows)
    return pa.array(as_numbers(values), from_pandas=True) if spec.kind == "numeric" else as_text(values)


def null_share(bags: Bags, name: str, schema: Schema) -> float:
    """The share of rows that look up nothing but the row for null."""
    real = np.ones(len(bags.ids), bool)
    if schema.table_of[name].ids != "given" and schema.fields[name].kind != "vector":
        real = (bags.ids != NULL_ID) & (bags.weights != 0 if schema.blends(name) else True)
    return float(np.mean(np.diff(np.r_[0, np.cumsum(real)][bags.offsets]) == 0))


def unseen(bags: Bags, table: Table) -> Array:
    """For each id that was looked up in a vocabulary, whether it was not there."""
    return (bags.ids[1::2] if table.knots else bags.ids) == table.unseen_id


def _pattern(bags: Bags, values: pa.Array | None) -> bytes:
    """A hash that is equal for two fields that hold the same values, even under other names."""
    renamed = b"" if values is None else values.dictionary_encode(null_encoding="encode").indices.to_numpy().tobytes()
    weights = b"" if bags.weights is None else bags.weights.tobytes()
    return hashlib.sha256(renamed + weights + bags.offsets.tobytes()).digest()


def _best_alone(bags: Mapping[str, Bags], labels: Mapping[str, Array]) -> Estimate | None:
    """The field's AUC alone, for the task that it tells most about."""
    of_tasks = (_auc_alone(bags, *own) for own in zip(labels["train"].T, labels["valid"].T, strict=True))
    return max(filter(None, of_tasks), key=lambda alone: alone.value, default=None)


def _auc_alone(bags: Mapping[str, Bags], train_labels: Array, valid_labels: Array) -> Estimate | None:
    """Validation AUC of predicting from this field's training click rates and nothing else."""
    train, valid = bags["train"], bags["valid"]
    trained, judged = train_labels != MISSING, valid_labels != MISSING
    if np.bincount(valid_labels[judged], minlength=2).min() < _MIN_ROWS_PER_CLASS or not trained.any():
        return None
    _, slots = np.unique(np.r_[train.ids, valid.ids], return_inverse=True)
    train_slots, valid_slots = np.split(slots, [len(train.ids)])
    train_weights, valid_weights = (np.ones(len(b.ids)) if b.weights is None else b.weights for b in (train, valid))
    train_weights = train_weights * trained[train.row_of_id]
    surprise = (train_labels - train_labels[trained].mean())[train.row_of_id]
    size = slots.max(initial=0) + 1
    lift = np.bincount(train_slots, train_weights * surprise, size) / (
        np.bincount(train_slots, np.abs(train_weights), size) + 1
    )
    scores = np.bincount(valid.row_of_id, lift[valid_slots] * valid_weights, len(valid_labels))[judged]
    return auc(valid_labels[judged], scores, np.ones(len(scores)))


def _worth(alone: Estimate | None, click_rate: float) -> float:
    """About the log loss that a predictor with this AUC saves, if its scores are normal; 0 if it may be chance."""
    if alone is None or alone.value - 0.5 < 3 * np.linalg.norm(alone.influence):
        return 0.0
    return float(click_rate * (1 - click_rate) * NormalDist().inv_cdf(min(alone.value, LEAK_AUC)) ** 2)
