"""Decide which columns are fields, and of what kind."""

import dataclasses
from collections.abc import Mapping, Sequence

import pyarrow as pa

from fieldcut import FieldcutError, Problems
from fieldcut.configs.data_settings import DataSettings, FieldSettings
from fieldcut.pipeline.data.fields.fit import fit_field, outline_schema
from fieldcut.pipeline.data.fields.infer import infer_field, strays_in
from fieldcut.pipeline.data.fields.labels import read_labels
from fieldcut.pipeline.data.fields.schema import MAX_FIELDS, Schema
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import family, plain
from fieldcut.pipeline.data.splits.split import Task
from fieldcut.pipeline.runtime.world import World


def field_columns(source: Source, settings: DataSettings, own: Schema | None) -> list[str]:
    source.require([name for name in settings.fields if name not in source.types], "data.fields")
    for name, spec in settings.fields.items():
        if name in (*settings.labels, settings.weight) and spec.kind not in (None, "ignore"):
            raise FieldcutError(f"'{name}' is the label or the row weight, so it cannot be a field.")
    reserved = {
        *settings.labels,
        settings.weight,
        *(s.weights for name, s in settings.fields.items() if s.weights != name),
    }
    # In the order of the tables, which spares TorchRec from permuting every batch.
    offered = (
        [*(name for table in own.tables for name in table.feature_names), *settings.fields] if own else source.types
    )
    columns = [name for name in dict.fromkeys(offered) if name not in reserved and settings.of(name).kind != "ignore"]
    if own and (left_out := own.table_of.keys() - set(columns)):
        raise FieldcutError(f"'{min(left_out)}' has a table but cannot be a field. Remove it from the table config.")
    if len(columns) > MAX_FIELDS:
        raise FieldcutError(
            f"There are {len(columns):,} fields, past the limit of {MAX_FIELDS:,} from '{columns[MAX_FIELDS]}' on. "
            "Leave some out with data.fields.NAME.kind=ignore."
        )
    return columns


def outline_fields(
    columns: Sequence[str],
    sample: pa.Table,
    tasks: Sequence[Task],
    own: Schema | None,
    settled: Mapping[str, FieldSettings],
    world: World,
) -> tuple[Schema, dict[str, FieldSettings]]:
    """The schema without its vocabularies, and each column's settings. Those in `settled` are not inferred again."""
    source, settings, problems = tasks[0].source, tasks[0].source.settings, Problems()
    own_tables = own.table_of if own else {}
    id_columns = {settings.group, *own_tables, *(spec.table for spec in settings.fields.values())}
    inferred: dict[str, FieldSettings] = {}

    def infer(name: str, strays: Sequence[str] = ()) -> None:
        given, clock = settings.of(name), tasks[0].rule.clock
        # The training rows alone may not settle the order of day and month.
        if clock and clock.column == name and given.kind in (None, "time"):
            given = dataclasses.replace(given, format=clock.form)
        with problems.collecting():
            spec = settled.get(name) or infer_field(name, plain(sample[name]), name in source.untyped, given, strays)
            if (
                (name in id_columns or given.table or given.buckets)
                and not given.kind
                and (spec.both or spec.kind in ("numeric", "time"))
            ):
                spec = infer_field(name, plain(sample[name]), False, dataclasses.replace(given, kind="categorical"))
            inferred[name] = spec

    for name in columns:
        infer(name)
    guessed = {
        name: spec for name, spec in inferred.items() if spec.kind in ("numeric", "time") and not settings.of(name).kind
    }
    for name, words in _strays(guessed, tasks, world).items():
        infer(name, words)
    fields = {}
    for name in (name for name, spec in inferred.items() if spec.kind != "ignore"):
        with problems.collecting():
            fields[name] = fit_field(name, inferred[name], plain(sample[name]), settings.knots, own_tables.get(name))
    with problems.collecting():
        read_labels(sample, settings)
    problems.report()
    if not fields:
        raise FieldcutError("No column can be a field. Check the file, and data.fields.")
    return outline_schema(fields, inferred, settings.width, own), inferred


def _strays(guessed: Mapping[str, FieldSettings], tasks: Sequence[Task], world: World) -> dict[str, list[str]]:
    """The words in any row of the columns of text whose sample holds numbers or times."""

    def search(task: Task) -> list[tuple[str, str]]:
        names = [name for name in guessed if family(task.unit.part.types.get(name, pa.string())) == "string"]
        chunks = task.read(names, task.splits) if names else ()
        return [(name, word) for *_, rows in chunks for name in names for word in strays_in(rows[name], guessed[name])]

    found = sorted({pair for pairs in world.map(search, tasks) for pair in pairs})
    return {name: [word for column, word in found if column == name] for name, _ in found}
