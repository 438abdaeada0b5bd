"""Generated clicks with many fields, of which a known few matter."""

import numpy as np
import pyarrow as pa


def planted_rows(rows, fields, useful, seed, pair_ids=4):
    """The rows, and the sets of fields that can each be satisfied by one member.

    Among the `useful` signals, the first two, of `pair_ids` values, help only together, and the next two each have
    a copy. The other fields are noise, with from 2 to 20,000 values.
    """
    random = np.random.default_rng(seed)
    left, right = random.integers(pair_ids, size=(2, rows))
    columns, needed = [left, right], [[0], [1]]
    logit = np.where(left % 2 == right % 2, 0.6, -0.6) - 1
    for signal in range(useful - 2):
        size = int(random.integers(5, 200))
        values, effects = random.integers(size, size=rows), random.normal(size=size)
        logit += (effects / effects.std() * random.uniform(0.25, 0.6))[values]
        versions = [values, random.permutation(size)[values]][: 2 if signal < 2 else 1]
        needed.append(list(range(len(columns), len(columns) + len(versions))))
        columns += versions
    sizes = np.geomspace(2, 20_000, fields - len(columns)).astype(int)
    columns += [random.integers(size, size=rows, dtype=np.int32) for size in sizes]
    names = [f"id_{number}" for number in random.permutation(fields)]
    table = pa.table(
        {"label": random.logistic(size=rows) < logit}
        | dict(sorted(zip(names, columns, strict=True), key=lambda pair: pair[0]))
    )
    return table, [{names[index] for index in versions} for versions in needed]


def recovered(kept, needed):
    return len(kept) == len(needed) and all(versions & set(kept) for versions in needed)
