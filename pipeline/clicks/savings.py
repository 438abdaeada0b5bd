"""What a model takes to hold, feed, train and run."""

import statistics
from collections.abc import Sequence

from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.training.trial_store import Trial
from fieldcut.selection.sizes import padded_width
from fieldcut.selection.tables import embedding_bytes


def footprint(schema: Schema, dataset: Dataset, trials: Sequence[Trial]) -> dict[str, float]:
    """A model's sizes and speeds. Speeds are medians over the trials. Without trials there are only the sizes."""
    lookups = sum(dataset.profile[name].lookups for table in schema.all_tables for name in table.feature_names)
    pooled = sum(padded_width(table.embedding_dim) * len(table.feature_names) for table in schema.all_tables)
    bags = sum(len(table.feature_names) for table in schema.all_tables)
    sizes = {
        "fields": len(schema.fields),
        "embedding_bytes": embedding_bytes(schema.configs()),
        "lookups_per_row": lookups,
        # A training row's all-to-all payload: ids, their weights and bag lengths, then pooled floats there and back.
        "exchanged_bytes_per_row": lookups * (8 + 4 * schema.weighted) + 4 * bags + 2 * 4 * pooled,
        "read_bytes_per_row": sum(dataset.bytes_per_row.get(column, 0) for column in schema.columns),
    }
    if not trials:
        return sizes
    return sizes | {
        "optimizer_bytes": trials[0].record["optimizer_bytes"],
        "train_rows_per_second": statistics.median(trial.record["training"]["rows_per_second"] for trial in trials),
        "predict_rows_per_second": statistics.median(trial.record["predict_rows_per_second"] for trial in trials),
    }
