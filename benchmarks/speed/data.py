"""Generated Criteo-like clicks with a learnable label."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

WIDTH = 16


def table_sizes(fields, rows=1_000_000):
    """From a handful of ids to a quarter of all rows, as in Criteo."""
    sizes = np.geomspace(4, 250_000, fields)
    return (sizes * rows / sizes.sum()).astype(int).clip(4).tolist()


def draw(rows, sizes, seed):
    """Skewed ids per field, and labels that 39 or fewer of the fields decide."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(0)
    ids = [(size * random.random(rows) ** 4).astype(np.int32) for size in sizes]
    step = -(-len(sizes) // 39)
    logit = sum(effects.normal(0, 0.25, size)[column] for size, column in zip(sizes[::step], ids[::step], strict=True))
    return ids, (random.logistic(size=rows) < logit - logit.mean() - 1.3).astype(np.int8)


def write_splits(folder, rows, make):
    """`rows` training rows, and a tenth as many each to validate and test."""
    folder.mkdir(parents=True)
    for seed, (split, size) in enumerate({"train": rows, "valid": rows // 10, "test": rows // 10}.items(), 1):
        pq.write_table(pa.table(make(size, seed)), folder / f"{split}.parquet", row_group_size=2**17)
    return [f"data.{split}={folder}/{split}.parquet" for split in ("train", "valid", "test")]


def write_files(table, folder, files):
    folder.mkdir()
    for number, batch in enumerate(table.combine_chunks().to_batches(-(-len(table) // files))):
        pq.write_table(pa.table(batch), folder / f"{number}.parquet", row_group_size=2**17)


def write_ids(folder, rows, fields=39, files=1):
    """Ids that index the tables of `tables.json` as they are, so that every tool trains the same tables."""
    sizes = table_sizes(fields)

    def make(size, seed):
        ids, labels = draw(size, sizes, seed)
        return {"label": labels} | {f"f{number}": column for number, column in enumerate(ids)}

    keys = write_splits(folder, rows, make)
    if files > 1:
        whole = pq.read_table(path := folder / "train.parquet")
        path.unlink()
        write_files(whole, path, files)
    tables = [
        {"name": f"f{number}", "num_embeddings": size, "embedding_dim": WIDTH} for number, size in enumerate(sizes)
    ]
    (folder / "tables.json").write_text(json.dumps({"tables": tables}))
    return [*keys, f"tables={folder}/tables.json"]


def write_raw(folder, rows):
    """13 counts and 26 hashed strings."""
    sizes = table_sizes(39)

    def make(size, seed):
        ids, labels = draw(size, sizes, seed)
        columns = {"label": labels} | {f"I{number}": column**2 for number, column in enumerate(ids[:13])}
        for number, (column, count) in enumerate(zip(ids[13:], sizes[13:], strict=True)):
            columns[f"C{number}"] = pa.array([f"{value * 2654435761 % 2**32:08x}" for value in range(count)]).take(
                column
            )
        return columns

    return write_splits(folder, rows, make)


def write_mixed(path, rows, fields, files=1):
    """Text, whole numbers and floats in turn, with nulls, in one folder that fieldcut has to split."""
    ids, labels = draw(rows, table_sizes(fields, min(rows * 2, 500_000)), 7)
    columns = {"label": labels}
    for number, column in enumerate(ids):
        values = pa.array(column, mask=column % 17 == 16)
        forms = (pc.binary_join_element_wise("v", values.cast(pa.string()), "-"), values, pc.log1p(values))
        columns[f"field_{number}"] = forms[number % 3]
    write_files(pa.table(columns), path, files)
    return path
