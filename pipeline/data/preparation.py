"""From the user's settings to a prepared data set, through the cache."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import SPLITS, DataSettings, FieldSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.dataset import MANIFEST, Dataset
from fieldcut.pipeline.data.demo import demo_settings
from fieldcut.pipeline.data.fields.fit import check_sizes, outline_schema, with_vocabularies
from fieldcut.pipeline.data.fields.infer import infer_field
from fieldcut.pipeline.data.fields.labels import negative_weight, read_labels
from fieldcut.pipeline.data.fields.profile import profile_fields
from fieldcut.pipeline.data.fields.schema import MAX_FIELDS, Schema
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.splits.sample import draw_samples
from fieldcut.pipeline.data.splits.split import Task, plan_tasks
from fieldcut.pipeline.data.stream.pieces import SEGMENT, EncodedSplit, encode_splits, raw_columns
from fieldcut.pipeline.runtime.world import World

_READING = ("label", "positive", "threshold", "pattern", "text", "joins")


def prepare(
    settings: DataSettings, tables: str | None, cache: Cache, world: World, grow: Schema | None = None
) -> Dataset:
    """`tables` names a fitted schema, whose encoders are then frozen, or a team's own table config.

    Or the encoders of `grow` are kept, and its vocabularies gain the new values.
    """
    given = Schema.load(Location.of(tables)) if tables else grow
    if not settings.locations():
        settings = world.from_leader(lambda: demo_settings(settings, cache))
    if settings.path and (Location.of(settings.path) / MANIFEST).exists():
        return _open_prepared(settings, given)
    locations = settings.locations()
    files = world.from_leader(lambda: {name: find_files(text, settings.pattern) for name, text in locations.items()})
    sources = {name: Source(found, settings, cache, world) for name, found in files.items()}
    for split in ("valid", "test"):
        if shared := _shared_files(sources, "train", split):
            raise FieldcutError(f"{min(shared)} is in both data.train and data.{split}. Hold it out of training.")
    entry = cache.entry(
        "datasets",
        {name: ([file.identity for file in files[name]], source.side_identities) for name, source in sources.items()},
        dataclasses.replace(settings, **dict.fromkeys(locations)),  # type: ignore[arg-type]
        given and (given.fingerprint, bool(grow)),
    )
    if not world.from_leader(entry.exists):
        with cache.scratch() as scratch:
            dataset = _build(
                entry, sources, settings, given, bool(grow), world.from_leader(lambda: scratch), cache, world
            )
            world.from_leader(lambda: _store(dataset, entry, cache))
    return Dataset.load(Location.of(entry))


def _store(dataset: Dataset, entry: Path, cache: Cache) -> None:
    with cache.building(entry) as folder:
        dataclasses.replace(dataset, folder=Location.of(folder)).save()


def _open_prepared(settings: DataSettings, given: Schema | None) -> Dataset:
    from fieldcut.selection.tables import Cut

    if settings != DataSettings(path=settings.path):
        raise FieldcutError("data.path holds prepared data. Give the other data keys to `fieldcut prepare` instead.")
    dataset = Dataset.load(Location.of(str(settings.path)))
    if given is None:
        return dataset
    cut = Cut(
        tuple(given.fields),
        *({t.name: getattr(t, size) for t in given.tables} for size in ("num_embeddings", "embedding_dim")),
    )
    if dataset.schema.cut(cut).fingerprint != given.fingerprint:
        raise FieldcutError("The prepared data was not encoded for these tables. Use the raw data with tables=.")
    return dataclasses.replace(dataset, schema=given, profile={name: dataset.profile[name] for name in given.fields})


def _shared_files(sources: Mapping[str, Source], *splits: str) -> set[str]:
    if "path" in sources:
        return set()
    return set.intersection(*({str(part.file.location) for part in sources[split].parts} for split in splits))


def _build(
    entry: Path,
    sources: Mapping[str, Source],
    settings: DataSettings,
    given: Schema | None,
    grow: bool,
    scratch: Path,
    cache: Cache,
    world: World,
) -> Dataset:
    training = next(iter(sources.values()))
    frozen = given if given and given.fields else None
    columns = list(frozen.fields) if frozen else _field_columns(training, settings, given)
    needed = [*columns, *filter(None, (settings.of(name).weights for name in columns))]
    needed = frozen.columns if frozen else needed
    roles = [name for name in (settings.weight, settings.group, *settings.segments) if name]
    for name, source in sources.items():
        if not source.rows:
            raise FieldcutError(f"data.{name} holds no rows. Check the path.")
        source.require([settings.label], "data.label")
        source.require(roles, "data.weight, data.group or data.segments")
        source.require(needed, "a field")
    tasks = plan_tasks(sources, settings, world)
    samples = draw_samples(tasks, list(dict.fromkeys([settings.label, *needed])), settings, world)
    for split in ("train", "valid"):
        if split not in samples:
            raise _too_few(split, "no rows")
    outline, described = (
        (frozen, {}) if frozen else _outline(columns, samples["train"], tasks[0], training, settings, given)
    )
    check_sizes(outline)
    schema, distinct = (
        with_vocabularies(outline, tasks, settings, scratch, world) if grow or not frozen else (outline, {})
    )
    profile = profile_fields(schema, samples, distinct, settings)
    del samples
    splits = encode_splits(tasks, schema, sum(field.lookups for field in profile.values()), settings, cache, world)
    _check_classes(splits, settings)
    return Dataset(
        folder=Location.of(entry),
        schema=schema,
        key=entry.name,
        split=tasks[0].rule.describe(),
        splits=splits,
        negative_weights={split: negative_weight(settings, split) for split in SPLITS},
        test_reused=bool(_shared_files(sources, "valid", "test")),
        extras=_extras(tasks, settings),
        profile=profile,
        inferred={name: {k: v for k, v in vars(spec).items() if v} for name, spec in described.items()},
        reading=_reading(settings, schema),
        bytes_per_row=_bytes_per_row(training),
    )


def _outline(
    columns: Sequence[str], sample: pa.Table, task: Task, source: Source, settings: DataSettings, own: Schema | None
) -> tuple[Schema, dict[str, FieldSettings]]:
    """The schema without its vocabularies, and what was inferred about each column."""
    if (clock := task.rule.clock) and not clock.form and not settings.of(clock.column).kind:
        # Later rows have later numbers, which training never saw.
        columns = [name for name in columns if name != clock.column]
    inferred = _infer(columns, sample, source, settings, own)
    fields = {name: spec for name, spec in inferred.items() if spec.kind != "ignore"}
    if not fields:
        raise FieldcutError("No column can be a field. Check the file, and data.fields.")
    outline = outline_schema(fields, sample, settings, own)
    used = set(raw_columns(outline, settings))
    return outline, {name: FieldSettings("ignore") for name in source.types if name not in used} | inferred


def _field_columns(source: Source, settings: DataSettings, own: Schema | None) -> list[str]:
    for name, spec in settings.fields.items():
        if name not in source.types and not spec.optional:
            source.require([name], "data.fields")
        if name in (settings.label, settings.weight) and spec.kind not in (None, "ignore"):
            raise FieldcutError(f"'{name}' is the label or the row weight, so it cannot be a field.")
    reserved = {settings.label, settings.weight, *(spec.weights for spec in settings.fields.values())}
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


def _infer(
    columns: Sequence[str], sample: pa.Table, source: Source, settings: DataSettings, own: Schema | None
) -> dict[str, FieldSettings]:
    labels = read_labels(sample, settings)
    id_columns = {spec.table for spec in settings.fields.values()} | set(own.table_of if own else ())
    inferred = {}
    for name in columns:
        given = settings.of(name)
        # Samples of parts whose types differ are joined as text.
        untyped = name in source.untyped or len({part.types.get(name) for part in source.parts} - {None, pa.null()}) > 1
        inferred[name] = spec = infer_field(name, sample[name], labels, untyped, given)
        holds_ids = name in id_columns or name == settings.group or given.table or given.buckets
        if holds_ids and not given.kind and spec.kind in ("numeric", "time"):
            inferred[name] = dataclasses.replace(spec, kind="categorical", format=None)
    return inferred


def _too_few(split: str, what: str) -> FieldcutError:
    return FieldcutError(
        f"The {split} split has {what}. Check data.label, data.positive and data.threshold, or use more rows."
    )


def _check_classes(splits: Mapping[str, EncodedSplit], settings: DataSettings) -> None:
    for name, split in splits.items():
        if not split.weight:
            raise _too_few(name, "no rows" if not split.rows else "no row with a weight above 0")
        if name != "test" and split.positive_weight in (0, split.weight):
            raise _too_few(
                name, f"only {'positive' if split.positive_weight else 'negative'} '{settings.label}' labels"
            )


def _extras(tasks: Sequence[Task], settings: DataSettings) -> list[str]:
    clock = tasks[0].rule.clock
    extras = {"group": settings.group, "day": clock and clock.form}
    return [name for name, present in extras.items() if present] + [SEGMENT + name for name in settings.segments]


def _reading(settings: DataSettings, schema: Schema) -> dict[str, object]:
    plain = dataclasses.asdict(settings)
    optional = {name: {"optional": True} for name in schema.columns if settings.of(name).optional}
    return {key: plain[key] for key in _READING} | {"fields": optional}


def _bytes_per_row(source: Source) -> dict[str, float]:
    stored: Counter[str] = Counter()
    for part in source.parts:
        stored.update(part.column_bytes)
    return {name: size / source.rows for name, size in stored.items()}
