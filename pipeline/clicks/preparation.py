"""From the user's settings to a prepared data set, through the cache."""

import dataclasses
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from fieldcut import FieldcutError, Problems
from fieldcut.configs.data_settings import SPLITS, DataSettings, FieldSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import CONTENT_KEY
from fieldcut.pipeline.base.storage import Location, digest
from fieldcut.pipeline.clicks.dataset import MANIFEST, Dataset
from fieldcut.pipeline.clicks.demo import demo_settings
from fieldcut.pipeline.clicks.outline import field_columns, outline_fields
from fieldcut.pipeline.clicks.overlap import check_overlap
from fieldcut.pipeline.data.fields.fit import check_sizes, with_vocabularies
from fieldcut.pipeline.data.fields.labels import MISSING, negative_weight
from fieldcut.pipeline.data.fields.leaks import find_leaks
from fieldcut.pipeline.data.fields.profile import profile_fields
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.tasks import label_columns
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.splits.sample import draw_samples
from fieldcut.pipeline.data.splits.split import Task, plan_tasks
from fieldcut.pipeline.data.stream.pieces import FIELD, SEGMENT, EncodedSplit, encode_splits, raw_columns
from fieldcut.pipeline.runtime.world import World

_READING = ("label", "positive", "threshold", "pattern", "text", "joins")


def prepare(
    settings: DataSettings,
    tables: str | None,
    cache: Cache,
    world: World,
    grow: Schema | None = None,
    settled: Mapping[str, FieldSettings] | None = None,
) -> Dataset:
    """Encode the user's data, or find it in the cache.

    `tables` names a fitted schema, whose encoders are then frozen, or a team's own table config.

    Or the encoders of `grow` are kept, and its vocabularies gain the new values. The fields in `settled` keep the
    settings that an earlier run gave them.
    """
    given = Schema.load(Location.of(tables)) if tables else grow
    if is_prepared(settings):
        return _open_prepared(settings, given)
    sources, world = open_sources(settings, cache, world)
    settings = next(iter(sources.values())).settings
    entry = cache.entry(
        "datasets",
        {name: (source.identities, source.side_identities) for name, source in sources.items()},
        dataclasses.replace(settings, **dict.fromkeys(sources)),  # type: ignore[arg-type]
        given and (given.fingerprint, bool(grow)),
        settled,
    )
    if not all(world.gather(entry.exists())):
        with cache.scratch() as scratch:
            dataset = _build(entry, sources, given, bool(grow), settled or {}, scratch, cache, world)
            world.machine.from_leader(lambda: _store(dataset, entry, cache))
    return Dataset.load(Location.of(entry))


def is_prepared(settings: DataSettings) -> bool:
    return bool(settings.path and (Location.of(settings.path) / MANIFEST).exists())


def open_sources(settings: DataSettings, cache: Cache, world: World) -> tuple[dict[str, Source], World]:
    """The raw rows of each of the settings' `locations`, and the ranks that can share the work on them."""
    if not settings.locations():
        settings = world.machine.from_leader(lambda: demo_settings(settings, cache))
    files = world.machine.from_leader(
        lambda: {name: find_files(text, settings.pattern) for name, text in settings.locations().items()}
    )
    if len(set(world.gather(digest([[file.identity for file in found] for found in files.values()])))) > 1:
        world = world.machine  # Each machine has a copy of its own, which only the encoded rows can show to be equal.
    sources = {name: Source(found, settings, cache, world) for name, found in files.items()}
    for split in sources.keys() & {"valid", "test"}:
        if shared := _same_files(sources, "train", split):
            raise FieldcutError(f"{min(shared)} is in both data.train and data.{split}. Hold it out of training.")
    return sources, world


def training_rows(tasks: Sequence[Task], world: World, columns: list[str]) -> Iterator[pa.Table]:
    """This rank's share of the raw training rows."""
    own = world.share([task for task in tasks if "train" in task.splits])
    return (rows for task in own for *_, rows in task.read(columns, ["train"]))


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
    # Only a vocabulary has a row for the ids that a smaller table lacks.
    own = dataset.schema.cut(cut)
    rows = {table.name: table.num_embeddings for table in dataset.schema.tables}
    if own.fingerprint != given.fingerprint or any(
        t.ids != "vocabulary" and t.num_embeddings < rows[t.name] for t in own.tables
    ):
        raise FieldcutError("The prepared data was not encoded for these tables. Use the raw data with tables=.")
    return dataclasses.replace(dataset, schema=given, profile={name: dataset.profile[name] for name in given.fields})


def _same_files(sources: Mapping[str, Source], *splits: str) -> set[str]:
    return set.intersection(*({part.file.location.resolved() for part in sources[split].parts} for split in splits))


