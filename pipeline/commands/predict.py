"""`fieldcut predict`: one score per raw row and task, in input order."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError
from fieldcut.configs.jobs import PredictJob
from fieldcut.pipeline.base.console import progress, say
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.commands.common import input_files, open_rows
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.source import Source, Unit
from fieldcut.pipeline.data.sources.values import Array, BadValue, as_text, blaming, family, plain
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.serving import drift
from fieldcut.pipeline.serving.output import MODEL_KEY, Output, OutputPart, beside
from fieldcut.pipeline.serving.placing import in_step, scoring_world
from fieldcut.pipeline.serving.scorer import Scorer
from fieldcut.pipeline.training.model_store import StoredModel


def run(job: PredictJob, world: World) -> None:
    stored = StoredModel.open(job.model_dir, "train")
    files = beside(input_files(job.input, stored), job.output)
    source = open_rows(files, stored, job, world)
    labels = source.settings.labels
    scores = [f"score_{label}" for label in labels] if labels[1:] else ["score"]
    for name in set(scores).intersection(job.keep):
        raise FieldcutError(f"keep= names '{name}', which is the name of an output column. Leave it out.")
    source.require(job.keep, "keep=")
    scorer = Scorer(stored, allow_model=job.allow_model, world=scoring_world(stored.schema, world, job.sharded))
    partitions = [_folder(unit.part.file) for unit in source.units]
    # A partition that has no rows any more gets an empty part, in place of its old scores.
    emptied = {_folder(file): file for file in source.empty if _folder(file) not in partitions}
    partitions += emptied
    # A reader takes a partition's column from the folder's name, and would find it twice.
    keep = [
        name for name in dict.fromkeys(job.keep) if not any(f"/{quote(name)}=" in f"/{each}" for each in partitions)
    ]
    kept = [(name, _kept_type(source, name)) for name in keep]
    schema = pa.schema([*kept, *((name, pa.float64()) for name in scores)], {MODEL_KEY: scorer.id})
    shared = digest(scorer.id, schema, source.side_identities)
    parts = [OutputPart(_folder(u.part.file), u.files, (shared, u.row_groups)) for u in source.units]
    parts += [OutputPart(folder, [file], shared) for folder, file in emptied.items()]
    output = Output("predict", job.input, job.output, parts, schema, world)

    with output.claimed() as missing:
        if len(missing) < len(partitions):
            say(f"Kept {len(partitions) - len(missing):,} finished parts of {len(partitions):,}")
        with progress("Scoring", len(world.share(missing))) as advance:
            work = _score_parts(scorer, source, output, schema, list(world.share(missing)), advance)
            nothing = scorer.encode(pa.table({name: pa.nulls(0) for name in scorer.columns}))
            for _ in in_step(work, scorer.network.world, lambda: scorer.score_batch((nothing, 0, 0))):
                pass
        notes = output.notes()
        if (scored := sum(note["rows"] for note in notes if note)) != source.rows:
            raise FieldcutError(
                f"The input has {source.rows:,} rows, but {scored:,} were scored. Choose another output=."
            )
        jumps = drift.jumps(notes, stored.manifest["expected"])
        output.publish({"model": scorer.id, "rows": source.rows, "drift": jumps})
    for jump in jumps:
        say("Warning: {found:.0%} of '{field}' is {kind}, against {expected:.0%} in training.".format(**jump), "yellow")
    say(f"Scored {source.rows:,} rows with model {scorer.id} into {output.location}")


def _score_parts(
    scorer: Scorer, source: Source, output: Output, schema: pa.Schema, numbers: list[int], advance: Any
) -> Iterator[None]:
    """Yields before each lookup."""
    kept = list(schema)[: -len(scorer.labels)]
    columns = list(dict.fromkeys([*scorer.columns, *(column.name for column in kept)]))
    for number in numbers:
        counts: Counter[str] = Counter()
        with output.part(number, counts) as writer:
            for rows in _chunks(source, source.units[number : number + 1], columns):
                bags, scores = scorer.encode(rows), list[Array]()
                counts.update(drift.count(bags, len(rows), scorer.schema))
                for batch in scorer.batches(bags, len(rows)):
                    yield
                    scores.append(scorer.score_batch(batch))
                passed = [_cast(rows, column) for column in kept]
                writer.write_table(pa.table([*passed, *np.concatenate(scores).T], schema=schema))
        advance()


def _chunks(source: Source, units: list[Unit], columns: list[str]) -> Iterator[pa.Table]:
    return (rows for unit in units for _, rows in source.read(unit, columns))


def _kept_type(source: Source, name: str) -> pa.DataType:
    """One that holds the values of every Parquet file; or else text."""
    kinds = {
        plain(pa.nulls(0, part.types[name])).type for part in source.parts if name in part.types and not part.is_text
    }
    if len({family(kind) for kind in kinds} - {"null"}) == 1:
        with suppress(pa.ArrowException):
            return pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive")[0].type
    return pa.string()


def _cast(rows: pa.Table, column: pa.Field) -> pa.Array:
    with blaming(column.name, "Give it one type in every file, or leave it out of keep=."):
        values = plain(rows[column.name])
        kept = values.cast(column.type)
        if (
            family(values.type) == "string"
            and family(column.type) == "number"
            and pc.not_equal(as_text(kept), as_text(values)).true_count
        ):
            raise BadValue(f"it is {column.type} in one file, which cannot hold the text of another as it stands")
        return kept


def _folder(file: InputFile) -> str:
    return "".join(f"{name}/" for name in file.folder.split("/") if "=" in name)
