"""`fieldcut predict`: one score per raw row, in input order."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.compose import from_plain
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.jobs import PredictJob
from fieldcut.pipeline.cache import Cache
from fieldcut.pipeline.data.batches import jagged, scoring_rows
from fieldcut.pipeline.data.encode import Bags, encode_field
from fieldcut.pipeline.data.files import find_files
from fieldcut.pipeline.data.source import Source
from fieldcut.pipeline.data.values import Array, blaming, plain
from fieldcut.pipeline.report.console import progress, say
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.storage import Location
from fieldcut.pipeline.training.model_store import load_click_model
from fieldcut.pipeline.training.network import ClickNetwork

_MARK = b"fieldcut.model"


def run(job: PredictJob, world: World) -> None:
    model_dir, output = Location.of(job.model_dir), Location.of(job.output)
    output = output / "scores.parquet" if job.output.endswith("/") or output.is_folder() else output
    world.from_leader(lambda: _refuse_to_overwrite(output))
    if "score" in job.keep:
        raise FieldcutError("keep= names 'score', which is the name of the output column. Leave it out.")
    network, stored = load_click_model(model_dir, world)
    settings = from_plain(DataSettings, stored.manifest["reading"])
    files = [file for file in find_files(job.input, settings.pattern) if str(file.location) != str(output)]
    if not files:
        raise FieldcutError(f"{output} is both the input and the output. Choose another output=.")
    source = Source(files, settings, Cache(job.cache), world, scoring=True)
    source.require(network.schema.columns, "the model needs it")
    source.require(job.keep, "keep=")
    kept = [(name, plain(pa.nulls(0, source.types.get(name, pa.string()))).type) for name in job.keep]
    schema = pa.schema([*kept, ("score", pa.float64())], {_MARK: str(model_dir)})

    with ExitStack() as stack:
        if world.leads:
            writer = stack.enter_context(pq.ParquetWriter(stack.enter_context(output.writing()), schema))
        for rows in _chunks(source, list(dict.fromkeys([*network.schema.columns, *job.keep]))):
            scores = np.concatenate(world.gather(_score_share(network, rows, world)))
            if world.leads:
                writer.write_table(pa.table([*(_cast(name, rows, kind) for name, kind in kept), scores], schema=schema))
    say(f"Scored {source.rows:,} rows into {output}")


def _cast(name: str, rows: pa.Table, kind: pa.DataType) -> pa.Array:
    with blaming(name, "Give it one type in every file, or leave it out of keep=."):
        return plain(rows[name]).cast(kind)


def _chunks(source: Source, columns: list[str]) -> Iterator[pa.Table]:
    with progress("Scoring", len(source.units)) as advance:
        for unit in source.units:
            yield from (rows for _, rows in source.read(unit, columns))
            advance()


def _score_share(network: ClickNetwork, rows: pa.Table, world: World) -> Array:
    """Every rank takes the same number of steps, on its own slice of the rows."""
    schema, share = network.schema, -(-len(rows) // world.size)
    rows = rows.slice(min(world.rank * share, len(rows)), share)
    bags = {
        name: Bags.of(encode_field(name, schema, rows), schema.table_of[name].num_embeddings) for name in schema.fields
    }
    size, scores = scoring_rows(schema), []
    for first in range(0, share, size):
        start, stop = min(first, len(rows)), min(first + size, len(rows))
        features = jagged(bags, start, stop, min(size, share - first), schema.weighted, world.device)
        scores.append(network.predict(features, stop - start).cpu().numpy())
    return np.concatenate(scores)


def _refuse_to_overwrite(output: Location) -> None:
    """Only earlier scores may be replaced."""
    if not output.exists():
        return
    try:
        with output.open() as file:
            ours = _MARK in (pq.read_schema(file).metadata or {})
    except pa.ArrowInvalid:
        ours = False
    if not ours:
        raise FieldcutError(f"{output} exists and does not hold fieldcut scores. Choose another output=.")