def _build(
    entry: Path,
    sources: Mapping[str, Source],
    given: Schema | None,
    grow: bool,
    settled: Mapping[str, FieldSettings],
    scratch: Path,
    cache: Cache,
    world: World,
) -> Dataset:
    training, folder = next(iter(sources.values())), Location.of(entry)
    settings, frozen = training.settings, given if given and given.fields else None
    roles = [name for name in (settings.weight, settings.group, *settings.segments) if name]
    for name, source in sources.items():
        if not source.rows:
            raise FieldcutError(f"data.{name} holds no rows. Check the path.")
        source.require(settings.labels, "data.label")
    columns = list(frozen.fields) if frozen else field_columns(training, settings, given)
    needed = frozen.columns if frozen else [*columns, *filter(None, (settings.of(name).weights for name in columns))]
    for source in sources.values():
        source.require([*roles, *needed], "a field, or data.weight, data.group or data.segments")
    tasks = plan_tasks(sources, settings, world)
    samples = draw_samples(tasks, list(dict.fromkeys([*settings.labels, *needed])), settings, world)
    for split in {"train", "valid"} - samples.keys():
        raise _too_few(split, "no rows")
    if (clock := tasks[0].rule.clock) and not clock.form and not settings.of(clock.column).kind:
        # Later rows have later numbers, which training never saw.
        columns = [name for name in columns if name != clock.column]
    schema, inferred = (
        (frozen, {}) if frozen else outline_fields(columns, samples["train"], tasks, given, settled, world)
    )
    check_sizes(schema)
    distinct: dict[str, int] = {}
    if grow or not frozen:
        schema, distinct = with_vocabularies(schema, partial(training_rows, tasks, world), settings, scratch, world)
    problems, profile = Problems(), {}
    with problems.collecting():
        profile = profile_fields(schema, samples, distinct, settings)
    del samples
    lookups = sum(field.lookups for field in profile.values())
    splits, checksums = encode_splits(tasks, schema, lookups, problems, cache, world)
    _check_rows(splits, sources)
    test_reused = world.from_leader(lambda: check_overlap(folder, splits, tasks, checksums))
    for column, label in zip(label_columns(len(settings.labels)), settings.labels, strict=True):
        for name, reason in _leaks(splits["train"], column, schema, folder, world).items():
            reason += f", for '{label}'" * (len(settings.labels) > 1)
            profile[name].flag_leak(reason, has_knots=bool(schema.table_of[name].knots))
    unused = (
        {} if frozen else dict.fromkeys(training.types.keys() - raw_columns(schema, settings), FieldSettings("ignore"))
    )
    negative_weights = {split: negative_weight(settings, split) for split in SPLITS}
    sizes = [[rows for _, rows in split.files] for split in splits.values()]
    return Dataset(
        folder=folder,
        schema=schema,
        key=CONTENT_KEY + digest(schema.fingerprint, checksums, sizes, tasks[0].rule.describe(), negative_weights),
        split=tasks[0].rule.describe(),
        splits=splits,
        negative_weights=negative_weights,
        test_reused=test_reused or ("test" in sources and bool(_same_files(sources, "valid", "test"))),
        extras=_extras(tasks, settings),
        profile=profile,
        inferred={
            name: {k: v for k, v in vars(spec).items() if v}
            for name, spec in (dict(sorted(unused.items())) | inferred).items()
        },
        reading=_reading(settings, schema),
        bytes_per_row=_bytes_per_row(training),
    )


def _leaks(split: EncodedSplit, label: str, schema: Schema, folder: Location, world: World) -> Mapping[str, str]:
    own = world.share(list(schema.fields))
    files = split.read(folder, [label, *(FIELD + name for name in own)])
    labelled = (rows.filter(rows[label].to_numpy() != MISSING) if split.tasks[1:] else rows for rows in files)
    chunks = ((rows[label].to_numpy(), rows.drop_columns(label)) for rows in labelled)
    return ChainMap(*world.gather(find_leaks(own, schema, chunks)))


def _too_few(split: str, what: str) -> FieldcutError:
    return FieldcutError(
        f"The {split} split has {what}. Check data.label, data.positive and data.threshold, or use more rows."
    )


def _check_rows(splits: Mapping[str, EncodedSplit], sources: Mapping[str, Source]) -> None:
    settings = next(iter(sources.values())).settings
    read, encoded = sum(source.rows for source in sources.values()), sum(split.rows for split in splits.values())
    if read != encoded and not (settings.sample or settings.since or settings.until):
        raise FieldcutError(f"The input has {read:,} rows, but {encoded:,} were encoded. Run `fieldcut cache clear`.")
    for name, split in splits.items():
        if not split.rows:
            raise _too_few(name, "no rows")
        for task in split.tasks:
            negative, positive = task.class_weights()
            if not negative + positive:
                raise _too_few(name, "no row with a weight above 0" if task.rows else f"no '{task.label}' labels")
            if name != "test" and not (negative and positive):
                raise _too_few(name, f"only {'positive' if positive else 'negative'} '{task.label}' labels")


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
