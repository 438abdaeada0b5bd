"""Columns of whole numbers as categories, as numbers and with both views. Usage: python -m benchmarks.views NAME...

A name is a shared data set, or `ids` for generated ids whose click rate drifts along them. Figures are validation AUC.
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import WORK, Bench, given_splits


def generated_ids(rows=60_000):
    random = np.random.default_rng(0)
    columns = {f"of{size}": (size * random.random(rows) ** 3).astype(int) for size in (20, 100, 3000)}
    logit = sum(random.normal(size=ids.max() + 1)[ids] + 1 - np.log1p(ids) / 3 for ids in columns.values())
    WORK.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns | {"label": random.logistic(size=rows) < logit}), WORK / "ids.parquet")
    return [f"data.path={WORK / 'ids.parquet'}", "data.valid_share=0.3"]


for name in sys.argv[1:]:
    data = generated_ids() if name == "ids" else given_splits(name)
    both = Bench(*data)
    fields = [field for field, table in both.dataset.schema.table_of.items() if table.knots]
    found = {
        kind: Bench(*data, *(f"data.fields.{field}.kind={kind}" for field in fields)).auc(split="valid")
        for kind in ("categorical", "numeric")
    }
    print(
        name,
        len(fields),
        "fields:",
        {key: round(auc, 4) for key, auc in (found | {"both": both.auc(split="valid")}).items()},
        flush=True,
    )
