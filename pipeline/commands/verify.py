"""`fieldcut verify`: the verdict on scores that any trainer made."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError, redact
from fieldcut.configs.jobs import VerifyJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.results import judged, tolerance_of
from fieldcut.pipeline.data.fields.labels import negative_weight, read_labels, read_weights
from fieldcut.pipeline.data.fields.times import DAY, day_names
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array, BadValue, as_numbers, as_text, blaming, segment_names
from fieldcut.pipeline.data.splits.clock import find_clock
from fieldcut.pipeline.data.splits.split import group_keys
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_verdict
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.verdict import Scored


def run(job: VerifyJob, world: World) -> None:
    if len(job.full) != len(job.pruned) or not job.full:
        raise FieldcutError(
            f"full= names {len(job.full)} seeds and pruned= names {len(job.pruned)}. Give one each per seed."
        )
    folder, settings, cache = RunFolder("verify", job, job.out, world), job.data, Cache(job.cache)
    truth_path = settings.test or settings.path or job.full[0]
    paths = dict.fromkeys([truth_path, *job.full, *job.pruned])
    sources = {path: Source(find_files(path), settings, cache, world.machine) for path in paths}

    roles = [settings.label, settings.weight, settings.group, settings.time, *settings.segments]
    truth = _read(
        sources[truth_path], [name for name in roles if name], job.key, "if labels are elsewhere, set data.test="
    )
    labels = read_labels(truth, settings)
    full, pruned = (
        [_scores(path, sources[path], truth, labels, job) for path in side] for side in (job.full, job.pruned)
    )
    for side, scores in (("full", full), ("pruned", pruned)):
        if len({seed.tobytes() for seed in scores}) < len(scores):
            raise FieldcutError(f"Two of the {side}= files hold the same scores. Each must come from its own seed.")
    weights = read_weights(truth, settings) * np.where(labels > 0, 1.0, negative_weight(settings, "test"))
    groups = group_keys(truth[settings.group], np.arange(len(truth))) if settings.group else None
    clock = find_clock(sources[truth_path], settings, must_choose=False) if settings.time else None
    days = day_names((clock.read(truth) // DAY).astype(np.int32)) if clock and clock.form else None
    segments = {name: segment_names(truth[name]) for name in settings.segments}

    result = judged(Scored(labels, weights, full, pruned, groups), tolerance_of(job.budget), segments, days)
    result |= folder.provenance()
    identities = [part.file.identity for source in sources.values() for part in source.parts]
    with folder.claimed(digest(identities)):
        world.from_leader(lambda: write_page(result, folder / "report.html"))
        folder.save(RESULT, result)
    show_verdict(result, folder.location)


def _read(source: Source, columns: Sequence[str], key: str | None, purpose: str) -> pa.Table:
    """The columns of a whole source; sorted by `key`, if there is one."""
    columns = list(dict.fromkeys([*columns, *filter(None, [key])]))
    source.require(columns, purpose)
    if not source.rows:
        raise FieldcutError(f"{source.parts[0].file.location} holds no rows. Check the path.")
    chunks = [rows for unit in source.units for _, rows in source.read(unit, columns)]
    rows = pa.concat_tables(chunks, promote_options="permissive")
    if key is None:
        return rows
    if pc.count_distinct(as_text(rows[key])).as_py() < len(rows):
        raise FieldcutError(
            f"key={key} is missing or repeated in {source.parts[0].file.location}. It must name each row."
        )
    return rows.take(pc.sort_indices(as_text(rows[key])))


def _scores(path: str, source: Source, truth: pa.Table, labels: Array, job: VerifyJob) -> Array:
    label = [job.data.label] if job.data.label in source.types else []
    rows = _read(source, [job.score, *label], job.key, "name the scores with score=")
    same_rows = len(rows) == len(truth) and (not job.key or as_text(rows[job.key]).equals(as_text(truth[job.key])))
    if not same_rows or (label and not np.array_equal(read_labels(rows, job.data), labels)):
        raise FieldcutError(
            f"{redact(path)} ({len(rows):,} rows) does not hold the same rows as the labels ({len(truth):,} rows). "
            "Score the same test rows, in the same order or matched by key=COLUMN."
        )
    with blaming(job.score, f"Write probabilities, not logits, to {redact(path)}."):
        scores = as_numbers(rows[job.score])
        if len(outside := scores[~((scores >= 0) & (scores <= 1))]):
            raise BadValue(f"{outside[0]:g} is not between 0 and 1")
    return scores
