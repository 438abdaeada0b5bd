"""From tables of scored rows, on any ranks, to the parts that a verdict is taken on."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.data.fields.times import day_names
from fieldcut.pipeline.data.sources.hashing import mix
from fieldcut.pipeline.data.sources.values import Array, as_text, plain
from fieldcut.pipeline.data.stream.pieces import SEGMENT
from fieldcut.pipeline.runtime.buckets import BUCKET_ROWS, Buckets, Spool, bucket_count
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.judging.scored import Categories, Parts, Scored

_FULL, _PRUNED = "full/", "pruned/"


def with_scores(rows: pa.Table, numbers: Array, full: Sequence[Array], pruned: Sequence[Array]) -> pa.Table:
    """A table of rows with both models' scores.

    `rows` have a label and a weight, and may have a group, a day and segments. `numbers` give their order.
    """
    scores = {
        f"{side}{seed}": each for side, seeds in ((_FULL, full), (_PRUNED, pruned)) for seed, each in enumerate(seeds)
    }
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | {"number": numbers} | scores)


def in_parts(
    chunks: Iterable[pa.Table], fold_rows: Sequence[int], whole_groups: bool, scratch: Path, world: World
) -> Parts:
    """Deal scored rows into parts that fit in memory.

    `chunks` are this rank's share of the rows, as `with_scores` gives them. They may have a `fold`.
    """

    def buckets_of(chunk: pa.Table) -> Array:
        if "group" in chunk.column_names:
            return mix(chunk["group"].to_numpy()) % np.uint64(bucket_count(sum(fold_rows)))
        return chunk["number"].to_numpy() // BUCKET_ROWS

    buckets, spool, form = (
        Buckets(((chunk, buckets_of(chunk)) for chunk in chunks), scratch, world),
        Spool(scratch),
        None,
    )
    for bucket in buckets.keys():  # noqa: SIM118
        part = _scored(pa.concat_tables(buckets.read(bucket)).sort_by("number"), whole_groups)
        spool.put(0, part)
        form = part.take(np.arange(0))
    return Parts(lambda: spool.get(0), next(filter(None, world.gather(form))), fold_rows, world.gather, world.add_up)


def _scored(rows: pa.Table, whole_groups: bool) -> Scored:
    names = rows.column_names
    full, pruned = ([rows[name].to_numpy() for name in names if name.startswith(side)] for side in (_FULL, _PRUNED))
    segments = {
        name.removeprefix(SEGMENT): as_text(rows[name]).fill_null("(null)").dictionary_encode()
        for name in names
        if name.startswith(SEGMENT)
    }
    days = plain(rows["day"]).dictionary_encode() if "day" in names else None
    return Scored(
        rows["label"].to_numpy(),
        rows["weight"].to_numpy(),
        full,
        pruned,
        rows["group"].to_numpy() if "group" in names else None,
        whole_groups,
        {name: Categories(each.dictionary.to_pylist(), each.indices.to_numpy()) for name, each in segments.items()},
        None if days is None else Categories(day_names(days.dictionary.to_numpy()).tolist(), days.indices.to_numpy()),
        rows["fold"].to_numpy() if "fold" in names else None,
    )
